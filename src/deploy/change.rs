//! All that `attache up` is to do. Working it out changes nothing, and finds what would stand in the way.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::checks::{self, Update};
use super::choice::{self, Mode, UpRequest};
use super::files::CLUSTER_JOB;
use super::schedule::BackupJob;
use super::secret_store::{Edit, SecretStore};
use super::secrets::{JobSecrets, TLS_ITEMS};
use super::site::Site;
use super::variables::Variables;
use super::{certificate, door, storage, users};
use crate::consul::Key;
use crate::model::{Spec, Version};
use crate::nomad::{Authority, Definition, Effect, Fleet, Items, Node, Policy};

pub struct Change {
    pub site: Site,
    pub(super) fleet: Fleet,
    pub(super) spec: Spec,
    /// Those that the job is to have.
    pub variables: Variables,
    /// Clients that do not log in are turned away from then on.
    pub closes: bool,
    /// The certificate that `up` has made is replaced.
    renews: bool,
    /// What changes, in words.
    pub lines: Vec<String>,
    pub(super) makes_volumes: bool,
    /// The job is stopped first. While no node works, none can become ready alone, and a rolling update would not end.
    pub starts_over: bool,
    mode: Mode,
    lacks_namespace: bool,
    lacks_policy: bool,
    secrets: [JobSecrets; 2],
    backup: Option<BackupJob>,
}

impl Change {
    pub async fn work_out(mut site: Site, request: &UpRequest) -> Result<Self> {
        site.ensure_no_unknown_agents().await?;
        if site.has_unknown_variables {
            ensure!(
                request.is_whole,
                "{} has run before, and Nomad does not have the variables that it ran with. Give them all, once, with --var-file",
                site.store.cluster
            );
            site.assume(&request.given);
        }
        let (api, name, fleet) = (&site.api, &site.name, Fleet::default());
        ensure!(
            !site.is_new() || !name.id.ends_with("-backup"),
            "a name that ends in -backup is a backup job's; choose another --cluster"
        );
        let nodes = api.nodes().await?;
        let next = choice::variables(&site, request, &nodes, &fleet).await?;
        if request.mode == Mode::Run {
            next.ensure_public()?;
        }
        check_update(&site, request, &next).await?;

        let count = count(&site, site.job.as_ref(), request.spec);
        let job = api.parse(CLUSTER_JOB, &next.for_cluster(&name.id, count)).await?;
        api.validate(&job, "the job").await?;

        let lacks_namespace = !api.has_namespace().await?;
        let lacks_policy = next.flag("steer") && lacks_policy(&site).await?;
        let mut change = Self {
            secrets: [JobSecrets::of_cluster(&site, &next), JobSecrets::of_backup(&site, &next)],
            site,
            fleet,
            spec: request.spec,
            variables: next.clone(),
            closes: false,
            renews: false,
            lines: Vec::new(),
            makes_volumes: false,
            starts_over: false,
            mode: request.mode,
            lacks_namespace,
            lacks_policy,
            backup: None,
        };
        change.find_rights(&job).await?;
        let items = change.find_secrets(&nodes).await?;
        change.find_renewal(request, &items)?;
        change.find_volumes(&job, &nodes).await?;
        change.find_effect(&job).await?;
        change.find_closing(request, &items).await?;
        if request.mode == Mode::Run {
            let (backup, line) = BackupJob::work_out(&change.site, &next, lacks_namespace).await?.unzip();
            change.backup = backup;
            change.lines.extend(line);
        }
        Ok(change)
    }

    async fn find_rights(&mut self, job: &Definition) -> Result<()> {
        let (site, name) = (&self.site, &self.site.name);
        let policy = Policy::of(name).name;
        if site.authority == Authority::Limited {
            ensure!(
                !self.lacks_namespace && !self.lacks_policy,
                "only a management token can make the namespace {} and the policy {policy}, which the agents need. Put one \
                 in NOMAD_TOKEN this once",
                name.namespace
            );
            site.api.may_run(job).await?;
        }
        if self.mode == Mode::Run && !site.has_stored(&self.variables) {
            site.store.may_write(Key::Job).await?;
        }
        self.lines.extend(self.lacks_namespace.then(|| format!("make the Nomad namespace {}", name.namespace)));
        self.lines
            .extend(self.lacks_policy.then(|| format!("let the agents steer their job, by the Nomad policy {policy}")));
        Ok(())
    }

