//! Moves into nodes that are full, and the stops that must not wait for them.

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::redis::{SLOTS, tag_of};
use lab::{Cluster, Dataset, Server, Workload, eventually};

use crate::ATTACHE;
use crate::scenario::conditions::said;

/// 2+0 of caches that each use all of their `maxmemory`.
async fn full_cache(server: Server) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.redis.extra.push("maxmemory 8mb\nmaxmemory-policy allkeys-lru".into());
    cluster.defaults.flags.set("--stop-timeout", "80s");
    cluster.resize(2, 0).await?;
    Dataset { keys: 2_000, value_size: 10_000 }.load(&mut cluster.client()).await?;
    Ok(cluster)
}

async fn evicted(cluster: &Cluster) -> Result<f64> {
    Ok(cluster[0].redis.info("stats").await?["evicted_keys"].parse()?)
}

#[tokio::test]
async fn a_full_cache_shrinks_once_the_spec_lets_it_evict() -> Result<()> {
    for server in [Server::Redis72, Server::Redis8, Server::Valkey9] {
        let mut cluster = full_cache(server).await?;
        let before = evicted(&cluster).await?;
        cluster.set_spec(1, 0).await?;
        said(&cluster, "blocking", "would-not-fit", &["evict about", "when-full: evict"]).await?;
        cluster.attache(&["pause"]).await?.success()?;
        cluster.set_spec_with(1, 0, "when-full: EVICT").await?;
        let plan: serde_json::Value = serde_json::from_str(&cluster.attache(&["plan", "--json"]).await?.success()?)?;
        assert!(cluster.attache(&["plan"]).await?.success()?.contains("the targets evict about"));

        cluster.attache(&["resume"]).await?.success()?;

        cluster.converged().await?;
        cluster.client().call::<()>(&["SET", "key", "value"]).await?;
        let ratio = plan["evicted"]["keys"].as_f64().unwrap_or(0.0) / (evicted(&cluster).await? - before);
        assert!((0.6..1.4).contains(&ratio), "{server} evicted {ratio} times less than {plan}");
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_stop_drains_into_a_full_cache_that_may_evict() -> Result<()> {
    let mut cluster = full_cache(Server::Redis72).await?;
    cluster.set_spec_with(2, 0, "when-full: evict").await?;

    cluster[1].stop().await?;

    assert_eq!(cluster.shape().await?.shards[0].slots.len(), SLOTS);
    cluster.finish()
}

#[tokio::test]
async fn a_stop_is_not_held_to_the_rate_limit() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "80s");
    cluster.resize(2, 0).await?;
    cluster.set_spec_with(2, 0, "max-keys-per-second: 1").await?;
    let ledger = cluster.traffic(2_000, Workload::default()).await?;

    cluster[1].stop().await?;

    ledger.verify().await?;
    cluster.finish()
}

async fn fill_the_target(cluster: &mut Cluster) -> Result<(usize, usize, Vec<(String, redis::Cmd)>)> {
    let (source, target, reads) = half_move_a_slot(cluster).await?;
    fill(cluster, target).await?;
    Ok((source, target, reads))
}

async fn fill(cluster: &Cluster, node: usize) -> Result<()> {
    let limit = used_memory(cluster, node).await? / 2;
    cluster[node].redis.run(&["CONFIG", "SET", "maxmemory", &limit.to_string()]).await
}

/// Starts a slow move from 1+1 to 2+2, and waits until the second slot has keys on both ends. Gives the source, the
/// target and that slot's keys.
async fn half_move_a_slot(cluster: &mut Cluster) -> Result<(usize, usize, Vec<(String, redis::Cmd)>)> {
    let source = cluster.form_led_by(1, 1, 1).await?.shards[0].primary;
    let tag = tag_of(1);
    let keys = || (0..300).map(|number| format!("{tag}{number}"));
    cluster
        .client()
        .pipeline(&keys().map(|key| (key.clone(), redis::Cmd::set(&key, &key))).collect::<Vec<_>>())
        .await?;
    cluster.set_spec_with(2, 2, "max-keys-per-second: 10").await?;
    let added = cluster.add_nodes(2).await?;
    let target = eventually("the slot to be half moved", async || {
        let target = cluster.shape().await?.with_open_slots().into_iter().find(|node| added.contains(node));
        let target = target.ok_or_else(|| anyhow::anyhow!("no slot is open"))?;
        ensure!(cluster[target].redis.key_count_in(1).await? >= 5, "few keys have moved");
        Ok(target)
    })
    .await?;
    Ok((source, target, keys().map(|key| (key.clone(), redis::Cmd::get(key))).collect()))
}

