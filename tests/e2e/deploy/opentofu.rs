//! The configuration in terraform/, applied by OpenTofu with the Consul provider. The job goes through the `nomad`
//! command, by the shipped override: all but modules/job is what a user runs.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use lab::nomad::{Job, Nomad, job_file};
use lab::servers::checkout;
use lab::{Consul, Dataset, Ledger, Output, Process, Tool, Workload, Workspace, eventually, process};
use serde_json::{Value, json};

use crate::ATTACHE;

/// An initialised copy of the configuration.
struct Tofu {
    folder: PathBuf,
    env: Vec<(&'static str, String)>,
}

impl Tofu {
    async fn new(workspace: &Workspace, nomad: &Nomad, consul: Option<&Consul>) -> Result<Self> {
        let (root, tofu) = (workspace.folder("checkout")?, Tool::Tofu.path()?);
        let folder = root.join("terraform");
        copy_sources(&checkout().join("terraform"), &folder)?;
        copy_sources(&checkout().join("nomad"), &root.join("nomad"))?;
        fs::copy(folder.join("nomad-cli_override.tf.example"), folder.join("nomad-cli_override.tf"))?;

        let programs = [ATTACHE.into(), Tool::Nomad.path()?, Tool::Consul.path()?];
        let path = programs.iter().filter_map(|program| program.parent()).chain(["/usr/bin", "/bin"].map(Path::new));
        let consul = consul.map_or_else(|| anyhow::Ok(format!("127.0.0.1:{}", lab::ports::one()?)), |c| Ok(c.url()))?;
        let env = vec![
            ("PATH", env::join_paths(path)?.display().to_string()),
            ("CONSUL_HTTP_ADDR", consul),
            ("NOMAD_ADDR", nomad.url().to_owned()),
            ("CHECKPOINT_DISABLE", "1".into()),
            ("TF_CLI_CONFIG_FILE", workspace.write("tofurc", "")?.display().to_string()),
            ("TMPDIR", workspace.path().display().to_string()),
        ];
        let this = Self { folder, env };
        let plugins = tofu.ancestors().nth(2).context("tofu is in no bin folder")?.join("plugins");
        this.run(&["init", &format!("-plugin-dir={}", plugins.display())]).await?.success()?;
        Ok(this)
    }

    async fn of(job: &Job) -> Result<Self> {
        Self::new(job.operator.workspace(), &job.nomad, Some(&job.operator.consul)).await
    }

    fn set(&self, job: &Job, primaries: usize, replicas: usize, window: &str) -> Result<()> {
        let variables = json!({
            "cluster": job.operator.name(),
            "primary_count": primaries,
            "replica_count": replicas,
            "max_keys_per_second": 1_000_000,
            "when_full": "evict",
            "backup": { "to": "/srv/backups", "keep": 3, "env": { "AWS_REGION": "nowhere" } },
            "stability_window": window,
            "job_variables": job.variables,
        });
        Ok(fs::write(self.folder.join("terraform.tfvars.json"), variables.to_string())?)
    }

    fn command(&self, args: &[&str]) -> Result<Command> {
        let mut command = process::command(Tool::Tofu.path()?);
        command.current_dir(&self.folder).envs(self.env.clone()).args(args).arg("-no-color");
        Ok(command)
    }

    async fn run(&self, args: &[&str]) -> Result<Output> {
        let output = tokio::time::timeout(lab::wait::PATIENCE * 2, process::run(self.command(args)?)).await;
        output.with_context(|| format!("waiting for tofu {}", args[0]))?
    }

    async fn apply(&self) -> Result<()> {
        self.run(&["apply", "-auto-approve"]).await?.success().map(drop)
    }

    /// With `-detailed-exitcode`, a plan that has changes is no success.
    async fn expect_no_change(&self) -> Result<()> {
        self.run(&["plan", "-detailed-exitcode"]).await?.success().map(drop)
    }
}

/// Leaves out the state and the settings of a user who has run the configuration in the checkout.
fn copy_sources(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.path().is_dir() && !name.starts_with('.') {
            copy_sources(&entry.path(), &to.join(name))?;
        } else if !name.starts_with('.') && [".tf", ".sh", ".example", "nomad.hcl"].iter().any(|e| name.ends_with(e)) {
            fs::copy(entry.path(), to.join(name))?;
        }
    }
    Ok(())
}

/// With Terraform's own defaults for passwords, volumes and steering.
async fn job_on_defaults() -> Result<Job> {
    let mut job = Job::new("cache", ATTACHE).await?;
    job.variables.retain(|name, _| !["insecure", "ephemeral", "steer"].contains(name));
    Ok(job)
}

#[tokio::test]
async fn one_apply_scales_up_or_down_and_a_second_changes_nothing() -> Result<()> {
    scales_up_and_down(job_on_defaults().await?).await
}

#[tokio::test]
async fn so_it_does_without_steering() -> Result<()> {
    scales_up_and_down(Job::new("cache", ATTACHE).await?).await
}

