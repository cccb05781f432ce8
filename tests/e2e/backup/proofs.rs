//! Exit 0 means that all is there: in the files after a backup, and on the nodes after a restore.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::redis::{slot_of, tag_of};
use lab::{Cluster, Dataset, Disk, Process, Server, Signal, eventually};
use redis::Cmd;

use super::{assert_ends, assert_fails, back_up, flush, folder, key_count, listed, run, start, stuck_at};
use crate::ATTACHE;

/// Starts a restore into two shards, and returns once it has written the first file and is stuck at the second.
async fn half_way(cluster: &Cluster, [_, second]: [usize; 2], more: &[&str]) -> Result<Process> {
    cluster[second].redis.run(&["CLIENT", "PAUSE", "3600000", "WRITE"]).await?;
    let (name, folder) = (cluster.workspace().next_name("restore"), folder(cluster));
    let restore = start(cluster, &name, &[&["restore", "--from", &folder], more].concat())?;
    stuck_at(cluster, second).await.map(|()| restore)
}

async fn go_on(cluster: &Cluster, [_, second]: [usize; 2]) -> Result<()> {
    cluster[second].redis.run(&["CLIENT", "UNPAUSE"]).await
}

async fn two_shards(server: Server) -> Result<(Cluster, [usize; 2])> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    let shape = cluster.resize(2, 0).await?;
    Ok((cluster, [0, 1].map(|shard| shape.shards[shard].primary)))
}

#[tokio::test]
async fn a_backup_passes_over_a_replica_that_is_behind() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(1, 1).await?;
    let (folder, primary) = (folder(&cluster), &cluster[shape.shards[0].primary].redis);
    cluster.load(100).await?;
    cluster[shape.shards[0].replicas[0]].redis.run(&["CLIENT", "PAUSE", "3600000", "WRITE"]).await?;
    cluster.load(600).await?;
    let written: u64 = primary.info("replication").await?["master_repl_offset"].parse()?;

    back_up(&cluster, &folder, &[]).await?;

    let backup = &listed(&cluster, &folder, &["--verify"]).await?.1[0];
    assert_eq!(backup["verified_keys"], 600);
    assert!(backup["shards"][0]["offset"].as_u64() >= Some(written), "{backup}");
    cluster.finish()
}

#[tokio::test]
async fn a_restore_ends_well_only_with_every_key_on_the_nodes() -> Result<()> {
    let (mut cluster, nodes @ [first, _]) = two_shards(Server::Valkey9).await?;
    let (dataset, folder) = (cluster.load(1_000).await?, folder(&cluster));
    back_up(&cluster, &folder, &[]).await?;
    let early = (0..).map(Dataset::key).find(|key| slot_of(key.as_bytes()) < 8_192).unwrap_or_default();

    // A primary restarts empty.
    flush(&cluster).await?;
    let restore = half_way(&cluster, nodes, &[]).await?;
    cluster[first].redis.restart(Disk::Kept).await?;
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 0, &["Restored 1,000 keys."]).await?;
    dataset.verify(&mut cluster.client()).await?;

    // It is flushed while the command runs, and again between two runs.
    flush(&cluster).await?;
    let restore = half_way(&cluster, nodes, &[]).await?;
    cluster[first].redis.run(&["FLUSHALL"]).await?;
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 0, &["Restored 1,000 keys."]).await?;
    dataset.verify(&mut cluster.client()).await?;
    flush(&cluster).await?;
    let restore = half_way(&cluster, nodes, &[]).await?;
    restore.signal(Signal::SIGINT);
    assert_ends(&restore, 1, &["has not ended", "interrupted"]).await?;
    go_on(&cluster, nodes).await?;
    flush(&cluster).await?;
    run(&cluster, &["restore", "--from", &folder]).await?.success()?;
    dataset.verify(&mut cluster.client()).await?;

    // A client's delete is neither hidden nor undone, until that is asked for.
    flush(&cluster).await?;
    let restore = half_way(&cluster, nodes, &[]).await?;
    cluster.client().call::<()>(&["DEL", &early]).await?;
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 1, &["has ended", "1 of its 1,000 keys", &early, "--missing"]).await?;
    assert_eq!(cluster.consul.get(&cluster.key("attache/restore")).await?, None);
    cluster.client().call::<()>(&["SET", &Dataset::key(999), "newer"]).await?;
    let said = run(&cluster, &["restore", "--from", &folder, "--missing"]).await?.success()?;
    assert_eq!(said.trim(), "Restored 1 keys, and left 999 that were there already.");
    assert_eq!(dataset.damaged(&mut cluster.client()).await?, [Dataset::key(999)]);

    // A primary comes back from a dump that has every key, and an old value.
    cluster.client().call::<()>(&["SET", &early, "to be overwritten"]).await?;
    cluster[first].redis.run(&["SAVE"]).await?;
    let restore = half_way(&cluster, nodes, &["--replace"]).await?;
    cluster[first].redis.restart(Disk::Kept).await?;
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 0, &["Restored 1,000 keys."]).await?;
    dataset.verify(&mut cluster.client()).await?;

    // It evicts, which no estimate beforehand can rule out.
    flush(&cluster).await?;
    cluster.configure("maxmemory-policy", "allkeys-lru").await?;
    let restore = half_way(&cluster, nodes, &[]).await?;
    cluster[first].redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await?;
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 1, &["has not ended", "shard A", "evicted", "maxmemory"]).await?;
    cluster.finish()
}

