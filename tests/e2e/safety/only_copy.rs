//! Keys that one node alone has are not given up unasked, and none are handed to a node that would be their only holder.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::redis::SLOTS;
use lab::{BigSlot, Cluster, Condition, Dataset, Disk, End, Server, Signal, eventually, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::{adopt, migrate, open_slot, set_slot};
use crate::scenario::conditions::{condition_where, failover_command};
use crate::scenario::keys::{ensure_served, fill_slot, replicated};
use crate::scenario::waits::{A_WHILE, meanwhile, soon};

#[tokio::test]
async fn a_replica_keeps_its_keys_beside_a_primary_that_returned_empty_and_is_promoted_on_request() -> Result<()> {
    let run = async |primaries| {
        let (cluster, dataset, _) = beside_an_empty_primary(primaries, 0).await?;

        cluster.fail_over_to(primaries).await?.success()?;

        assert_eq!(soon("convergence", cluster.converged()).await?.owner(0)?.primary, primaries);
        dataset.verify(&mut cluster.client()).await?;
        cluster.finish()
    };
    tokio::try_join!(run(1), run(3)).map(drop)
}

#[tokio::test]
async fn a_primary_that_returned_empty_does_not_pass_for_whole_once_clients_have_filled_it() -> Result<()> {
    let (cluster, dataset, _) = beside_an_empty_primary(1, 700).await?;

    cluster.fail_over_to(1).await?.success()?;

    assert_eq!(soon("convergence", cluster.converged()).await?.owner(0)?.primary, 1);
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn the_keys_of_a_replica_whose_primary_returned_empty_are_given_up_on_request() -> Result<()> {
    let (cluster, dataset, keys) = beside_an_empty_primary(3, 0).await?;

    cluster.fail_over_to(0).await?.success()?;

    assert_eq!(soon("convergence", cluster.converged()).await?.owner(0)?.primary, 0);
    assert_eq!(cluster[3].redis.key_count().await?, 0);
    assert_eq!(dataset.damaged(&mut cluster.client()).await?.len(), keys);
    cluster.finish()
}

/// Node 0 and its replica, the last node, die and return on new ports, the primary with nodes.conf alone. Clients write
/// `refill` keys to it before its agent starts. Also returns how many keys the replica has kept.
async fn beside_an_empty_primary(primaries: usize, refill: usize) -> Result<(Cluster, Dataset, usize)> {
    let (mut cluster, replica) = (Cluster::new(ATTACHE).await?, primaries);
    cluster.form_led_by(primaries - 1, primaries, 1).await?;
    // Gossip corrects only the address of a node that has timed out, so Redis does not link the two again.
    cluster.disable_redis_failover().await?;
    let dataset = cluster.load(600).await?;
    let keys = replicated(&cluster, 0, replica).await?;
    cluster[replica].redis.run(&["SAVE"]).await?;
    for node in [replica, 0] {
        cluster[node].kill();
        cluster.end_session(node).await?;
    }
    // A full sync may have left a dump.
    let _ = std::fs::remove_file(cluster[0].redis.folder().join("dump.rdb"));

    cluster[0].redis.restart_elsewhere(Disk::Kept).await?;
    for key in (0..refill).map(|number| format!("new:{number}")) {
        eventually("it to take a write", async || cluster[0].redis.run(&["SET", &key, "1"]).await).await?;
    }
    cluster.start_agent(0)?;
    let address = cluster[0].redis.addr().to_string();
    eventually("the leader to find the primary", async || {
        let status = cluster.status().await?;
        let mut rows = status["nodes"].as_array().into_iter().flatten();
        ensure!(rows.any(|row| row["address"] == address && row["id"].is_string()), "it has not");
        Ok(())
    })
    .await?;
    cluster[replica].redis.restart_elsewhere(Disk::Kept).await?;
    assert_eq!((cluster[0].redis.key_count().await?, cluster[replica].redis.key_count().await?), (refill, keys));
    cluster.start_agent(replica)?;

    let has_all = async || {
        let left = cluster[replica].redis.key_count().await?;
        ensure!(left == keys, "it has {left} of {keys}");
        Ok(())
    };
    let offers_it = |stale: &Condition| stale.remedy.contains(&failover_command(&cluster, replica));
    let named = soon("stale-primary", condition_where(&cluster, &["stale-primary"], offers_it));
    meanwhile(named, "the replica keeps its keys", has_all).await?;
    throughout(A_WHILE, "the replica keeps its keys", has_all).await?;
    Ok((cluster, dataset, keys))
}

#[tokio::test]
async fn a_forgotten_replica_keeps_its_keys_if_its_primary_has_restarted_empty_and_been_filled_since() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(1, 2, 1).await?;
    cluster.load(600).await?;
    let (keys, id) = (replicated(&cluster, 0, 2).await?, cluster[2].redis.id().await?);
    cluster[2].redis.signal(Signal::SIGSTOP);
    cluster[2].agent().signal(Signal::SIGKILL);
    cluster.end_session(2).await?;
    cluster.set_spec(2, 0).await?;
    eventually("the frozen replica to be forgotten", async || {
        let status = cluster.status().await?;
        ensure!(!status["nodes"].to_string().contains(&id), "the status is {status}");
        Ok(())
    })
    .await?;

    cluster[0].kill();
    cluster.end_session(0).await?;
    // A full sync may have left a dump.
    let _ = std::fs::remove_file(cluster[0].redis.folder().join("dump.rdb"));
    cluster[0].redis.restart_elsewhere(Disk::Kept).await?;
    cluster.start_agent(0)?;
    cluster[0].agent().ready().await?;
    eventually("clients to write the same keys again", async || cluster.load(600).await).await?;
    cluster[2].redis.signal(Signal::SIGCONT);
    cluster.start_agent(2)?;

    let has_all = async || {
        let left = cluster[2].redis.key_count().await?;
        ensure!(left == keys, "it has {left} of {keys}");
        Ok(())
    };
    let is_it = |refused: &Condition| refused.message.contains("was forgotten");
    let named = soon("node-refused", condition_where(&cluster, &["node-refused"], is_it));
    meanwhile(named, "the replica keeps its keys", has_all).await?;
    throughout(A_WHILE, "the replica keeps its keys", has_all).await?;
    cluster.finish()
}

#[tokio::test]
async fn keys_that_were_moved_by_hand_are_kept_though_no_mark_or_counter_shows_the_move() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 2, 0).await?;
    let keys = fill_slot(&cluster, 7, 60).await?;
    let (source, target) = (&cluster[0].redis, &cluster[1].redis);

    cluster.nodes().iter().for_each(|node| node.agent().pause());
    open_slot(source, target, 7).await?;
    migrate(source, target, &keys[..50]).await?;
    set_slot(source, 7, &["STABLE"]).await?;
    target.run(&["CONFIG", "RESETSTAT"]).await?;
    cluster.nodes().iter().for_each(|node| node.agent().resume());

    soon("convergence", cluster.converged()).await?;
    ensure_served(&cluster, &keys).await?;
    cluster.finish()
}

