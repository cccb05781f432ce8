//! `attache up`: makes a cluster, or brings its job to what is asked.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::builder::FalseyValueParser;

use super::connect::Target;
use super::exit::with_remedy;
use super::waiting::Waiting;
use super::{Usage, anonymous, credentials, output, read, scale, wait};
use crate::consul::Key;
use crate::deploy::{self, Change, Mode, Rollout, Site, UpRequest, Variables, spread};
use crate::model::Spec;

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
    /// Replace the certificate that --tls has made now, and not only in its last year or when it lacks a new host
    #[arg(long, env = "ATTACHE_RENEW_CERTIFICATE", value_parser = FalseyValueParser::new())]
    renew_certificate: bool,
    /// Ask for no password: anyone who reaches a node can read and delete every key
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
    let mode = if args.prepare { Mode::Prepare } else { Mode::Run };
    let request = UpRequest { spec, given, is_whole, tls: args.tls, renews_certificate: args.renew_certificate, mode };
    let change = Change::work_out(site, &request).await.map_err(with_remedy)?;

    let counts = new_counts.map(|spec| format!("ask for {spec} in {}", change.site.store.path(Key::Scaling)));
    let lines: Vec<_> = counts.iter().chain(&change.lines).collect();
    output::say(match (lines.is_empty(), args.dry_run) {
        (true, _) => format!("Nothing changes for {name}."),
        (false, true) => format!("For {name}, this would:"),
        (false, false) => format!("For {name}, this will:"),
    })?;
    lines.iter().try_for_each(|line| output::say(format!("  - {line}")))?;
    if change.closes && change.site.is_running() {
        anonymous::report(&change.site).await?;
    }
    if args.dry_run {
        return Ok(());
    }
    let work = async |waiting: &mut Waiting| apply(&change, mode, new_counts, waiting).await;
    Waiting::within(args.timeout, "Nomad goes on, and `attache up` follows it again", work).await.map_err(with_remedy)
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
    let renewed = change.prepare().await?;
    if change.starts_over {
        waiting.until(async || deploy::stop_job(&change.site).await).await?;
    }
    let is_live = change.site.is_running() && !change.starts_over;
    if change.closes && !is_live {
        change.close().await?;
    }
    let mut rollout = Rollout::new(change);
    waiting.until(async || rollout.make_volumes().await).await?;
    if mode == Mode::Run {
        waiting.until(async || rollout.submit().await).await?;
        waiting.until(async || rollout.look().await).await?;
    }
    if let Some(fingerprint) = renewed.filter(|_| is_live) {
        waiting.until(async || spread::of_certificate(store, &fingerprint).await).await?;
    }
    // Only now does every node have the users.
    if change.closes && is_live {
        spread::ensure_users_can_change(&store.contents(0).await?)?;
        waiting.until_spread(store, &change.secret()?, &change.close().await?).await?;
    }
    if mode == Mode::Prepare {
        return Ok(());
    }
    change.schedule_backups().await?;
    let spec = wait::until_converged(store, &mut waiting.now).await?;
    // The leader's change of the count is a deployment too, during which Nomad refuses much.
    waiting.until(async || rollout.look().await).await?;
    output::say(format!("{} is converged: {spec}.", store.cluster))?;
    let status = read::latest(store).await.context("the cluster is up, but its status cannot be read")?.0.status;
    credentials::introduce(&status, &change.variables)
}