async fn scales_up_and_down(mut job: Job) -> Result<()> {
    let tofu = Tofu::of(&job).await?;
    tofu.set(&job, 1, 1, "1s")?;
    tofu.apply().await?;
    job.log_in().await?;
    job.shape().await?.check(1, 1)?;
    let is_on_defaults = !job.variables.contains_key("insecure");
    assert_eq!((job.access.login.is_some(), job.nomad.volumes().await?.len() == 2), (is_on_defaults, is_on_defaults));
    let state = fs::read_to_string(tofu.folder.join("terraform.tfstate"))?;
    assert!(job.access.login.iter().all(|login| !state.contains(&login.password)));
    let backup = job.nomad.json("job/cache-backup").await?;
    let variables = &backup["TaskGroups"][0]["Tasks"][0]["Env"];
    assert_eq!([&variables["ATTACHE_KEEP"], &variables["ATTACHE_CONSUL_ADDR"]], ["3", &job.operator.consul.url()]);
    let (first, dataset) = (job.allocations().await?, Dataset::new(2_000));
    dataset.load(&mut job.client()).await?;
    let ledger = Ledger::start(job.client(), Workload::default());

    tofu.set(&job, 2, 2, "1s")?;
    tofu.apply().await?;
    job.shape().await?.check(2, 2)?;
    tofu.expect_no_change().await?;

    tofu.set(&job, 1, 1, "1s")?;
    let log = tofu.run(&["apply", "-auto-approve"]).await?.success()?;
    let order = ["consul_keys.spec: Modifications complete", "drained: Creation complete", "run: Creating"];
    let positions: Option<Vec<_>> = order.iter().map(|line| log.find(line)).collect();
    assert!(positions.is_some_and(|positions| positions.is_sorted()), "{log}");
    job.converged_to(1, 1).await?;
    tofu.expect_no_change().await?;

    // The upgrade of an open cluster that forgets `insecure`; a volume that is dropped; another namespace.
    let (given, version) = (job.variables.clone(), job.nomad.json("job/cache").await?["Version"].take());
    let slip =
        if is_on_defaults { ("ephemeral", "true", "leave the keys behind") } else { ("insecure", "", "lock them out") };
    for (name, value, words) in [slip, ("namespace", "other", "cannot move to other")] {
        job.variables = given.clone();
        job.variables.insert(name, value.into());
        job.variables.retain(|_, value| !value.is_empty());
        tofu.set(&job, 1, 1, "1s")?;
        let output = tofu.run(&["apply", "-auto-approve"]).await?;
        assert!(output.code == Some(1) && output.stdout.contains(words), "{}", output.text());
    }
    assert_eq!(job.nomad.json("job/cache").await?["Version"], version);

    assert_eq!(job.allocations().await?, first);
    ledger.verify().await?;
    dataset.verify(&mut job.client()).await?;
    job.finish()
}

#[tokio::test]
async fn a_crash_inside_the_stability_window_fails_the_apply_with_the_reason() -> Result<()> {
    let job = Job::new("cache", ATTACHE).await?;
    let tofu = Tofu::of(&job).await?;
    tofu.set(&job, 1, 1, "5m")?;
    let apply = Process::spawn(job.operator.workspace(), "apply", tofu.command(&["apply", "-auto-approve"])?)?;
    eventually("the window to open", async || {
        let opened = |line: &str| line.contains("converged (local-exec)") && line.contains("it must hold for");
        ensure!(apply.log().lines().any(opened), "{}", apply.log());
        Ok(())
    })
    .await?;

    let replica = job.shape().await?.replicas()[0];
    let victim = &job.allocations().await?[replica];
    victim.redis.kill()?;
    assert_eq!(apply.exited().await?.code(), Some(1));
    let log = apply.log();
    let error = log.split_once("Error:").context("the apply printed no error")?.1;
    assert!(error.contains(&victim.addr.to_string()), "the error does not name the node:\n{log}");

    // The failure is not remembered as a success: the next apply waits again, and passes once Redis is back.
    tofu.set(&job, 1, 1, "1s")?;
    tofu.apply().await?;
    job.shape().await?.check(1, 1)?;
    job.finish()
}

#[tokio::test]
async fn a_failed_deployment_fails_every_apply_until_it_is_tried_again_and_stops_nothing() -> Result<()> {
    let mut job = Job::new("cache", ATTACHE).await?;
    job.nomad.cli(&["namespace", "apply", "shop"]).await?.success()?;
    // So long that the deployment is still under way when it is failed.
    job.variables.extend([("namespace", "shop".into()), ("min_healthy_time", "10m".into())]);
    let tofu = Tofu::of(&job).await?;
    tofu.set(&job, 1, 0, "1s")?;
    let apply = Process::spawn(job.operator.workspace(), "apply", tofu.command(&["apply", "-auto-approve"])?)?;
    job.converged_to(1, 0).await?;
    let (first, dataset) = (job.allocations().await?, Dataset::new(200));
    dataset.load(&mut job.client()).await?;

    let deployment = job.nomad.json("job/cache/deployment?namespace=shop").await?;
    let id = deployment["ID"].as_str().context("there is no deployment")?;
    job.nomad.cli(&["deployment", "fail", "-namespace=shop", "-detach", id]).await?.success()?;
    assert_eq!(apply.exited().await?.code(), Some(1));
    let again = tofu.run(&["apply", "-auto-approve"]).await?;
    assert!(again.code == Some(1) && again.text().contains("has not succeeded"), "{}", again.text());
    assert_eq!(job.allocations().await?, first);

    // The one node has no replica, so its keys come through the update only if Terraform has kept its disk.
    job.variables.extend([("revision", "2".into()), ("min_healthy_time", "1s".into())]);
    tofu.set(&job, 1, 0, "1s")?;
    tofu.apply().await?;
    assert_ne!(job.allocations().await?[0].id, first[0].id);
    dataset.verify(&mut job.client()).await?;

    tofu.run(&["destroy", "-auto-approve"]).await?.success()?;
    assert_eq!(job.nomad.json("job/cache?namespace=shop").await?["Stop"], true);
    job.finish()
}

