//! `attache up`: makes a cluster, or brings its job to what is asked.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::builder::FalseyValueParser;
use tokio::time::{sleep, timeout};

use super::connect::Target;
use super::exit::with_remedy;
use super::wait::{self, Meter};
use super::{Usage, credentials, output, read, scale};
use crate::consul::Key;
use crate::deploy::{self, Change, Mode, Progress, Rollout, Site, UpRequest, Variables};
use crate::model::Spec;
use crate::nomad;

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// Make a cluster with passwords and volumes, or change its job's variables. It can be run again at any time.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache up --cluster cache --primaries 3 --replicas 3
  attache up --cluster cache --var redis_memory_mb=4096 --dry-run

A variable that is left out keeps its value. Nomad is reached by NOMAD_ADDR, NOMAD_TOKEN and its other variables.")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The number of shards
    #[arg(long, env = "ATTACHE_PRIMARIES", value_name = "N", requires = "replicas")]
    primaries: Option<usize>,
    /// The number of replicas in all, not for each primary
    #[arg(long, env = "ATTACHE_REPLICAS", value_name = "N", requires = "primaries")]
    replicas: Option<usize>,
    /// A variable of the job; it wins over --var-file
    #[arg(long, env = "ATTACHE_VAR", value_name = "NAME=VALUE")]
    var: Vec<String>,
    /// A file of the job's variables, in HCL or JSON
    #[arg(long, env = "ATTACHE_VAR_FILE", value_name = "FILE")]
    var_file: Vec<PathBuf>,
    /// Have the nodes speak only TLS, with an authority and a certificate of their own
    #[arg(long, env = "ATTACHE_TLS", value_parser = FalseyValueParser::new())]
    tls: bool,
    /// Do without passwords: anyone who reaches a node can read and delete every key
    #[arg(long)]
    insecure: bool,
    /// Do without volumes: a stop of the job loses every key
    #[arg(long)]
    ephemeral: bool,
    /// Show what would change, and change nothing
    #[arg(long, env = "ATTACHE_DRY_RUN", value_parser = FalseyValueParser::new())]
    dry_run: bool,
    /// Check just the given variables and make their secrets and volumes, for another tool to run the job
    #[arg(long, env = "ATTACHE_PREPARE", value_parser = FalseyValueParser::new(), conflicts_with = "tls")]
    prepare: bool,
    /// When to give up
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "1h")]
    timeout: humantime::Duration,
}

pub async fn run(args: Args) -> Result<()> {
    let given = given(&args).map_err(|error| Usage(format!("{error:#}")))?;
    let counts = args.primaries.zip(args.replicas).map(|(primaries, replicas)| Spec::new(primaries, replicas));
    let counts = counts.transpose().map_err(|error| Usage(error.to_string()))?;
    let store = args.target.store()?;
    let name = store.cluster.to_string();
    if name.len() > 55 || name.contains(['_', '.']) || name.ends_with('-') {
        bail!(Usage(format!(
            "{name} cannot name a Consul service; give --cluster up to 55 letters, digits and inner dashes"
        )));
    }
    let namespace = Some(given.text("namespace")).filter(|namespace| !namespace.is_empty());
    let site = Site::read(store, namespace).await.map_err(with_remedy)?;
    let written = read::spec(&site.store, &site.contents);
    let is_written = |spec: &Spec| {
        written.as_ref().is_ok_and(|old| (old.primaries, old.replicas) == (spec.primaries, spec.replicas))
    };
    let new_counts = counts.filter(|counts| !is_written(counts) && !args.prepare);
    let spec = match (counts, written) {
        (Some(counts), _) => counts,
        (None, Err(_)) if site.contents.scaling.is_none() => {
            bail!(Usage(format!("{name} has no spec yet; give --primaries and --replicas")))
        }
        (None, written) => written?,
    };
    if new_counts.is_some() {
        site.store.may_write(Key::Scaling).await?;
    }
    let is_whole = args.prepare || !args.var_file.is_empty();
    let request =
        UpRequest { spec, given, is_whole, tls: args.tls, mode: if args.prepare { Mode::Prepare } else { Mode::Run } };
    let change = Change::work_out(site, &request).await.map_err(with_remedy)?;

    let counts = new_counts.map(|spec| format!("ask for {spec} in {}", change.site.store.path(Key::Scaling)));
    let lines: Vec<_> = counts.iter().chain(&change.lines).collect();
    output::say(match (lines.is_empty(), args.dry_run) {
        (true, _) => format!("Nothing changes for {name}."),
        (false, true) => format!("For {name}, this would:"),
        (false, false) => format!("For {name}, this will:"),
    })?;
    lines.iter().try_for_each(|line| output::say(format!("  - {line}")))?;
    if args.dry_run {
        return Ok(());
    }
    let mut waiting = Waiting::default();
    match timeout(*args.timeout, apply(&change, request.mode, new_counts, &mut waiting)).await {
        Ok(applied) => applied.map_err(with_remedy),
        Err(_) => {
            bail!("timed out after {}: {}. Nomad goes on, and `attache up` follows it again", args.timeout, waiting.now)
        }
    }
}

