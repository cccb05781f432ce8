//! Slots and keys that an interrupted move or a restart has left in disorder.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::redis::{SLOTS, slot_of};
use lab::{Cluster, Disk, Shape, Workload, eventually, throughout};

use super::FIRST;
use crate::ATTACHE;
use crate::scenario::keys::{ensure_served, fill_slot, replicated};
use crate::scenario::waits::{A_WHILE, meanwhile};

/// The commands by which `redis-cli` moves a slot from node 0 to node 1, and the slips that a person can add.
#[derive(Clone, Copy, Debug)]
enum Did {
    MarkTarget,
    MarkSource,
    MoveSomeKeys,
    CopyAKey,
    MoveAllKeys,
    CloseTarget,
    CloseSource,
    ClearSource,
    ClearTarget,
    MarkSecondTarget,
}

const INTERRUPTIONS: [&[Did]; 12] = {
    use Did::*;
    [
        &[MarkTarget],
        &[MarkSource],
        &[MarkTarget, MarkSource],
        &[MarkTarget, MarkSource, MoveSomeKeys],
        &[MarkTarget, MarkSource, CopyAKey],
        &[MarkTarget, MarkSource, MoveAllKeys],
        &[MarkTarget, MarkSource, MoveAllKeys, CloseTarget],
        &[MarkTarget, MarkSource, MoveAllKeys, CloseSource],
        &[MarkTarget, MarkSource, MoveSomeKeys, ClearSource],
        &[MarkTarget, MarkSource, MoveSomeKeys, ClearTarget],
        &[MarkTarget, MarkSource, MoveSomeKeys, MarkSecondTarget],
        &[MarkSource, MarkSecondTarget],
    ]
};

#[tokio::test]
async fn slots_left_open_in_every_combination_are_closed_with_all_their_keys() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.form_by_hand(3, 3).await?;
    let mut client = cluster.client();
    let (tags, mut keys) = (tags_of_node_0(&shape, INTERRUPTIONS.len())?, Vec::new());
    let open: BTreeSet<_> = tags.iter().map(|tag| slot_of(tag.as_bytes())).collect();
    for (tag, interruption) in tags.iter().zip(INTERRUPTIONS) {
        let own: Vec<_> = (0..6).map(|number| format!("{{{tag}}}{number}")).collect();
        for key in &own {
            client.call::<()>(&["SET", key, key]).await?;
        }
        for &step in interruption {
            by_hand(&cluster, step, &own).await.with_context(|| format!("{step:?} in {interruption:?}"))?;
        }
        keys.extend(own);
    }
    assert_eq!(open.len(), INTERRUPTIONS.len());
    let ledger = cluster.ledger(Workload::default());

    cluster.set_spec(3, 3).await?;
    cluster.start_agents(0..6)?;
    let shape = cluster.converged().await?;

    for key in &keys {
        assert_eq!(client.call::<Option<String>>(&["GET", key]).await?.as_ref(), Some(key));
    }
    for slot in open {
        for stranger in
            shape.primaries().into_iter().filter(|&node| shape.owner(slot).is_ok_and(|owner| owner.primary != node))
        {
            let left = cluster[stranger].redis.call::<u64>(&["CLUSTER", "COUNTKEYSINSLOT", &slot.to_string()]).await?;
            assert_eq!(left, 0, "node {stranger} keeps keys of slot {slot}");
        }
    }
    ledger.verify().await?;
    cluster.finish()
}

/// Hash tags of slots that node 0 owns.
fn tags_of_node_0(shape: &Shape, count: usize) -> Result<Vec<String>> {
    let slots = &shape.shard_of(0)?.slots;
    Ok((0..)
        .map(|number| format!("tag{number}"))
        .filter(|tag| slots.contains(&slot_of(tag.as_bytes())))
        .take(count)
        .collect())
}