#[tokio::test]
async fn settings_restart_nothing_a_destroy_leaves_no_key_and_the_next_apply_finds_the_volumes() -> Result<()> {
    let mut job = job_on_defaults().await?;
    let (tofu, consul) = (Tofu::of(&job).await?, job.operator.consul.clone());
    consul.put("service/cache/owner", "not ours to delete").await?;
    tofu.set(&job, 1, 1, "1s")?;
    let settings = |text: &str| fs::write(tofu.folder.join("settings.auto.tfvars"), format!("redis_settings = {text}"));
    settings("{ hz = 20 }")?;
    tofu.apply().await?;
    job.log_in().await?;
    let (dataset, before) = (Dataset::new(200), job.allocations().await?);
    dataset.load(&mut job.client()).await?;

    settings(r#"{ maxmemory-policy = "lru" }"#)?;
    let refused = tofu.run(&["apply", "-auto-approve"]).await?;
    assert!(refused.code == Some(1) && refused.stdout.contains("refuses maxmemory-policy"), "{}", refused.text());
    settings("{ lazyfree-lazy-expire = true }")?;
    tofu.apply().await?;
    for allocation in &before {
        for (name, value) in [("lazyfree-lazy-expire", "yes"), ("hz", "10")] {
            assert_eq!(
                job.access.call::<Vec<String>>(&allocation.addr, &["CONFIG", "GET", name]).await?,
                [name, value]
            );
        }
    }
    assert_eq!(job.allocations().await?, before);

    tofu.run(&["destroy", "-auto-approve"]).await?.success()?;
    eventually("the tasks to end", async || {
        ensure!(job.allocations().await?.is_empty(), "some still run");
        Ok(())
    })
    .await?;
    assert_eq!(consul.json("kv/service/?keys").await?, json!(["service/cache/owner"]));

    tofu.apply().await?;
    job.shape().await?.check(1, 1)?;
    dataset.verify(&mut job.client()).await?;
    job.finish()
}

#[tokio::test]
async fn bad_variables_are_refused_and_the_production_example_gives_a_valid_job() -> Result<()> {
    let workspace = Workspace::new()?;
    let nomad = Nomad::start_server(&workspace).await?;
    let tofu = Tofu::new(&workspace, &nomad, None).await?;
    for (variable, reason) in [
        ("primary_count=0", "primary_count must be a whole number"),
        ("replica_count=1.5", "replica_count must be a whole number"),
        ("replica_count=998", "1000 at most"),
        ("cluster=a b", "cluster must be"),
        ("on_data_loss=ignore", "wait or recreate"),
        ("max_keys_per_second=0", "max_keys_per_second must be"),
        ("host_timeout=1000", "host_timeout must be"),
        ("host_timeout=499ms", "host_timeout must be"),
        ("host_timeout=60.5s", "host_timeout must be"),
        ("stability_window=30", "stability_window must be"),
        ("stability_window=1h", "timeout must be longer"),
        ("job_variables={count=3}", "without cluster or count"),
        ("job_variables={ephemeral=true}", "With steer and fewer"),
    ] {
        let output = tofu.run(&["plan", "-var=replica_count=2", "-var", variable]).await?;
        ensure!(output.code == Some(1) && output.text().contains(reason), "{variable}: {}", output.text());
    }

    for settings in
        [&["-var=host_timeout=500ms"], &["-var=host_timeout=60s"], &[][..], &["-var-file=production.tfvars.example"]]
    {
        tofu.run(&[&["plan", "-out=plan"], settings].concat()).await?.success()?;
        let plan: Value = serde_json::from_str(&tofu.run(&["show", "-json", "-plan=plan"]).await?.success()?)?;
        let mut changes = plan["resource_changes"].as_array().into_iter().flatten();
        let run = changes.find(|change| change["name"] == "run").context("the plan does not run the job")?;
        let variables = run["change"]["after"]["triggers_replace"][2].as_object().context("no job variables")?;
        let mut validate = nomad.command()?;
        validate.args(["job", "validate"]);
        for (name, value) in variables {
            validate.arg(format!("-var={name}={}", value.as_str().context("a variable is no string")?));
        }
        validate.arg(job_file());
        process::run(validate).await?.success()?;
    }
    workspace.finish();
    Ok(())
}