fn given(args: &Args) -> Result<Variables> {
    let mut given = Variables::default();
    args.var_file.iter().try_for_each(|file| given.read(file))?;
    args.var.iter().try_for_each(|assignment| given.assign(assignment))?;
    for (name, _) in
        [("insecure", args.insecure), ("ephemeral", args.ephemeral)].into_iter().filter(|(_, is_on)| *is_on)
    {
        given.set(name, true);
    }
    if args.ephemeral && !given.text("volume").is_empty() {
        bail!("give either --ephemeral or the variable volume");
    }
    Ok(given)
}

async fn apply(change: &Change, mode: Mode, counts: Option<Spec>, waiting: &mut Waiting) -> Result<()> {
    let store = &change.site.store;
    // First, since a spec that cannot be rewritten is refused here.
    if let Some(counts) = counts {
        scale::write(store, counts).await?;
    }
    change.prepare().await?;
    if change.starts_over {
        waiting.until(async || deploy::stop_job(&change.site).await).await?;
    }
    for stage in &change.stages {
        let mut rollout = Rollout::new(change, stage);
        waiting.until(async || rollout.make_volumes().await).await?;
        if mode == Mode::Prepare {
            return Ok(());
        }
        waiting.until(async || rollout.submit().await).await?;
        waiting.until(async || rollout.look().await).await?;
    }
    change.schedule_backups().await?;
    let spec = wait::until_converged(store, &mut waiting.now).await?;
    // The leader's change of the count is a deployment too, during which Nomad refuses much.
    let mut rollout = Rollout::new(change, change.variables());
    waiting.until(async || rollout.look().await).await?;
    output::say(format!("{} is converged: {spec}.", store.cluster))?;
    let status = read::latest(store).await.context("the cluster is up, but its status cannot be read")?.0.status;
    credentials::introduce(&status, change.variables())
}

/// What a command has last waited for.
pub struct Waiting {
    meter: Meter,
    pub now: String,
}

impl Default for Waiting {
    fn default() -> Self {
        Self { meter: Meter::new(), now: "Nomad or Consul has not answered".to_owned() }
    }
}

impl Waiting {
    /// Repeats a step until it is done. A server that is choosing a leader is waited for.
    pub async fn until(&mut self, mut step: impl AsyncFnMut() -> Result<Progress>) -> Result<()> {
        loop {
            self.now = match step().await {
                Ok(Progress::Done) => return Ok(()),
                Ok(Progress::Waiting(why)) => why,
                Err(error) if is_passing(&error) => error.to_string(),
                Err(error) => return Err(error),
            };
            self.meter.show(self.now.trim_end_matches('.'), None);
            sleep(LOOK_EVERY).await;
        }
    }
}

fn is_passing(error: &anyhow::Error) -> bool {
    let nomad = error.downcast_ref::<nomad::Error>();
    nomad.is_some_and(|error| matches!(error, nomad::Error::Unreachable { .. }) || error.says("No cluster leader"))
        || matches!(error.downcast_ref(), Some(crate::consul::Error::Unreachable { .. }))
}