async fn by_hand(cluster: &Cluster, step: Did, keys: &[String]) -> Result<()> {
    let [source, target, second_target] = [0, 1, 2].map(|node| &cluster[node].redis);
    let (source_id, target_id) = (source.id().await?, target.id().await?);
    let (slot, port) = (slot_of(keys[0].as_bytes()).to_string(), target.addr().port.to_string());
    let set_slot =
        async |node: &lab::Redis, how: &[&str]| node.run(&[&["CLUSTER", "SETSLOT", &slot], how].concat()).await;
    let migrate = async |options: &[&str], keys: &[String]| {
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        source.run(&[&["MIGRATE", "127.0.0.1", &port, "", "0", "5000"], options, &["KEYS"], &keys].concat()).await
    };
    match step {
        Did::MarkTarget => set_slot(target, &["IMPORTING", &source_id]).await,
        Did::MarkSource => set_slot(source, &["MIGRATING", &target_id]).await,
        Did::MoveSomeKeys => migrate(&[], &keys[..3]).await,
        Did::CopyAKey => migrate(&["COPY"], &keys[..1]).await,
        Did::MoveAllKeys => migrate(&[], keys).await,
        Did::CloseTarget => set_slot(target, &["NODE", &target_id]).await,
        Did::CloseSource => set_slot(source, &["NODE", &target_id]).await,
        Did::ClearSource => set_slot(source, &["STABLE"]).await,
        Did::ClearTarget => set_slot(target, &["STABLE"]).await,
        Did::MarkSecondTarget => set_slot(second_target, &["IMPORTING", &source_id]).await,
    }
}

#[tokio::test]
async fn a_move_is_finished_after_its_source_has_crashed() -> Result<()> {
    survives_a_crash_in_a_move("->-").await
}

#[tokio::test]
async fn a_move_is_finished_after_its_target_has_crashed() -> Result<()> {
    survives_a_crash_in_a_move("-<-").await
}

/// Kills a primary whose open slots carry this mark. Its replica knows nothing of them.
async fn survives_a_crash_in_a_move(mark: &str) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(3, 3).await?;
    // A source's successor says that a key which has already moved does not exist, so a delete there is not final.
    let ledger = cluster.traffic(1_000, Workload { deletes: false, ..Workload::confirmed() }).await?;
    cluster.set_spec_with(4, 4, "max-keys-per-second: 30").await?;
    cluster.add_nodes(2).await?;
    let leader = cluster.leader().await?;

    // Keys that are in flight at the crash are Redis's to lose, so the move is held still until they are replicated.
    let shard = loop {
        cluster.mid_move(&before).await?;
        cluster[leader].agent().pause();
        ledger.progress().await?;
        let shape = cluster.shape().await?;
        let marked = |node| shape.view(node).is_ok_and(|view| view.myself().open_slots.concat().contains(mark));
        match shape.shards.iter().find(|shard| marked(shard.primary)) {
            Some(shard) => break shard.clone(),
            None => cluster[leader].agent().resume(),
        }
    };
    cluster[shard.primary].redis.kill();
    cluster[leader].agent().resume();
    cluster.successor(&shard).await?;
    ledger.progress().await?;
    cluster[shard.primary].redis.restart(Disk::Kept).await?;

    cluster.resize(4, 4).await?;
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_primary_that_restarts_from_an_old_dump_brings_back_no_key_of_the_slots_that_it_gave_away() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let dataset = cluster.load(400).await?;
    cluster[0].redis.run(&["SAVE"]).await?;
    let before = cluster.resize(2, 0).await?;
    let (kept, given) = (cluster[0].redis.key_count().await?, cluster[1].redis.key_count().await?);
    cluster[1].redis.run(&["FLUSHALL"]).await?;

    cluster[0].redis.restart(Disk::Kept).await?;
    eventually("the old copies to go", async || {
        let count = cluster[0].redis.key_count().await?;
        ensure!(count == kept, "the node has {count} keys");
        Ok(())
    })
    .await?;

    assert_eq!(cluster.converged().await?.slot_layout(), before.slot_layout());
    assert_eq!(dataset.damaged(&mut cluster.client()).await?.len(), given);
    assert!(cluster.nodes().iter().any(|node| node.agent().log().contains("discard the old copies")));
    cluster.finish()
}

