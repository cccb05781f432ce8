//! A primary is told to stop while one very large slot is half moved, from it or to it.

use anyhow::{Context, Result, ensure};
use lab::{BigSlot, Cluster, End, Ledger, Server, eventually};

use crate::ATTACHE;

/// At [`RATE_LIMIT`] they take far longer than an agent has to stop.
const KEYS: usize = 20_000;
const RATE_LIMIT: &str = "max-keys-per-second: 200";

#[derive(Clone, Copy, PartialEq)]
enum Setting {
    AnotherLeads,
    ItLeads,
    /// The leader notices nothing for seconds, and so keeps to the rate limit.
    ConsulIsSilent,
    /// Its replica has the same epoch, the highest, so that `TAKEOVER` alone gives it no new one.
    SharedEpoch,
}

#[tokio::test]
async fn a_source_on_redis_7_hands_over() -> Result<()> {
    assert_hands_over(Server::Redis72, End::Source, Setting::AnotherLeads).await
}

#[tokio::test]
async fn a_target_on_redis_7_hands_over_while_consul_is_silent() -> Result<()> {
    assert_hands_over(Server::Redis72, End::Target, Setting::ConsulIsSilent).await
}

#[tokio::test]
async fn a_source_on_redis_6_hands_over_while_consul_is_silent() -> Result<()> {
    assert_hands_over(Server::Redis62, End::Source, Setting::ConsulIsSilent).await
}

#[tokio::test]
async fn a_target_on_redis_8_hands_over_when_its_agent_leads() -> Result<()> {
    assert_hands_over(Server::Redis8, End::Target, Setting::ItLeads).await
}

#[tokio::test]
async fn a_source_on_valkey_9_hands_over_when_its_agent_leads() -> Result<()> {
    assert_hands_over(Server::Valkey9, End::Source, Setting::ItLeads).await
}

#[tokio::test]
async fn a_target_on_valkey_9_hands_over() -> Result<()> {
    assert_hands_over(Server::Valkey9, End::Target, Setting::AnotherLeads).await
}

#[tokio::test]
async fn a_source_whose_replica_shares_its_epoch_hands_over_at_the_first_takeover() -> Result<()> {
    assert_hands_over(Server::Redis62, End::Source, Setting::SharedEpoch).await
}

#[tokio::test]
async fn a_target_whose_replica_shares_its_epoch_hands_over_at_the_first_takeover() -> Result<()> {
    assert_hands_over(Server::Redis8, End::Target, Setting::SharedEpoch).await
}

#[tokio::test]
async fn the_source_of_an_atomic_move_hands_over() -> Result<()> {
    let (mut cluster, slot, ledger) = big_slot(Server::Redis8, "atomic").await?;
    let source = End::Source.primary();
    // No rate limit applies to an atomic move, so the server is made to dwell on each key.
    cluster[source].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "5000"]).await?;
    cluster.start_agents_led_by(End::Target.replica()).await?;
    cluster.set_spec(1, 1).await?;
    eventually("the move to be under way", async || {
        ensure!(cluster[source].redis.info("persistence").await?["rdb_bgsave_in_progress"] == "1", "it is not");
        Ok(())
    })
    .await?;

    assert_exits_cleanly(&cluster, source).await?;

    assert_eq!(cluster[End::Source.replica()].redis.times_called("cluster|failover").await?, 1);
    cluster[source].redis.stop().await?;
    assert_ends_whole(cluster, End::Source, slot, ledger).await
}

/// A leader that is refused by Consul closes the slot at full speed, so the handover may come before or after that.
#[tokio::test]
async fn either_end_stops_and_loses_nothing_while_the_slot_is_closed_for_lack_of_consul() -> Result<()> {
    let stop = async |end: End| {
        let (mut cluster, slot, ledger) = big_slot(Server::Redis72, "keys").await?;
        cluster.start_agents_led_by(end.other().replica()).await?;
        start_slowly(&mut cluster).await?;
        cluster.consul.kill();

        assert_exits_cleanly(&cluster, end.primary()).await?;

        let shape = cluster.shape().await?;
        ensure!(!shape.primaries().contains(&end.primary()), "it still has slots:\n{shape}");
        cluster[end.primary()].redis.stop().await?;
        ledger.progress().await?;
        cluster.consul.start().await?;
        assert_ends_whole(cluster, end, slot, ledger).await
    };
    tokio::try_join!(stop(End::Source), stop(End::Target)).map(drop)
}