/// How the replica of a move's target falls behind.
#[derive(Clone, Copy, PartialEq)]
enum Lag {
    FrozenBefore,
    FrozenInTheMove,
    /// It answers and its link is up, but it applies nothing.
    PausedBefore,
}

#[tokio::test]
async fn an_atomic_shrink_waits_for_a_frozen_replica_of_its_target() -> Result<()> {
    shrink_past_a_lagging_replica(Server::Redis8, "atomic", Lag::FrozenBefore).await
}

#[tokio::test]
async fn an_atomic_shrink_waits_for_a_replica_of_its_target_that_applies_nothing() -> Result<()> {
    shrink_past_a_lagging_replica(Server::Redis8, "atomic", Lag::PausedBefore).await
}

#[tokio::test]
async fn an_atomic_move_on_redis_8_hands_no_slot_over_once_its_targets_replica_has_frozen() -> Result<()> {
    shrink_past_a_lagging_replica(Server::Redis8, "atomic", Lag::FrozenInTheMove).await
}

#[tokio::test]
async fn an_atomic_move_on_valkey_9_hands_no_slot_over_once_its_targets_replica_has_frozen() -> Result<()> {
    shrink_past_a_lagging_replica(Server::Valkey9, "atomic", Lag::FrozenInTheMove).await
}

#[tokio::test]
async fn a_shrink_by_migrate_waits_for_a_replica_of_its_target_that_applies_nothing() -> Result<()> {
    shrink_past_a_lagging_replica(Server::Redis72, "keys", Lag::PausedBefore).await
}

#[tokio::test]
async fn a_move_by_migrate_hands_no_slot_over_once_its_targets_replica_has_frozen() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.add_servers(4).await?;
    let (slot, target, replica) =
        (BigSlot::lay_out(&cluster, 300).await?, End::Target.primary(), End::Target.replica());
    cluster.disable_redis_failover().await?;
    cluster.start_agents_led_by(target).await?;
    cluster.set_spec_with(1, 1, "max-keys-per-second: 20").await?;
    eventually("some keys to have moved", async || {
        ensure!(cluster[replica].redis.key_count().await? > 0, "none has");
        Ok(())
    })
    .await?;

    cluster[replica].redis.pause();
    cluster.set_spec(1, 1).await?;
    throughout(A_WHILE, "the target does not get the slot", async || {
        ensure!(cluster[target].redis.view().await?.myself().slot_count() < SLOTS, "it has");
        Ok(())
    })
    .await?;

    cluster[replica].redis.resume();
    cluster.converged().await?;
    slot.verify(&cluster).await?;
    cluster.finish()
}

async fn shrink_past_a_lagging_replica(server: Server, migration: &str, lag: Lag) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.flags.set("--migration", migration);
    cluster.add_servers(4).await?;
    cluster.join_by_hand(&[vec![0, 1], vec![2, 3]]).await?;
    let before = adopt(&mut cluster, 0, 2, 2).await?.shard_of(0)?.slots.len();
    cluster.disable_redis_failover().await?;
    if lag == Lag::PausedBefore {
        cluster[1].redis.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).await?;
    }
    let dataset = cluster.load(200).await?;
    if lag == Lag::FrozenBefore {
        cluster[1].redis.pause();
    }
    // The source's snapshot takes a second and a half.
    let delay = 1_500_000 / cluster[2].redis.key_count().await?;
    cluster[2].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", &delay.to_string()]).await?;
    let forks = cluster[2].redis.info("stats").await?["total_forks"].clone();

    cluster.set_spec(1, 1).await?;
    if lag == Lag::FrozenInTheMove {
        eventually("the source to fork", async || {
            ensure!(cluster[2].redis.info("stats").await?["total_forks"] != forks, "it has not");
            Ok(())
        })
        .await?;
        cluster[1].redis.pause();
    }

    throughout(Duration::from_secs(8), "the target gets no slot", async || {
        let now = cluster[0].redis.view().await?.myself().slot_count();
        ensure!(now <= before, "it has got {}", now - before);
        Ok(())
    })
    .await?;
    cluster[2].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "0"]).await?;
    cluster[1].redis.resume();
    cluster[1].redis.run(&["CLIENT", "UNPAUSE"]).await?;
    cluster.converged().await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}