    /// Gives the items of the cluster's Nomad variable as they will be.
    async fn find_secrets(&mut self, nodes: &[Node]) -> Result<Items> {
        let name = Some(self.variables.text("tls_server_name").to_owned()).filter(|name| !name.is_empty());
        let mut addresses: Vec<_> = nodes.iter().map(|node| node.address.clone()).filter(|ip| !ip.is_empty()).collect();
        addresses.sort();
        addresses.dedup();
        // A certificate must fit in a TLS handshake, and in the variable.
        addresses.truncate(500);
        self.secrets[0].hosts = name.into_iter().chain(addresses).collect();
        let (site, mut cluster) = (&self.site, None);
        for secrets in &self.secrets {
            let stored = if secrets.is_empty() { Default::default() } else { site.api.items(&secrets.path).await? };
            let lacking = secrets.lacking(&stored);
            let is_in_use = |item: &&&str| cluster.is_none() && site.is_running() && site.variables.has_secret(item);
            if let Some(item) = lacking.iter().find(is_in_use) {
                bail!(
                    "the nodes run with the item {item}, which the Nomad variable {} does not have, and a new one would \
                     lock them out. Put it back, or run `attache down` first",
                    secrets.path
                );
            }
            let filled = secrets.filled(site, &stored, cluster.as_ref())?;
            if !lacking.is_empty() {
                site.api.may_put_items(&secrets.path).await?;
                self.lines.push(format!("make {} in the Nomad variable {}", lacking.join(", "), secrets.path));
            }
            if secrets.lacks_its_token(site, &filled).await? {
                site.store.client.may_grant().await.with_context(|| {
                    format!(
                        "give a Consul token that may make tokens, or put one in the Nomad variable {} as consul_token",
                        secrets.path
                    )
                })?;
                self.lines.push(format!("make a Consul policy and token for {}", secrets.path));
            }
            cluster = cluster.or(Some(filled));
        }
        Ok(cluster.unwrap_or_default())
    }

    fn find_renewal(&mut self, request: &UpRequest, items: &Items) -> Result<()> {
        let is_ours = certificate::is_ours(&self.site.name.id, items);
        ensure!(
            is_ours || !request.renews_certificate,
            "`attache up --tls` has not made this cluster's certificate. Put a new one in the secret, as redis_cert and redis_key"
        );
        let due = certificate::why_renew(&self.secrets[0].hosts, items).map(|why| format!(", which {why}"));
        self.renews = is_ours && (due.is_some() || request.renews_certificate);
        self.lines.extend(self.renews.then(|| format!("renew the certificate{}", due.unwrap_or_default())));
        Ok(())
    }

    /// A file that is open by the operator's own lines is closed only when that is asked for now.
    async fn find_closing(&mut self, request: &UpRequest, items: &Items) -> Result<()> {
        let (site, next) = (&self.site, &self.variables);
        let is_asked = request.given.is_set("insecure") || site.variables.flag("insecure");
        if next.flag("insecure") || !next.has_secret("redis_conf") {
            return Ok(());
        }
        let is_in_vault = next.text("secrets_from") == "vault";
        let has_open_nodes = site.status().is_some_and(|status| status.open_nodes > 0);
        // Other changes must not need a token for Vault.
        let file = match is_in_vault && (site.variables.flag("insecure") || (is_asked && has_open_nodes)) {
            true => users::file_in(&SecretStore::of_cluster(site, next)?.read().await?).ok(),
            false => users::file_in(items).ok(),
        };
        let is_open = file.is_some_and(|file| file.awaits_closing() || (file.is_open() && is_asked));
        self.closes = is_open || door::must_stay_open(site, next);
        ensure!(
            !(self.closes && is_in_vault) || next.has_secret("redis_password"),
            "the agents have no password to log in with. Put that of the user attache in the secret as redis_password, and add that to `secrets`"
        );
        self.lines.extend(self.closes.then(|| "turn away every client that does not log in".to_owned()));
        Ok(())
    }