#[tokio::test]
async fn keys_that_expire_before_or_in_a_restore_refuse_nothing() -> Result<()> {
    for server in [Server::Redis8, Server::Valkey9] {
        let (cluster, nodes) = two_shards(server).await?;
        let (dataset, folder, mut client) = (cluster.load(20).await?, folder(&cluster), cluster.client());
        let [hash, text] = ["hash", "text"].map(|name| format!("{}{name}", tag_of(1)));
        client.call::<()>(&["HSETEX", &hash, "PX", "3000", "FIELDS", "1", "only", "field"]).await?;
        client.call::<()>(&["SET", &text, "soon gone", "PX", "3000"]).await?;
        back_up(&cluster, &folder, &[]).await?;
        flush(&cluster).await?;
        let expired = async || {
            eventually("the two keys to expire", async || {
                let (fields, text): (Vec<String>, bool) =
                    (cluster.client().call(&["HKEYS", &hash]).await?, cluster.client().call(&["EXISTS", &text]).await?);
                ensure!(fields.is_empty() && !text && !cluster.client().call::<bool>(&["EXISTS", &hash]).await?);
                Ok(())
            })
            .await
        };

        let restore = half_way(&cluster, nodes, &[]).await?;
        expired().await?;
        go_on(&cluster, nodes).await?;
        assert_ends(&restore, 0, &["Restored 20 keys."]).await?;

        flush(&cluster).await?;
        assert_eq!(listed(&cluster, &folder, &["--verify"]).await?.0, Some(0));
        run(&cluster, &["restore", "--from", &folder]).await?.success()?;
        dataset.verify(&mut client).await?;
        expired().await?;
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_large_key_is_refused_for_the_setting_in_its_way_or_passed_on_in_little_memory() -> Result<()> {
    const MEGABYTES: usize = 40;
    let (cluster, nodes) = two_shards(Server::Redis72).await?;
    let (dataset, folder, list) = (cluster.load(100).await?, folder(&cluster), format!("{}list", tag_of(1)));
    // The server samples a list from its head, where this one has nothing large.
    let small = (0..3_000).map(|number| Cmd::rpush(&list, number.to_string().repeat(30)));
    let large =
        (0..2 * MEGABYTES).map(|number| Cmd::rpush(&list, Dataset { keys: 0, value_size: 500_000 }.value(number)));
    cluster.client().pipeline(&small.chain(large).map(|push| (&list, push)).collect::<Vec<_>>()).await?;
    back_up(&cluster, &folder, &[]).await?;
    flush(&cluster).await?;

    for setting in ["proto-max-bulk-len", "client-query-buffer-limit"] {
        cluster.configure(setting, "1mb").await?;
        assert_fails(&run(&cluster, &["restore", "--from", &folder]).await?, &["nothing was written", &list, setting]);
        assert_eq!(key_count(&cluster).await?, 0);
        cluster.configure(setting, "50mb").await?;
    }

    let restore = half_way(&cluster, nodes, &[]).await?;
    let (peak, idle) = (restore.peak_resident()?, cluster[0].agent().peak_resident()?);
    go_on(&cluster, nodes).await?;
    assert_ends(&restore, 0, &["Restored 101 keys."]).await?;
    assert!(peak < idle + MEGABYTES as u64 * 1_000_000, "it took {peak} bytes, and an agent takes {idle}");
    dataset.verify(&mut cluster.client()).await?;
    let mut client = cluster.client();
    client.timeout = Duration::from_secs(60);
    assert_eq!(client.call::<usize>(&["LLEN", &list]).await?, 3_000 + 2 * MEGABYTES);
    cluster.finish()
}