async fn assert_all_there(cluster: &Cluster, reads: &[(String, redis::Cmd)]) -> Result<()> {
    let values = reads.iter().map(|(key, _)| redis::Value::BulkString(key.clone().into_bytes()));
    assert_eq!(cluster.client().pipeline(reads).await?, values.collect::<Vec<_>>());
    Ok(())
}

#[tokio::test]
async fn open_slots_are_closed_backwards_when_their_target_fills_up() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        let (source, target, reads) = fill_the_target(&mut cluster).await?;

        said(&cluster, "blocking", "would-not-fit", &[]).await?;
        cluster.shape_where("no slot to be open", |shape| shape.with_open_slots().is_empty()).await?;

        assert_eq!(cluster[source].redis.key_count_in(1).await?, reads.len(), "on {server}");
        assert_eq!(cluster[target].redis.key_count().await?, 0);
        assert_all_there(&cluster, &reads).await?;
        cluster[target].redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await?;
        cluster.resize(2, 2).await?;
        assert_all_there(&cluster, &reads).await?;
        cluster.finish()
    };
    try_join_all([Server::Redis62, Server::Redis72, Server::Redis8].map(run)).await.map(drop)
}

#[tokio::test]
async fn a_client_that_is_late_at_the_target_is_turned_away_once_its_key_has_gone_back() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let (source, target, reads) = half_move_a_slot(&mut cluster).await?;
    let names: Vec<String> = cluster[target].redis.call(&["CLUSTER", "GETKEYSINSLOT", "1", "1"]).await?;
    let mut late = cluster[target].redis.connect().await?;
    let mut read = redis::pipe();
    read.cmd("ASKING").ignore().get(&names[0]);

    // What a client would find that was told `ASK` at any earlier time: the key or a redirect, never a gap.
    let watch = async {
        while let Ok((value,)) = read.query_async::<(Option<String>,)>(&mut late).await {
            ensure!(value.is_some(), "the target served a key as missing");
        }
        Ok(())
    };
    tokio::try_join!(watch, fill(&cluster, target))?;

    cluster.shape_where("no slot to be open", |shape| shape.with_open_slots().is_empty()).await?;
    assert_eq!(cluster[source].redis.key_count_in(1).await?, reads.len());
    cluster.finish()
}

#[tokio::test]
async fn on_valkey_a_half_moved_slot_stays_served_and_both_its_ends_hand_over() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Valkey9;
    let (source, target, reads) = fill_the_target(&mut cluster).await?;
    said(&cluster, "blocking", "move-failed", &["Raise maxmemory"]).await?;
    assert_all_there(&cluster, &reads).await?;

    for end in [source, target] {
        cluster[end].stop().await?;
        assert_all_there(&cluster, &reads).await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn a_retreat_that_was_cut_off_is_repaired_with_every_key() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(2, 0).await?;
    cluster.attache(&["pause"]).await?.success()?;
    let [source, target] = [0, 1].map(|shard| &cluster[shape.shards[shard].primary].redis);
    let keys = ["a", "b"].map(|name| format!("{}{name}", tag_of(0)));
    let (from, to) = (source.id().await?, target.id().await?);
    let mut client = cluster.client();
    client.call::<()>(&["SET", &keys[0], &keys[0]]).await?;
    target.run(&["CLUSTER", "SETSLOT", "0", "IMPORTING", &from]).await?;
    source.run(&["CLUSTER", "SETSLOT", "0", "MIGRATING", &to]).await?;
    client.call::<()>(&["SET", &keys[1], &keys[1]]).await?;
    for words in [
        &["DELSLOTS", "0"][..],
        &["SETSLOT", "0", "STABLE"],
        &["SETSLOT", "0", "NODE", &to],
        &["SETSLOT", "0", "IMPORTING", &to],
    ] {
        source.run(&[&["CLUSTER"], words].concat()).await?;
    }
    target.run(&["CLUSTER", "SETSLOT", "0", "STABLE"]).await?;

    cluster.attache(&["resume"]).await?.success()?;

    cluster.converged().await?;
    assert_all_there(&cluster, &keys.map(|key| (key.clone(), redis::Cmd::get(key)))).await?;
    cluster.finish()
}

/// How many bytes count against a node's `maxmemory`.
async fn used_memory(cluster: &Cluster, node: usize) -> Result<u64> {
    let memory = cluster[node].redis.info("memory").await?;
    Ok(memory["used_memory"].parse::<u64>()? - memory["mem_not_counted_for_evict"].parse::<u64>()?)
}