    async fn find_volumes(&mut self, job: &Definition, nodes: &[Node]) -> Result<()> {
        let next = &self.variables;
        let (volume, driver) = (next.text("volume"), next.text("driver"));
        ensure!(
            self.site.is_running() || !job.open_among(nodes).is_empty(),
            "no Nomad client in the datacenters {:?} is ready and eligible and has the driver {driver}. Enable it there, \
             or choose another with --var driver=",
            next.list("datacenters")
        );
        if storage::is_ours(&self.site, next, nodes).await? {
            let lacking = storage::lacking(&self.site, job, &self.fleet).await?;
            self.lines.extend((lacking > 0).then_some(format!("make {lacking} volumes named {volume}[N]")));
            self.makes_volumes = true;
        }
        Ok(())
    }

    async fn find_effect(&mut self, job: &Definition) -> Result<()> {
        let (site, next) = (&self.site, &self.variables);
        let changes = next.changes(&site.variables).into_iter().filter(|_| !site.is_new());
        let mut lines: Vec<_> =
            changes.filter(|line| !line.starts_with("namespace")).map(|line| format!("set {line}")).collect();
        let (id, namespace) = (&site.store.cluster, site.api.namespace());
        let mut starts_over = false;
        match site.is_running() {
            false => lines.push(format!("run the job {id} in the namespace {namespace}, with {} nodes", job.count())),
            true => match site.api.effect(job).await? {
                Effect::None => {}
                Effect::Replaces(0) => lines.push(format!("update the job {id}, and replace no node")),
                Effect::Replaces(_) if self.mode == Mode::Run && has_no_working_node(site).await? => {
                    lines.push(format!("stop the job {id}, of which no node works, and run it again"));
                    starts_over = true;
                }
                Effect::Replaces(nodes) => {
                    update(site, next).survives_replacement(self.spec)?;

                    lines.push(format!("update the job {id}, and replace {nodes} nodes, one at a time"));
                }
            },
        }

        self.lines.extend(lines);
        self.starts_over = starts_over;

        Ok(())
    }

    /// Makes all that the job needs before it is run, but for its volumes. Gives the fingerprint of a renewed certificate.
    pub async fn prepare(&self) -> Result<Option<String>> {
        let site = &self.site;
        if self.mode == Mode::Run {
            site.remember(&self.variables).await?;
        }
        if self.lacks_namespace {
            site.api.create_namespace().await?;
        }
        if self.lacks_policy {
            site.api.put_policy(&Policy::of(&site.name)).await?;
        }
        let cluster = self.secrets[0].provide(site, None).await?;
        self.secrets[1].provide(site, Some(&cluster)).await?;
        if door::must_stay_open(site, &self.variables) {
            self.secret()?.edit(door::keep_open).await?;
        }
        if !self.renews {
            return Ok(None);
        }
        let renew = |items: &mut Items| certificate::renew(&site.name.id, &self.secrets[0].hosts, items);
        let renewed = self.secret()?.edit(renew).await?.after;
        if let Some(backup) = SecretStore::of_backup(site) {
            let share = |items: &mut Items| {
                for item in TLS_ITEMS
                    .into_iter()
                    .filter(|_| items.get("redis_cert") == cluster.get("redis_cert"))
                    .collect::<Vec<_>>()
                {
                    items.set(item, renewed.get(item).unwrap_or_default().to_owned());
                }
                Ok(())
            };
            backup.edit(share).await?;
        }
        Ok(certificate::chain(&renewed).map(|chain| chain.fingerprint()))
    }

