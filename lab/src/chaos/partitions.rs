//! Chaos on the lab's hosts: seeded partitions under `host-timeout`, in one direction or both.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;

use super::log::log;
use crate::dataset::Dataset;
use crate::hosts::{Direction, Hosts, Machine};
use crate::ledger::{Ledger, Promise, Workload};

/// So many hosts, and as many shards. Any two can be cut off, and leave most primaries together.
const HOSTS: usize = 5;
const NODE_TIMEOUT: Duration = Duration::from_secs(5);

/// Who is cut from whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Split {
    OneLink,
    OneHost,
    TwoHosts,
}

/// What a run did.
#[derive(Debug, Default)]
pub struct Outcome {
    pub splits: BTreeMap<Split, usize>,
    pub one_way: usize,
    pub acknowledged: u64,
    /// Those that replicas called because a host was silent, and won.
    pub elections: usize,
}

/// Deals so many partitions, one at a time. Fails if a confirmed write is lost or the cluster does not converge.
pub async fn run(attache: &Path, seed: u64, count: usize) -> Result<Outcome> {
    let mut hosts = Hosts::start(attache, HOSTS).await?;
    hosts.form(HOSTS, NODE_TIMEOUT, "1s").await?;
    let (dataset, mut client) = (Dataset::new(2_000), hosts.job.client());
    dataset.load(&mut client).await?;
    let (mut dice, mut outcome, mut reports) = (Rng::with_seed(seed), Outcome::default(), Vec::new());
    for number in 1..=count {
        let ledger = Ledger::start(hosts.job.client(), Workload { writers: 6, ..Workload::confirmed() });
        ledger.progress().await?;
        strike(&hosts, &mut dice, &mut outcome).await?;
        let context = format!("after partition {number} of seed {seed}");
        hosts.job.converged_to(HOSTS, HOSTS).await.context(context.clone())?;
        ledger.progress().await?;
        let report = ledger.stop().await;
        ensure!(report.confirmed > 0, "no replica confirmed any write: {report}");
        log(format_args!("converged: {report}"));
        outcome.acknowledged += report.acknowledged;
        reports.push(report);
        for report in &reports {
            let lost = report.lost(&mut client, Promise::Confirmed).await?;
            ensure!(lost.is_empty(), "{context}, {} keys have lost a write, such as {}", lost.len(), lost[0]);
        }
        dataset.verify(&mut client).await.context(context)?;
    }
    outcome.elections = hosts.elections_on_silence().await?;
    hosts.finish()?;
    Ok(outcome)
}

async fn strike(hosts: &Hosts, dice: &mut Rng, outcome: &mut Outcome) -> Result<()> {
    let mut order: Vec<&Machine> = hosts.all().iter().collect();
    dice.shuffle(&mut order);
    let split = [Split::OneLink, Split::OneHost, Split::OneHost, Split::TwoHosts, Split::TwoHosts][dice.usize(..5)];
    let (near, mut far) = match split {
        Split::OneLink => (&order[..1], order[1..2].to_vec()),
        Split::OneHost => (&order[..1], order[1..].to_vec()),
        Split::TwoHosts => (&order[..2], order[2..].to_vec()),
    };
    let (direction, loses_consul) = ([Direction::In, Direction::Out, Direction::Both][dice.usize(..3)], dice.bool());
    far.extend(hosts.servers.iter().filter(|_| loses_consul));
    // Some end before the hold, some between that and the election, and some outlast the node timeout.
    let span = Duration::from_millis(if dice.u8(..3) == 0 { dice.u64(200..1_500) } else { dice.u64(1_500..8_000) });
    let names = |machines: &[&Machine]| machines.iter().map(|one| one.name.clone()).collect::<Vec<_>>().join(" ");
    log(format_args!("{} from {}, {direction:?}, for {span:?}", names(near), names(&far)));
    try_join_all(near.iter().map(|host| host.cut(direction, far.iter().copied()))).await?;
    tokio::time::sleep(span).await;
    try_join_all(near.iter().map(|host| host.mend())).await?;
    *outcome.splits.entry(split).or_default() += 1;
    outcome.one_way += usize::from(direction != Direction::Both);
    Ok(())
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { splits, one_way, acknowledged, elections } = self;
        writeln!(f, "{} partitions, {one_way} of them one-way: {splits:?}", splits.values().sum::<usize>())?;
        write!(f, "{acknowledged} writes acknowledged, {elections} elections on silence; no confirmed write was lost")
    }
}
