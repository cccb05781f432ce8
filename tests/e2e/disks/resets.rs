//! `CLUSTER RESET` leaves a node's files as they are, and attache does not.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::secure::example;
use lab::{Cluster, Dataset, Disk, Server, eventually};
use redis::Cmd;

use super::{has_written_its_files, persistent, start_on_its_disk};

const KEYS: usize = 200;

/// The files under a folder that have a key of the dataset.
fn files_with_keys(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files_with_keys(&path)?);
        } else if fs::read(&path).is_ok_and(|bytes| bytes.windows(4).any(|word| word == b"key:")) {
            found.push(path);
        }
    }
    Ok(found)
}

/// Loads keys, and waits until the replicas have them.
async fn fill(cluster: &Cluster, replicas: &[usize]) -> Result<Dataset> {
    let dataset = cluster.load(KEYS).await?;
    for &replica in replicas {
        eventually("a replica to have every key", async || {
            ensure!(cluster[replica].redis.key_count().await? == KEYS);
            Ok(())
        })
        .await?;
        has_written_its_files(cluster, replica).await?;
    }
    Ok(dataset)
}

#[tokio::test]
async fn a_spare_has_an_empty_disk_and_deleted_keys_stay_deleted() -> Result<()> {
    let run = async |server| {
        let mut cluster = persistent(server).await?;
        cluster.resize(1, 1).await?;
        fill(&cluster, &[1]).await?;
        eventually("a dump", async || cluster[1].redis.run(&["SAVE"]).await).await?;
        assert!(files_with_keys(&cluster[1].redis.folder())?.len() >= 2, "{server} has no dump or no append-only file");

        cluster.set_spec(1, 0).await?;
        cluster.attache(&["wait", "--for", "drained"]).await?.success()?;

        assert_eq!(files_with_keys(&cluster[1].redis.folder())?, [] as [PathBuf; 0], "on {server}");
        let deletions = (0..KEYS / 2).map(Dataset::key).map(|key| (key.clone(), Cmd::del(key)));
        cluster.client().pipeline(&deletions.collect::<Vec<_>>()).await?;
        cluster.resize(2, 0).await?;
        let mut keys = 0;
        for node in [0, 1] {
            cluster[node].agent().kill();
            cluster[node].redis.stop().await?;
            cluster[node].redis.restart(Disk::Kept).await?;
            keys += cluster[node].redis.key_count().await?;
        }
        assert_eq!(keys, KEYS / 2, "on {server}");
        cluster.finish()
    };
    try_join_all(Server::ALL.map(run)).await.map(drop)
}

#[tokio::test]
async fn a_spare_that_the_last_release_left_with_a_full_disk_joins_and_other_data_in_its_place_is_kept() -> Result<()> {
    let run = async |server| {
        // Under this hardening a reset leaves the files, as that release's did.
        let mut cluster = persistent(server).await?;
        let hardening =
            ["BGREWRITEAOF", "BGSAVE", "FLUSHALL", "SAVE"].map(|name| format!("rename-command {name} \"\""));
        cluster.defaults.redis.extra = hardening.to_vec();
        cluster.resize(1, 2).await?;
        let dataset = fill(&cluster, &[1, 2]).await?;
        cluster.resize(1, 0).await?;
        let doctor = cluster.attache(&["doctor"]).await?.stdout;
        assert!(doctor.contains("still have their old keys on disk") && doctor.contains("+bgrewriteaof"), "{doctor}");
        assert!(cluster.history().await?.iter().all(|event| event.outcome == "done"));
        for spare in [1, 2] {
            cluster[spare].stop().await?;
            cluster[spare].redis.config.extra.clear();
        }
        cluster[0].agent().stop().await?;
        let mut record = cluster.record().await?;
        ensure!(record.as_object_mut().and_then(|record| record.remove("old_disks")).is_some());
        cluster.consul.put(&cluster.key("attache/record"), record.to_string()).await?;
        with_only_a_foreign_key(&mut cluster, 2).await?;

        cluster.set_spec(1, 1).await?;
        cluster.start_agents([0, 2])?;
        cluster[1].redis.restart_elsewhere(Disk::Kept).await?;
        assert_eq!(cluster[1].redis.key_count().await?, KEYS, "on {server}");
        cluster.start_agent(1)?;

        eventually("the old spare to be a replica", async || cluster.shape_of([0, 1]).await?.check(1, 1)).await?;
        let refused = cluster.condition("node-refused").await?;
        assert!(refused.message.contains(&cluster[2].redis.addr().to_string()), "{refused}");
        assert_eq!(cluster[2].redis.key_count().await?, 1, "on {server}");
        cluster[2].kill();
        cluster.publish_seeds();
        dataset.verify(&mut cluster.client()).await?;
        cluster.finish()
    };
    try_join_all(Server::ALL.map(run)).await.map(drop)
}

/// Starts a node's server on a new disk, as one that has loaded somebody's key.
async fn with_only_a_foreign_key(cluster: &mut Cluster, node: usize) -> Result<()> {
    let redis = &mut cluster[node].redis;
    redis.restart_elsewhere(Disk::Wiped).await?;
    redis.run(&["CONFIG", "SET", "cluster-require-full-coverage", "no"]).await?;
    redis.run(&["CLUSTER", "ADDSLOTS", &lab::redis::slot_of(b"precious").to_string()]).await?;
    eventually("it to take a key", async || redis.run(&["SET", "precious", "data"]).await).await
}

#[tokio::test]
async fn a_spare_that_dies_before_its_disk_is_empty_is_emptied_when_it_returns_under_the_least_rights() -> Result<()> {
    let mut cluster = persistent(Server::Redis72).await?;
    let users = example("redis/users-redis-7.conf")?;
    let agent = users.lines().filter(|line| line.starts_with("user attache "));
    cluster.defaults.redis.extra = agent.map(str::to_owned).collect();
    let password = cluster.workspace().write("agent-password", "AGENT_PASSWORD")?;
    cluster.defaults.flags.set("--redis-username", "attache").set("--redis-password-file", password);
    cluster.resize(1, 1).await?;
    let dataset = fill(&cluster, &[1]).await?;
    // A snapshot that takes minutes keeps the files from being written anew.
    cluster[1].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "1000000"]).await?;
    eventually("a snapshot to begin", async || cluster[1].redis.run(&["BGSAVE"]).await).await?;

    cluster.set_spec(1, 0).await?;
    eventually("the node to be reset", async || {
        let status = cluster.status().await?;
        ensure!(status["nodes"].as_array().into_iter().flatten().any(|node| node["role"] == "newcomer"));
        assert_eq!(status["drained"], false);
        Ok(())
    })
    .await?;
    cluster[1].agent().kill();
    cluster[1].redis.run(&["SHUTDOWN", "NOSAVE"]).await.ok();
    cluster.end_session(1).await?;
    assert!(!files_with_keys(&cluster[1].redis.folder())?.is_empty());
    start_on_its_disk(&mut cluster, 1).await?;

    cluster[1].agent().ready().await?;
    assert_eq!(files_with_keys(&cluster[1].redis.folder())?, [] as [PathBuf; 0]);
    assert_eq!(cluster.converged().await?.outsiders, [1]);
    dataset.verify(&mut cluster.client()).await?;
    // The default user of this cluster is open, though the agents log in.
    assert_eq!(cluster.status().await?["open_nodes"], 1);
    cluster.finish()
}
