//! Each way in which a node refuses a write or a client, or a sync does not end.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::redis::tag_of;
use lab::{Cluster, Server, Workload, eventually, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::run_on;
use crate::scenario::conditions::said;

/// 1+1 with append-only files, of which node 0 is the primary. Under `appendfsync always` a failed write ends Redis.
async fn persistent_pair(server: Server) -> Result<Cluster> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.defaults.redis.persistent = true;
    cluster.defaults.redis.extra.push("appendfsync everysec".into());
    cluster.form_led_by(1, 1, 1).await?;
    Ok(cluster)
}

#[tokio::test]
async fn a_primary_that_cannot_append_hands_over_and_loses_no_write() -> Result<()> {
    let run = async |server: Server| {
        let cluster = persistent_pair(server).await?;
        let ledger = cluster.traffic(500, Workload::default()).await?;
        let shard = cluster.shape().await?.shards.remove(0);

        cluster[0].redis.set_disk_full(true).await?;

        eventually("the replica to take over", async || {
            ensure!(cluster.shape_of([1]).await?.primaries() == shard.replicas);
            Ok(())
        })
        .await?;
        cluster[1].agent().ok("/ready").await?;
        ledger.verify().await?;
        // The step is entered when it has ended, which is later than the promotion if the old primary dies in it.
        eventually("the history to name the cause", async || {
            let history = cluster.attache(&["history"]).await?.success()?;
            ensure!(history.contains("cannot write to its disk"), "{history}");
            Ok(())
        })
        .await?;
        cluster.finish()
    };
    try_join_all([Server::Redis72, Server::Valkey9].map(run)).await.map(drop)
}

#[tokio::test]
async fn when_every_disk_is_full_the_role_stays_and_the_cause_is_named() -> Result<()> {
    // This release's replicas outlive a failed write.
    let cluster = persistent_pair(Server::Redis62).await?;
    cluster.load(500).await?;
    let mut client = cluster.client();
    cluster[1].redis.set_disk_full(true).await?;
    client.call::<()>(&["SET", "key", "value"]).await?;
    said(&cluster, "warning", "cannot-persist", &[&cluster[1].redis.addr().to_string()]).await?;
    let refusal = cluster.attache(&["failover", "1"]).await?;
    assert!(refusal.code == Some(1) && refusal.stderr.contains("disk"), "{refusal:?}");

    cluster[0].redis.set_disk_full(true).await?;
    client.call::<()>(&["SET", "key", "value"]).await?;

    said(&cluster, "blocking", "cannot-persist", &["MISCONF", "append-only file", "shard A"]).await?;
    assert!(cluster.attache(&["status"]).await?.stdout.starts_with("cache: outage"));
    assert_eq!(cluster[1].agent().metric("attache_conditions", "cannot-persist").await?, Some(2.0));
    throughout(Duration::from_secs(4), "no failover is tried, and the node stays ready", async || {
        ensure!(cluster.shape().await?.primaries() == [0]);
        cluster[0].agent().ok("/ready").await.map(drop)
    })
    .await?;
    cluster[0].redis.set_disk_full(false).await?;
    assert_eq!(cluster.converged().await?.primaries(), [0]);
    cluster.finish()
}

#[tokio::test]
async fn each_refusal_of_a_write_is_named_until_its_cause_is_gone() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.resize(1, 0).await?;
        cluster.load(5_000).await?;
        let redis = &cluster[0].redis;

        redis.run(&["CONFIG", "SET", "maxmemory", "1mb"]).await?;
        said(&cluster, "blocking", "memory-full", &["OOM", "noeviction", "1.0 MiB", "Raise maxmemory"]).await?;
        redis.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]).await?;
        said(&cluster, "blocking", "memory-full", &["volatile-lru"]).await?;
        redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await?;
        cluster.converged().await?;

        redis.run(&["CONFIG", "SET", "min-replicas-to-write", "1"]).await?;
        said(&cluster, "blocking", "min-replicas", &["NOREPLICAS", "min-replicas-to-write"]).await?;
        // The leader reads the settings less often than the counts of errors.
        eventually("doctor to name the setting", async || {
            let findings = cluster.attache(&["doctor"]).await?.stdout;
            ensure!(findings.contains("risky-setting: min-replicas-to-write"), "{findings}");
            Ok(())
        })
        .await?;
        redis.run(&["CONFIG", "SET", "min-replicas-to-write", "0"]).await?;
        cluster.converged().await?;

        redis.set_disk_full(true).await?;
        redis.run(&["BGSAVE"]).await?;
        said(&cluster, "warning", "cannot-persist", &["snapshot"]).await?;
        redis.run(&["CONFIG", "SET", "save", "3600 1"]).await?;
        said(&cluster, "blocking", "cannot-persist", &["MISCONF", "stop-writes-on-bgsave-error"]).await?;
        redis.set_disk_full(false).await?;
        redis.run(&["SAVE"]).await?;
        cluster.converged().await?;

        let ledger = cluster.ledger(Workload::default());
        redis.run(&["CLIENT", "PAUSE", "3600000", "WRITE"]).await?;
        said(&cluster, "blocking", "writes-paused", &["CLIENT UNPAUSE"]).await?;
        redis.run(&["CLIENT", "UNPAUSE"]).await?;
        cluster.converged().await?;
        ledger.verify().await?;
        cluster.finish()
    };
    try_join_all([Server::Redis62, Server::Redis8].map(run)).await.map(drop)
}

