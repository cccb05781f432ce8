//! One instant across shards, under writes and during a resharding.

use anyhow::Result;
use lab::redis::tag_of;
use lab::{Cluster, Server, Workload};
use tokio::task::JoinHandle;

use super::{assert_fails, back_up, flush, folder, listed, run};
use crate::ATTACHE;

/// Counters in slots that are far apart.
fn counters() -> Vec<String> {
    (0..6).map(|sixth| format!("{}counter", tag_of(sixth * 2_730 + 1))).collect()
}

/// Raises the counters in turn, each once the one before is acknowledged.
fn count(cluster: &Cluster) -> JoinHandle<Result<()>> {
    let (mut client, counters) = (cluster.client(), counters());
    tokio::spawn(async move {
        for round in 1_u64.. {
            for counter in &counters {
                let set = redis::Cmd::set(counter, round);
                client.attempt(counter.as_bytes(), &set).await.map_err(|failure| anyhow::anyhow!("{failure:?}"))?;
            }
        }
        Ok(())
    })
}

/// Restores a backup, and asserts that the counters are as they can have been in one moment.
async fn assert_one_instant(cluster: &Cluster, backup: &str) -> Result<()> {
    run(cluster, &["restore", "--from", backup, "--replace"]).await?.success()?;
    let mut values = Vec::new();
    for counter in counters() {
        values.push(cluster.client().call::<u64>(&["GET", &counter]).await?);
    }
    assert!(values.is_sorted_by(|a, b| a >= b) && values[0] - values[5] <= 1, "{values:?}");
    Ok(())
}

#[tokio::test]
async fn no_backup_has_a_write_without_those_before_it() -> Result<()> {
    for server in [Server::Redis72, Server::Valkey9] {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        let shape = cluster.resize(3, 2).await?;
        let (folder, writer) = (folder(&cluster), count(&cluster));
        cluster.configure("slowlog-log-slower-than", "0").await?;
        cluster.configure("slowlog-max-len", "1000000").await?;
        for _ in 0..4 {
            run(&cluster, &["backup", "--to", &folder]).await?.success()?;
        }
        writer.abort();
        assert!(writer.await.is_err_and(|ended| ended.is_cancelled()), "a write failed");

        let backups = listed(&cluster, &folder, &[]).await?.1;
        assert!(backups.len() == 4 && backups.iter().all(|backup| backup["one_instant"] == true), "{backups:?}");
        for backup in backups {
            assert_one_instant(&cluster, &format!("{folder}/{}", backup["id"].as_str().unwrap_or_default())).await?;
        }
        for shard in &shape.shards {
            let source = shard.replicas.first().unwrap_or(&shard.primary);
            // On a busy machine a replica can fall behind, and the primary is asked in its place.
            assert_ne!(cluster[*source].redis.times_called("psync").await?, 0);
            // A server ends a hold up to a tenth of a second late, whatever has become of the command.
            let log: Vec<Vec<redis::Value>> = cluster[shard.primary].redis.call(&["SLOWLOG", "GET", "-1"]).await?;
            let commands = log
                .into_iter()
                .filter_map(|entry| redis::from_redis_value::<Vec<String>>(entry.into_iter().nth(3)?).ok());
            let holds: Vec<u64> = commands
                .filter(|words| words.get(1).is_some_and(|word| word == "PAUSE"))
                .filter_map(|words| words[2].parse().ok())
                .collect();
            assert!(holds.len() >= 4 && holds.iter().all(|milliseconds| *milliseconds <= 150), "{holds:?}");
        }
        cluster.finish()?;
    }
    Ok(())
}

#[tokio::test]
async fn a_sync_delay_gives_one_instant_from_replicas_and_a_refusal_without_them() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 2).await?;
    // Redis's default is 5, which only takes longer.
    cluster.configure("repl-diskless-sync-delay", "2").await?;
    let (folder, writer) = (folder(&cluster), count(&cluster));

    let (exact, _) = back_up(&cluster, &folder, &[]).await?;
    cluster.resize(2, 0).await?;
    let refused = run(&cluster, &["backup", "--to", &folder]).await?;
    let (_, warned) = back_up(&cluster, &folder, &["--allow-several-instants"]).await?;

    writer.abort();
    assert_fails(&refused, &["no backup was taken", "repl-diskless-sync-delay to 0", "--allow-several-instants"]);
    assert!(warned.contains("they are not of one instant"), "{warned}");
    let (code, backups) = listed(&cluster, &folder, &["--verify"]).await?;
    let instants: Vec<_> = backups.iter().map(|backup| backup["one_instant"].as_bool()).collect();
    assert_eq!((code, instants), (Some(0), vec![Some(false), Some(true)]));
    assert_one_instant(&cluster, &exact.display().to_string()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_backup_in_a_resharding_waits_for_a_boundary_and_the_move_then_goes_on() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(2, 0).await?;
    let (dataset, folder) = (cluster.load(3_000).await?, folder(&cluster));
    let ledger = cluster.ledger(Workload::patient());
    cluster.set_spec_with(3, 0, "max-keys-per-second: 5").await?;
    cluster.add_nodes(1).await?;
    cluster.mid_move(&before).await?;

    run(&cluster, &["backup", "--to", &folder]).await?.success()?;

    cluster.mid_move(&cluster.shape().await?).await?;
    cluster.resize(3, 0).await?;
    assert_eq!(ledger.verify().await?.errors, [].into());
    flush(&cluster).await?;
    run(&cluster, &["restore", "--from", &folder]).await?.success()?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}