    pub fn secret(&self) -> Result<SecretStore<'_>> {
        SecretStore::of_cluster(&self.site, &self.variables)
    }

    /// Has the secret turn away every client that does not log in.
    pub async fn close(&self) -> Result<Edit> {
        self.secret()?.edit(door::close).await
    }

    /// Runs or stops the backup job.
    pub async fn schedule_backups(&self) -> Result<()> {
        let Some(backup) = &self.backup else { return Ok(()) };
        backup.apply(&self.site).await
    }
}

/// The count that the job is to have. It is never lowered here: the leader does that, when the nodes are empty.
pub(super) fn count(site: &Site, job: Option<&Definition>, spec: Spec) -> usize {
    let recorded = site.contents.record.get().into_iter().flat_map(|record| record.nodes.values());
    let highest = recorded.filter_map(|node| node.index).max().map_or(0, |index| index as usize + 1);
    match job.filter(|job| !job.is_stopped) {
        Some(job) if site.is_steered() && site.variables.flag("steer") => job.count(),
        Some(job) => job.count().max(spec.total()).max(highest),
        None => spec.total().max(highest),
    }
}

/// Neither Nomad nor Consul knows of one that serves, and a stop would lose no key.
async fn has_no_working_node(site: &Site) -> Result<bool> {
    let is_formed = site.contents.record.index != 0;
    let answers = site.contents.members.iter().any(|member| member.node.is_some() && member.problem.is_none());
    let allocations = site.api.allocations(&site.name.id).await?;
    let has_been_ready = allocations.iter().any(|allocation| allocation.is_live() && allocation.has_been_ready());
    Ok(!has_been_ready && !(is_formed && (answers || site.variables.text("volume").is_empty())))
}

async fn lacks_policy(site: &Site) -> Result<bool> {
    match site.authority {
        Authority::Unchecked => Ok(false),
        Authority::Management => Ok(!site.api.has_policy(&Policy::of(&site.name)).await?),
        // Such a token cannot see the policy, but a leader that has steered shows that there is one.
        Authority::Limited => Ok(!site.status().and_then(|status| status.job.as_ref()).is_some_and(|job| job.steered)),
    }
}

fn update<'a>(site: &'a Site, next: &'a Variables) -> Update<'a> {
    let nodes = site.status().map(|status| status.nodes.as_slice()).unwrap_or_default();
    Update { before: &site.variables, next, nodes, is_running: site.is_running() }
}

async fn check_update(site: &Site, request: &UpRequest, next: &Variables) -> Result<()> {
    if site.is_new() {
        return Ok(());
    }
    let (update, before) = (update(site, next), &site.variables);
    update.check()?;
    if let Some(server) = server(before, &request.given, next).await {
        update.can_read_the_data(server)?;
    }
    // Its default is passwords, so leaving a variable out is no request for them.
    let closes = site.job.is_some() && before.flag("insecure") && !next.flag("insecure");
    ensure!(
        request.mode == Mode::Run || !closes || (request.given.is_set("insecure") && !door::must_stay_open(site, next)),
        "{} lets clients in without a password, and this would lock them out. Set insecure = true to go on as it is. To \
         secure it, add secrets = [\"redis_conf\", \"redis_password\"] to that, and set insecure = false in a later update",
        site.store.cluster
    );
    Ok(())
}

/// The release of the server that the nodes are to get, if that changes and can be told from here.
async fn server(before: &Variables, given: &Variables, next: &Variables) -> Option<Version> {
    let has_changed = |name| before.text(name) != next.text(name) || before.text("driver") != next.text("driver");
    if next.text("driver") == "docker" {
        return checks::server_in(next.text("redis_image")).filter(|_| has_changed("redis_image"));
    }
    // Only a program that the operator has just named is run, and never one that Consul or Nomad names.
    let program = Some(Path::new(given.text("redis_command")))
        .filter(|path| path.is_absolute() && has_changed("redis_command"))?;
    let said = tokio::process::Command::new(program).arg("--version").kill_on_drop(true).output();
    let said = tokio::time::timeout(Duration::from_secs(5), said).await.ok()?.ok()?;
    checks::server_that_says(&String::from_utf8_lossy(&said.stdout))
}
