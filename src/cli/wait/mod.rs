//! `attache wait`: blocks until the cluster has converged or drained, and has stayed so if asked.

mod meter;

use anyhow::{Result, bail};
use clap::builder::FalseyValueParser;
use tokio::time::{Instant, timeout};

pub use self::meter::Meter;
use super::connect::Target;
use super::read::{self, KeyWatch};
use super::{Usage, output};
use crate::consul::{self, Contents, Store};
use crate::model::{Progress, Reason, Spec, Status, Timestamp};
use crate::report::{self, Stale};

/// Wait until the cluster matches the present spec, or until its surplus nodes are safe to stop.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache wait --cluster cache
  attache wait --cluster cache --for drained --timeout 1h
  attache wait --cluster cache --stable 30s --fail-on-lapse")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    terms: Terms,
    /// When to give up
    #[arg(long, env = "ATTACHE_TIMEOUT", value_name = "TIME", default_value = "10m")]
    timeout: humantime::Duration,
    #[command(flatten)]
    format: output::Format,
}

#[derive(clap::Args)]
struct Terms {
    /// What to wait for
    #[arg(long = "for", env = "ATTACHE_FOR", value_name = "STATE", default_value = "converged")]
    goal: Goal,
    /// How long it must hold without a lapse; a lapse starts the time again
    ///
    /// It ends with the first status that the leader writes after that time, so up to 5 s later.
    #[arg(long, env = "ATTACHE_STABLE", value_name = "TIME", default_value = "0s")]
    stable: humantime::Duration,
    /// Exit with 1 at the first lapse within --stable, or when the settings are refused
    #[arg(long, env = "ATTACHE_FAIL_ON_LAPSE", value_parser = FalseyValueParser::new())]
    fail_on_lapse: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Goal {
    /// The counts match, slots are even, replicas are in sync, and nothing blocks
    Converged,
    /// Lowering the job's count to the spec's total would stop only spares
    Drained,
}

/// The goal holds.
struct Met {
    spec: Spec,
    /// Changes with any lapse, even one too short to be seen from here.
    since: Option<Timestamp>,
    /// The index of the status that says so. `None` for a cluster that has never run, which needs no leader's word.
    witness: Option<u64>,
}

/// Why the goal does not hold.
struct Unmet {
    why: String,
    progress: Option<Progress>,
}

impl<E: std::fmt::Display> From<E> for Unmet {
    fn from(why: E) -> Self {
        Self { why: why.to_string().trim_end_matches('.').to_owned(), progress: None }
    }
}

/// What to tell if time runs out.
struct WaitLog<'a> {
    now: &'a mut String,
    last_lapse: Option<String>,
}

pub async fn run(args: Args) -> Result<()> {
    if *args.terms.stable >= *args.timeout {
        bail!(Usage(format!("--timeout ({}) must be longer than --stable ({})", args.timeout, args.terms.stable)));
    }
    let store = args.target.store()?;
    let state = if args.terms.goal == Goal::Converged { "converged" } else { "drained" };
    let mut log = WaitLog { now: &mut "Consul has not answered".to_owned(), last_lapse: None };
    match timeout(*args.timeout, follow(&args.terms, &store, state, &mut log)).await {
        Ok(spec) if args.format.json => {
            output::say(serde_json::json!({ "cluster": store.cluster, "state": state, "spec": spec? }))
        }
        Ok(spec) => output::say(format!("{} is {state}: {}.", store.cluster, spec?)),
        Err(_) => {
            let lapse = log.last_lapse.map(|why| format!(". The stability window was last broken by: {why}"));
            let (limit, cluster, lapse) = (args.timeout, &store.cluster, lapse.unwrap_or_default());
            bail!("timed out after {limit} waiting for {cluster} to be {state}: {}{lapse}", log.now)
        }
    }
}

/// Until then, `now` says why not.
pub async fn until_converged(store: &Store, now: &mut String) -> Result<Spec> {
    let terms = Terms { goal: Goal::Converged, stable: std::time::Duration::ZERO.into(), fail_on_lapse: false };
    follow(&terms, store, "converged", &mut WaitLog { now, last_lapse: None }).await
}

