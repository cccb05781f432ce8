//! The job as `attache up` runs it.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::job::Job;
use crate::pki::Identity;
use crate::process::{self, Output};
use crate::redis::Login;
use crate::servers::Server;
use crate::wait::{PATIENCE, eventually};

/// Shortens Nomad's wait for each new allocation, and the leader's for calm.
const QUICK: [&str; 2] = ["--var=min_healthy_time=1s", r#"--var=agent_env={ ATTACHE_GRACE = "5s" }"#];

impl Job {
    /// `attache` with these arguments, and the variables that name the cluster, its Consul, Nomad and Vault; not yet run.
    pub fn command(&self, args: &[&str]) -> Result<Command> {
        let (name, rest) = args.split_first().context("no command")?;
        let mut command = self.operator.command(&[name]);
        command
            .args(rest)
            .env("NOMAD_ADDR", self.nomad.url())
            .envs(self.nomad.token().map(|token| ("NOMAD_TOKEN", token)));
        if let Some(vault) = &self.vault {
            command.env("VAULT_ADDR", vault.url()).env("VAULT_TOKEN", vault.token());
        }
        // For `cli`, and for the commands that load a backup's files.
        let cli = Server::default().cli()?;
        let servers = cli.parent().context("redis-cli is in no folder")?;
        command.env("PATH", format!("{}:/usr/bin:/bin", servers.display()));
        command.env("TMPDIR", self.operator.workspace().folder("tmp")?);
        Ok(command)
    }

    /// Runs that to its end.
    pub async fn attache(&self, args: &[&str]) -> Result<Output> {
        let output = tokio::time::timeout(PATIENCE * 2, process::run(self.command(args)?)).await;
        if output.is_err() {
            // For the note that it leaves.
            let _ = self.operator.status().await;
        }
        output.with_context(|| format!("waiting for attache {}", args.join(" ")))?
    }

    /// `attache up`, which must succeed. Gives all that it said.
    pub async fn up(&self, args: &[&str]) -> Result<String> {
        let output = self.attache(&[&["up"], args].concat()).await?;
        output.clone().success().map(|_| output.text())
    }

    /// Makes a cluster by `attache up`, with shorter waits, and logs the lab in to it.
    pub async fn up_to(&mut self, primaries: usize, replicas: usize, more: &[&str]) -> Result<String> {
        let counts = [format!("--primaries={primaries}"), format!("--replicas={replicas}")];
        let said = self.up(&[&[counts[0].as_str(), &counts[1]], &QUICK[..], more].concat()).await?;
        self.log_in().await.map(|()| said)
    }

    /// What `attache credentials` says for a user.
    pub async fn credentials(&self, user: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.attache(&["credentials", "--user", user, "--json"]).await?.success()?)?)
    }

    /// From now on the lab connects as `attache credentials` says for the user admin.
    pub async fn log_in(&mut self) -> Result<()> {
        let said = self.credentials("admin").await?;
        self.access.login =
            said["password"].as_str().map(|password| Login { user: "admin".into(), password: password.into() });
        if let Some(ca) = said["ca"].as_str() {
            // The lab always has a certificate to show, and Redis checks one that is shown. So it borrows the nodes'.
            let path = format!("var/nomad/jobs/{}?namespace={}", self.operator.name(), self.namespace().await?);
            let (items, workspace) = (self.nomad.json(&path).await?["Items"].take(), self.operator.workspace());
            let file = |item: &str| workspace.write(item, items[item].as_str().unwrap_or_default());
            let ca_file = workspace.write("redis_ca", ca)?;
            self.access.tls = Some(Identity { ca_file, cert_file: file("redis_cert")?, key_file: file("redis_key")? });
        }
        Ok(())
    }

    /// The namespace of the job, as its leader last published it.
    pub async fn namespace(&self) -> Result<String> {
        Ok(serde_json::from_value(self.operator.status().await?["job"]["namespace"].clone())?)
    }

    /// Waits until the cluster has converged with equal numbers of allocations on so many hosts, no two copies on one,
    /// and no volume but those in use.
    pub async fn spread_over(&self, hosts: usize, primaries: usize, replicas: usize) -> Result<()> {
        eventually("the cluster to be spread evenly, with no volume left over", async || {
            let (allocations, shape) = (self.allocations().await?, self.shape().await?);
            let mut load = BTreeMap::<_, usize>::new();
            allocations.iter().for_each(|allocation| *load.entry(&allocation.host).or_default() += 1);
            ensure!(load.len() == hosts && load.values().all(|own| own * hosts == primaries + replicas), "{load:?}");
            for shard in &shape.shards {
                let mut places: Vec<_> =
                    shard.nodes().into_iter().map(|index| allocations.get(index).map(|one| &one.host)).collect();
                places.sort();
                ensure!(places.windows(2).all(|pair| pair[0] != pair[1]), "a shard is on {places:?}");
            }
            let used =
                allocations.iter().map(|one| (format!("{}[{}]", self.operator.name(), one.index), one.host.clone()));
            let volumes = self.nomad.volumes().await?;
            ensure!(used.eq(volumes.iter().cloned()), "the volumes are {volumes:?}");
            Ok(())
        })
        .await?;
        self.converged_to(primaries, replicas).await.map(drop)
    }
}
