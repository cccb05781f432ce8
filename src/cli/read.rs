//! Reads a cluster's keys for a command, and explains what is missing from them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::time::{Instant, sleep, timeout};

use super::output;
use crate::clock;
use crate::consul::{Contents, Error, Key, Store};
use crate::model::{Spec, SpecState, Status};
use crate::report::{Report, Stale};

/// How long a command gives the leader to take in a spec that has just been written.
const CATCH_UP: Duration = Duration::from_secs(3);
/// How often a status is judged again while no key changes, since it goes stale by age alone.
const TICK: Duration = Duration::from_secs(1);
/// The least time between two reads of a cluster whose keys change all the time.
const BETWEEN_READS: Duration = Duration::from_millis(100);
const MEASURED_WITHIN: Duration = Duration::from_secs(30);
const CLUSTERS_LISTED: usize = 20;

/// All the keys, waiting like [`Store::contents`]. A key that is missing here is truly missing, not denied.
async fn contents(store: &Store, after: u64) -> Result<Contents, Error> {
    let contents = store.contents(after).await?;
    let present = [
        (Key::Scaling, contents.scaling.is_some()),
        (Key::Status, contents.status.index != 0),
        (Key::Record, contents.record.index != 0),
        (Key::Leader, contents.lock.is_some()),
    ];
    for (key, _) in present.into_iter().filter(|(_, present)| !present) {
        store.client.get(&store.path(key), 0).await?;
    }
    Ok(contents)
}

/// The keys of a cluster that exists.
pub async fn existing(store: &Store) -> Result<Contents> {
    let contents = contents(store, 0).await?;
    if !exists(&contents) {
        bail!(unknown(store).await);
    }
    Ok(contents)
}

/// The leader's status, stale or not, and the keys beside it.
pub async fn latest(store: &Store) -> Result<(Report, Contents)> {
    let mut contents = existing(store).await?;
    let mut feed = KeyWatch::new(store);
    let start = Instant::now();
    loop {
        let report = report(store, &contents)?;
        if !matches!(report.stale, Some(Stale::EarlierSpec | Stale::EarlierLeader)) || start.elapsed() >= CATCH_UP {
            return Ok((report, contents));
        }
        contents = feed.next().await?;
    }
}

/// The same, once the leader has measured the slots, if it is doing so.
pub async fn measured(store: &Store) -> Result<(Report, Contents)> {
    let (mut latest, mut feed, start) = (latest(store).await?, KeyWatch::new(store), Instant::now());
    let is_awaited = |report: &Report| report.stale.is_none() && report.status.sizes.outdated;
    if is_awaited(&latest.0) {
        output::note("The leader is measuring the slots.");
    }
    while is_awaited(&latest.0) && start.elapsed() < MEASURED_WITHIN {
        let contents = feed.next().await?;
        latest = (report(store, &contents)?, contents);
    }
    if is_awaited(&latest.0) {
        output::note("It has not finished, so the sizes that follow may be off.");
    }
    Ok(latest)
}

/// Fails if the status is stale.
pub fn believe(report: &Report) -> Result<()> {
    report.stale.map_or(Ok(()), |stale| Err(anyhow!("the status of {} is stale: {stale}", report.status.cluster)))
}

/// Fails if the status lists only some of the nodes.
pub fn whole(status: &Status) -> Result<()> {
    let omitted = status.nodes_omitted;
    ensure!(omitted == 0, "the status has no room in Consul for {omitted} nodes; shorten --host and --zone");
    Ok(())
}

/// The stored status, or all that can be said in its absence.
pub fn report(store: &Store, contents: &Contents) -> Result<Report> {
    Report::stored(contents, clock::now()).ok_or_else(|| {
        if let Some(error) = contents.status.error().or(contents.leader.error()) {
            return error.clone().into();
        }
        let agents = match contents.members.len() {
            0 => "No agent is in the roster; check that the job runs, and its agents' logs".to_owned(),
            count => format!("The roster has {count} of its agents; if this lasts, check their logs"),
        };
        let spec =
            spec(store, contents).map_or_else(|problem| problem.to_string(), |spec| format!("The spec is {spec}."));
        anyhow!("no leader has published {}. {agents}. {spec}", store.path(Key::Status))
    })
}

/// The spec as it is written now.
pub fn spec(store: &Store, contents: &Contents) -> Result<Spec> {
    let mut state = SpecState::default();
    let entry = contents.scaling.as_ref().map(|entry| (entry.modify_index, entry.value.as_slice()));
    state.read(&store.path(Key::Scaling), entry);
    state.good.ok_or_else(|| state.problem.map_or_else(|| anyhow!("there is no spec"), Into::into))
}

/// Whether an operator or an agent has ever written anything for this cluster.
pub fn exists(contents: &Contents) -> bool {
    contents.scaling.is_some() || contents.record.index != 0 || contents.status.index != 0 || has_agents(contents)
}

pub fn has_agents(contents: &Contents) -> bool {
    !contents.members.is_empty() || !contents.unreadable_members.is_empty() || contents.lock.is_some()
}

/// Says that the cluster does not exist, and which do.
pub async fn unknown(store: &Store) -> String {
    let others = match others(store).await {
        Some(others) => format!("The clusters on this Consul: {others}"),
        None => {
            "No other cluster is to be seen either; check --consul-addr, or create it with `attache scale`".to_owned()
        }
    };
    format!("there is no cluster \"{}\": {} does not exist. {others}", store.cluster, store.path(Key::Scaling))
}

/// The names of the other clusters, the most alike first.
pub async fn others(store: &Store) -> Option<String> {
    let (keys, own) = (store.client.names("service/").await.ok()?, store.cluster.to_string());
    let names: BTreeSet<_> = keys
        .iter()
        .filter_map(|key| key.strip_prefix("service/")?.split_once('/'))
        .filter(|(name, rest)| *name != own && (*rest == "scaling" || rest.starts_with("attache/")))
        .map(|(name, _)| (strsim::damerau_levenshtein(name, &own), name))
        .collect();
    let listed: Vec<_> = names.iter().take(CLUSTERS_LISTED).map(|(_, name)| *name).collect();
    let more = if names.len() > listed.len() { ", …" } else { "" };
    (!names.is_empty()).then(|| listed.join(", ") + more)
}

/// A cluster's keys, again and again.
pub struct KeyWatch<'a> {
    store: &'a Store,
    last: Option<Contents>,
    /// The next read. It outlasts a tick, so that a slow Consul is not asked anew each second.
    pending: LocalBoxFuture<'a, Result<Contents, Error>>,
}

impl<'a> KeyWatch<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store, last: None, pending: contents(store, 0).boxed_local() }
    }

    /// The keys: at once the first time, and then when they change or a second has passed.
    pub async fn next(&mut self) -> Result<Contents, Error> {
        let read = match &self.last {
            None => self.pending.as_mut().await,
            Some(last) => match timeout(TICK, self.pending.as_mut()).await {
                Ok(read) => read,
                Err(_) => return Ok(last.clone()),
            },
        };
        let store = self.store;
        let (pause, after) = read.as_ref().map_or((TICK, 0), |contents| (BETWEEN_READS, contents.index));
        self.pending = sleep(pause).then(move |()| contents(store, after)).boxed_local();
        self.last = read.as_ref().ok().cloned();
        read
    }
}