async fn follow(args: &Terms, store: &Store, state: &str, log: &mut WaitLog<'_>) -> Result<Spec> {
    let (mut feed, mut meter) = (KeyWatch::new(store), Meter::new());
    let mut window: Option<(Instant, Met)> = None;
    loop {
        let judged = match feed.next().await {
            Ok(contents) if read::exists(&contents) => match judge(args.goal, store, &contents) {
                Err(_)
                    if args.fail_on_lapse
                        && let Some(why) = refused_settings(store, &contents) =>
                {
                    bail!(why)
                }
                Ok(met) if met.witness.is_none() => no_unseen_nodes(store, met.spec).await.map(|()| met),
                judged => judged,
            },
            Ok(_) => Err(read::unknown(store).await.into()),
            // Not a lapse: the next status tells whether there was one in the meantime.
            Err(error) => {
                *log.now = Unmet::from(error.condition()).why;
                meter.show(log.now, None);
                continue;
            }
        };
        let lapse = match (&window, &judged) {
            (Some(_), Err(unmet)) => Some(unmet.why.clone()),
            (Some((_, last)), Ok(met)) if (last.since, last.spec) != (met.since, met.spec) => {
                Some("a short lapse, a new spec or a change of leader; `attache history` may show which".to_owned())
            }
            _ => None,
        };
        if let Some(why) = lapse {
            if args.fail_on_lapse {
                bail!("{} did not stay {state} for {}: {why}", store.cluster, args.stable);
            }
            meter.show(&format!("no longer {state}: {why}"), None);
            (window, log.last_lapse) = (None, Some(why));
        }
        match judged {
            Ok(met) if args.stable.is_zero() => return Ok(met.spec),
            Ok(met) => {
                // Only a status written after the window's end shows that the leader lived to see it.
                let vouched = |last: &Met| met.witness.is_none() || met.witness != last.witness;
                if window.as_ref().is_some_and(|(opened, last)| opened.elapsed() >= *args.stable && vouched(last)) {
                    return Ok(met.spec);
                }
                window = Some((window.map_or_else(Instant::now, |(opened, _)| opened), met));
                *log.now = format!("{state}; it must hold for {}", args.stable);
                meter.show(log.now, None);
            }
            Err(Unmet { why, progress }) => {
                meter.show(&why, progress.as_ref());
                *log.now = progress.map(|moved| format!("{why} ({})", report::progress(&moved))).unwrap_or(why);
            }
        }
    }
}

/// No wait mends these.
fn refused_settings(store: &Store, contents: &Contents) -> Option<String> {
    let report = read::report(store, contents).ok().filter(|report| report.stale.is_none())?;
    let mut blocking = report.status.conditions.iter().filter(|one| one.is_blocking());
    blocking.find(|one| one.reason == Reason::SettingsInvalid).map(ToString::to_string)
}

fn judge(goal: Goal, store: &Store, contents: &Contents) -> Result<Met, Unmet> {
    let spec = read::spec(store, contents)?;
    if goal == Goal::Drained && contents.record.index == 0 && contents.status.index == 0 && !read::has_agents(contents)
    {
        return Ok(Met { spec, since: None, witness: None });
    }
    let report = read::report(store, contents)?;
    if report.stale == Some(Stale::EarlierSpec) {
        return Err(Stale::EarlierSpec.into());
    }
    read::believe(&report)?;
    let status = &*report.status;
    let (holds, since) = match goal {
        Goal::Converged => (status.converged, status.converged_since),
        Goal::Drained => (status.drained, None),
    };
    // After a restore of Consul, the leader may have read the spec and yet keep to another.
    if holds && status.spec == Some(spec) {
        return Ok(Met { spec, since, witness: Some(contents.status.index) });
    }
    Err(Unmet { progress: status.progress, ..obstacle(goal, status).into() })
}

/// A cluster whose keys Consul has lost, or that the Go tool runs, looks like one that has never run. Its service
/// tells them apart, if the token may read that.
async fn no_unseen_nodes(store: &Store, spec: Spec) -> Result<(), Unmet> {
    let cluster = store.cluster.to_string();
    match store.client.service_addresses(&cluster).await.map(|nodes| nodes.len()) {
        Ok(count) if count > spec.total() => {
            Err(format!("the service {cluster} has {count} nodes, and no agent is there to empty those to be stopped")
                .into())
        }
        Ok(_) | Err(consul::Error::Denied { .. }) => Ok(()),
        Err(error) => Err(error.condition().to_string().into()),
    }
}

fn obstacle(goal: Goal, status: &Status) -> String {
    match status.conditions.iter().find(|condition| condition.is_blocking()) {
        Some(condition) => format!("{}: {condition}", condition.reason),
        None if goal == Goal::Drained && status.converged => {
            "Nomad might stop a node that is not a spare; look for equal indexes and leaving nodes in `attache status`"
                .to_owned()
        }
        // The summary of a move has figures, which would make each status look like news.
        None if status.progress.is_some() => "moving slots".to_owned(),
        None => status.summary.clone(),
    }
}