async fn assert_hands_over(server: Server, end: End, setting: Setting) -> Result<()> {
    let (mut cluster, slot, ledger) = big_slot(server, "keys").await?;
    let other = end.other();
    if setting == Setting::SharedEpoch {
        cluster.share_highest_epoch(end.primary(), end.replica(), other.replica()).await?;
    }
    cluster.start_agents_led_by(if setting == Setting::ItLeads { end.primary() } else { other.replica() }).await?;
    start_slowly(&mut cluster).await?;
    let consul = cluster.consul.process().context("Consul does not run")?;
    if setting == Setting::ConsulIsSilent {
        consul.pause();
    }

    assert_exits_cleanly(&cluster, end.primary()).await?;

    let shape = cluster.shape().await?;
    let mut primaries = [end.replica(), other.primary()];
    primaries.sort_unstable();
    ensure!(shape.primaries() == primaries, "the role was not handed over while the slot was half moved:\n{shape}");
    if setting == Setting::SharedEpoch {
        // Two primaries with one epoch settle it by their IDs, and the loser drops its writes.
        let successor = &cluster[end.replica()].redis;
        let (epoch, log) = (successor.view().await?.myself().epoch, successor.log());
        assert_eq!(log.matches("Taking over").count(), 1);
        ensure!(log.contains(&format!("New configEpoch set to {epoch}\n")), "the epoch came of a collision");
    }
    for primary in primaries {
        assert_ne!(cluster[primary].redis.key_count_in(BigSlot::SLOT).await?, 0, "the slot is not half moved");
    }
    cluster[end.primary()].redis.stop().await?;
    ledger.progress().await?;
    consul.resume();
    assert_ends_whole(cluster, end, slot, ledger).await
}

/// Four nodes with no agents yet, and clients that write to the slot.
async fn big_slot(server: Server, migration: &str) -> Result<(Cluster, BigSlot, Ledger)> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.flags.set("--migration", migration);
    cluster.add_servers(4).await?;
    let slot = BigSlot::lay_out(&cluster, KEYS).await?;
    let ledger = cluster.traffic(0, BigSlot::workload()).await?;
    Ok((cluster, slot, ledger))
}

async fn start_slowly(cluster: &mut Cluster) -> Result<()> {
    cluster.set_spec_with(1, 1, RATE_LIMIT).await?;
    eventually("some hundred keys to have moved", async || {
        let moved = cluster[End::Target.primary()].redis.key_count_in(BigSlot::SLOT).await?;
        ensure!(moved >= 300, "{moved} have");
        Ok(())
    })
    .await
}

async fn assert_exits_cleanly(cluster: &Cluster, node: usize) -> Result<()> {
    let status = cluster[node].agent().stop().await?;
    ensure!(status.success(), "told to stop, the agent ended with {status}");
    Ok(())
}

/// Lifts the rate limit. The move ends, and no key or write is lost.
async fn assert_ends_whole(mut cluster: Cluster, stopped: End, slot: BigSlot, ledger: Ledger) -> Result<()> {
    cluster.end_session(stopped.primary()).await?;
    if stopped == End::Target {
        cluster.add_replacement(stopped.primary()).await?;
    }
    cluster.set_spec(1, 1).await?;
    let moved = |shape: &lab::Shape| shape.shards.len() == 1 && shape.with_open_slots().is_empty();
    cluster.shape_where("the move to end", moved).await?;
    ledger.verify().await?;
    slot.verify(&cluster).await?;
    cluster.finish()
}
