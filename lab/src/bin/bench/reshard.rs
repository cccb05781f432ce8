//! Times one change in the number of primaries, on a cluster made for that run alone.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{Cluster, Dataset, Ledger, Workload};

use crate::case::{Contender, DELAY, Move, Setting};
use crate::results::{Figures, figures};
use crate::watch::{Watch, until};
use crate::{floors, peers};

/// So many of the keys are read back after each run. The rest are only counted.
const READ_BACK: usize = 20_000;

pub async fn run(change: Move, contender: Contender, binary: &Path) -> Result<Figures> {
    let mut cluster = Cluster::new(binary).await?;
    cluster.defaults.redis.server = change.server;
    cluster.defaults.redis.delay = if change.setting == Setting::Delayed { DELAY } else { Duration::ZERO };
    if contender.is_attache() {
        cluster.defaults.flags.set("--migration", if contender == Contender::Keys { "keys" } else { "atomic" });
        cluster.resize(change.from, change.from).await?;
    } else {
        peers::form(&mut cluster, change).await?;
        peers::agreed(&cluster).await?;
    }
    cluster.load(change.keys).await?;
    let clients = Clients::start(&cluster, change).await?;
    let mut measured = match contender {
        Contender::Keys | Contender::Atomic => by_attache(&mut cluster, change, &clients).await?,
        peer => by_peer(&cluster, change, peer, &clients).await?,
    };
    measured.extend(clients.finish().await?);
    if change.setting == Setting::Delayed {
        measured.extend(figures([("round_trip_ms", round_trip(&cluster).await?.as_secs_f64() * 1e3)]));
    }

    let mut held = 0;
    for primary in cluster.shape().await?.primaries() {
        held += cluster[primary].redis.key_count().await?;
    }
    ensure!(held >= change.keys, "only {held} keys are left");
    Dataset::new(change.keys.min(READ_BACK)).verify(&mut cluster.client()).await?;
    cluster.finish()?;
    Ok(measured)
}

/// What the delay comes to, with the lateness of the proxy's timers.
async fn round_trip(cluster: &Cluster) -> Result<Duration> {
    const PINGS: u32 = 50;
    let mut connection = cluster[0].redis.connect_from_afar().await?;
    let start = Instant::now();
    for _ in 0..PINGS {
        redis::cmd("PING").exec_async(&mut connection).await?;
    }
    Ok(start.elapsed() / PINGS)
}

async fn by_attache(cluster: &mut Cluster, change: Move, clients: &Clients) -> Result<Figures> {
    let leader = cluster.leader().await?;
    let added: Vec<_> = cluster.add_servers(2 * change.to.saturating_sub(change.from)).await?.collect();
    let mut watch = Watch::new(cluster).await?;
    let quiet = watch.counting().await?;
    let asked = Instant::now();
    cluster.set_spec(change.to, change.to).await?;
    cluster.start_agents(added.clone())?;
    // The clock starts with the last look that found nothing begun, so any error is not in attache's favour.
    let mut start = asked;
    until("the move to begin", async || {
        let looked = Instant::now();
        if watch.counting().await? == quiet || !(added.is_empty() || watch.has_willing_primary(&added).await?) {
            start = looked;
            anyhow::bail!("no keys have been counted for a move");
        }
        Ok(())
    })
    .await?;
    clients.set_timed(true);
    watch.moved(change).await?;
    let took = start.elapsed();
    clients.set_timed(false);
    Ok(figures([
        ("move_s", took.as_secs_f64()),
        ("before_s", (start - asked).as_secs_f64()),
        ("peak_mb", cluster[leader].agent().peak_resident()? as f64 / 1e6),
    ]))
}

async fn by_peer(cluster: &Cluster, change: Move, peer: Contender, clients: &Clients) -> Result<Figures> {
    let (mut watch, transfers) = (Watch::new(cluster).await?, floors::transfers(change));
    let mut operator = Watch::from_afar(cluster).await?;
    if peer == Contender::Bare {
        floors::open(cluster, &transfers).await?;
    }
    clients.set_timed(true);
    let start = Instant::now();
    match peer {
        Contender::Floor => floors::migrate_atomically(&mut operator, change.server, &transfers).await?,
        Contender::Bare => floors::send_keys(cluster, &transfers).await?,
        Contender::Tuned => peers::rebalance(cluster, change, &["--cluster-pipeline", "1000"]).await?,
        _ => peers::rebalance(cluster, change, &[]).await?,
    }
    let took = start.elapsed();
    clients.set_timed(false);
    if peer == Contender::Bare {
        floors::close(cluster, &transfers).await?;
    }
    if matches!(peer, Contender::Bare | Contender::Floor) {
        watch.moved(change).await?;
    }
    ensure!(cluster.shape().await?.shards.len() == change.to, "the peer left another number of shards");
    Ok(figures([("move_s", took.as_secs_f64())]))
}

/// The clients of a loaded case. Their latencies count only during the move; their errors count throughout.
struct Clients(Option<Ledger>);

impl Clients {
    async fn start(cluster: &Cluster, change: Move) -> Result<Self> {
        if change.setting != Setting::Loaded {
            return Ok(Self(None));
        }
        let pause = Some(Duration::from_millis(1));
        let ledger = cluster.ledger(Workload { writers: 8, pause, keys_per_writer: 1_000, ..Workload::default() });
        ledger.set_timed(false);
        until("the clients to warm up", async || {
            ensure!(ledger.acknowledged() > 1_000, "they are stuck");
            Ok(())
        })
        .await?;
        Ok(Self(Some(ledger)))
    }

    fn set_timed(&self, timed: bool) {
        self.0.iter().for_each(|ledger| ledger.set_timed(timed));
    }

    async fn finish(self) -> Result<Figures> {
        let Some(ledger) = self.0 else { return Ok(Figures::new()) };
        let report = ledger.verify().await?;
        Ok(figures([
            ("p99_ms", report.latency(0.99).as_secs_f64() * 1e3),
            ("longest_ms", report.latency(1.0).as_secs_f64() * 1e3),
            ("timed_writes", report.latencies.len() as f64),
            ("errors", report.errors.values().sum::<u64>() as f64),
        ]))
    }
}