#[tokio::test]
async fn a_node_that_is_out_of_connections_or_busy_is_named_and_nobody_is_told_to_replace_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.extra.push("lua-time-limit 100".into());
    cluster.form_led_by(1, 1, 1).await?;
    cluster.disable_redis_failover().await?;
    let (mut admin, mut looper) = (cluster[0].redis.connect().await?, cluster[0].redis.connect().await?);
    let advises_no_replacement = async |cluster: &Cluster| {
        let status = cluster.status().await?.to_string();
        let advice = ["in its place", "attache failover", "allocations", "Start"];
        ensure!(!advice.iter().any(|words| status.contains(words)), "{status}");
        Ok(())
    };

    redis::cmd("CONFIG").arg(("SET", "maxclients", 4)).exec_async(&mut admin).await?;
    said(&cluster, "blocking", "clients-refused", &["maxclients of 4"]).await?;
    cluster.start_agent(0)?;
    assert!(cluster[0].agent().condition("clients-refused").await?.remedy.contains("maxclients"));
    said(&cluster, "blocking", "clients-refused", &["it takes no more clients"]).await?;
    advises_no_replacement(&cluster).await?;
    redis::cmd("CONFIG").arg(("SET", "maxclients", 1_000)).exec_async(&mut admin).await?;
    cluster.converged().await?;

    let script =
        tokio::spawn(async move { redis::cmd("EVAL").arg(("while true do end", 0)).exec_async(&mut looper).await });
    said(&cluster, "blocking", "node-busy", &["SCRIPT KILL"]).await?;
    advises_no_replacement(&cluster).await?;
    redis::cmd("SCRIPT").arg("KILL").exec_async(&mut admin).await?;
    assert!(script.await?.is_err());
    assert_eq!(cluster.converged().await?.primaries(), [0]);
    cluster.finish()
}

#[tokio::test]
async fn a_replica_that_cannot_log_in_is_named_and_does_not_keep_its_primary_from_draining() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "80s");
    let shard = cluster.form_led_by(1, 2, 2).await?.shards.remove(0);
    let ledger = cluster.traffic(500, Workload::default()).await?;
    run_on(&cluster, shard.replicas.clone(), &["CONFIG", "SET", "masteruser", "nobody", "masterauth", "wrong"]).await?;
    cluster[shard.primary].redis.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;

    said(&cluster, "blocking", "sync-failing", &["refusing logins", "masterauth"]).await?;
    cluster[shard.primary].stop().await?;

    assert_eq!(cluster.shape().await?.shards[0].slots.len(), lab::redis::SLOTS);
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_loop_of_full_syncs_is_named_with_its_setting_and_a_stop_drains() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--stop-timeout", "80s");
    let shard = cluster.form_led_by(1, 2, 2).await?.shards.remove(0);
    let dataset = cluster.load(500).await?;
    let primary = &cluster[shard.primary].redis;
    // Each sync lasts half a second, in which the writes overflow the buffer.
    let limits =
        ["client-output-buffer-limit", "replica 64kb 0 0", "repl-backlog-size", "16kb", "rdb-key-save-delay", "2000"];
    primary.run(&[&["CONFIG", "SET"][..], &limits].concat()).await?;
    let (mut client, key) = (cluster.client(), tag_of(*shard.slots.first().unwrap_or(&0)));
    let writer = tokio::spawn(async move {
        let mut ticks = tokio::time::interval(Duration::from_millis(20));
        loop {
            ticks.tick().await;
            let _ = client.attempt(key.as_bytes(), &redis::Cmd::set(&key, vec![7_u8; 200_000])).await;
        }
    });

    said(&cluster, "blocking", "sync-failing", &["starting over", "client-output-buffer-limit", "64.0 KiB"]).await?;
    assert!(cluster.attache(&["doctor"]).await?.stdout.contains("risky-setting: `client-output-buffer-limit"));
    cluster[shard.primary].stop().await?;

    writer.abort();
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn the_agent_reports_the_disk_of_its_data_folder() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let folder = cluster.workspace().path().to_owned();
    cluster.defaults.flags.set("--data-dir", &folder);
    cluster.resize(1, 0).await?;
    let mut df = lab::process::command("df");
    df.args(["--block-size=1", "--output=size"]).arg(&folder);
    let size: f64 = lab::process::run(df).await?.success()?.split_whitespace().last().unwrap_or_default().parse()?;

    eventually("the roster to show the disk", async || {
        let keys = cluster.consul.json(&format!("kv/{}?keys", cluster.key("attache/members/"))).await?;
        let member = cluster.consul.get(keys[0].as_str().unwrap_or_default()).await?.unwrap_or_default();
        let seen = serde_json::from_str::<serde_json::Value>(&member)?["disk_space"]["bytes"].as_f64().unwrap_or(0.0);
        // Some file systems keep blocks back for root.
        ensure!(seen > 0.0 && seen <= size, "it has {member}");
        Ok(())
    })
    .await?;
    cluster.finish()
}