#[tokio::test]
async fn a_stale_marker_on_a_replica_blocks_nothing() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_by_hand(2, 2).await?;
    let marker = format!(" [8000->-{}]", cluster[1].redis.id().await?);
    let replica = &mut cluster[2].redis;
    replica.kill();
    let file = replica.folder().join("nodes.conf");
    let mark = |line: &str| format!("{line}{}\n", if line.contains("myself") { &marker } else { "" });
    fs::write(&file, fs::read_to_string(&file)?.lines().map(mark).collect::<String>())?;
    replica.restart(Disk::Kept).await?;
    assert_eq!(replica.view().await?.myself().open_slots.len(), 1);
    assert!(replica.run(&["CLUSTER", "SETSLOT", "8000", "STABLE"]).await.is_err());
    let ledger = cluster.traffic(1_000, Workload::default()).await?;

    cluster.start_agents(0..4)?;
    cluster.resize(2, 2).await?;
    cluster.resize(3, 3).await?;

    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_source_that_starts_from_its_disk_after_its_target_was_succeeded_serves_no_moved_key_as_missing() -> Result<()>
{
    let (source, target, heir, bystander) = (0, 1, 2, 3);
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.add_servers(4).await?;
    let borders = [0, SLOTS * 2 / 3, SLOTS * 2 / 3 + 1, SLOTS];
    let slots_of = |shard: usize| borders[shard]..borders[shard + 1];
    cluster.join_by_hand_with(&[vec![source], vec![target, heir], vec![bystander]], slots_of).await?;
    let keys = fill_slot(&cluster, FIRST, 400).await?;
    cluster.start_agents_led_by(bystander).await?;
    cluster.set_spec_with(3, 1, "max-keys-per-second: 10").await?;
    let moved = eventually("the target's replica to have some keys", async || {
        Some(cluster[heir].redis.keys_in(FIRST).await?).filter(|keys| keys.len() >= 10).context("it has too few")
    })
    .await?;
    let shard = cluster.shape().await?.shard_of(target)?.clone();
    let target_id = cluster[target].redis.id().await?;

    cluster[source].kill();
    cluster.end_session(source).await?;
    replicated(&cluster, target, heir).await?;
    cluster[target].redis.kill();
    cluster.successor(&shard).await?;
    // With this the old target is due to be forgotten, which would cost the source its mark as soon as it returned.
    cluster[target].kill();
    cluster.end_session(target).await?;
    cluster.add_replacement(target).await?;
    eventually("the old target to be marked failed", async || {
        ensure!(cluster[bystander].redis.view().await?.row(&target_id).is_none_or(|row| row.is("fail")), "it is not");
        Ok(())
    })
    .await?;
    throughout(A_WHILE, "the successor keeps the moved keys", async || {
        ensure!(cluster[heir].redis.keys_in(FIRST).await?.is_superset(&moved), "it has dropped some");
        Ok(())
    })
    .await?;
    cluster[source].redis.restart(Disk::Kept).await?;
    cluster.start_agent(source)?;

    // A client that found a key missing would write it anew, and the repair would put that over the moved one.
    let mut client = cluster.client();
    let none_is_missing = async || {
        for key in &moved {
            let reply = client.attempt(key.as_bytes(), &redis::Cmd::get(key)).await;
            ensure!(reply != Ok(redis::Value::Nil), "{:?} served {key} as missing", client.last_used());
        }
        Ok(())
    };
    cluster.set_spec(3, 1).await?;
    meanwhile(cluster.converged(), "no moved key reads as missing", none_is_missing).await?;
    ensure_served(&cluster, &keys).await?;
    cluster.finish()
}
