//! Full disks, stores that refuse or hang, failovers and kills, in the middle of each command.

use anyhow::{Result, ensure};
use lab::redis::slot_of;
use lab::{Cluster, Dataset, Output, S3, Signal, Workload, eventually, process};
use serde_json::json;

use super::{assert_fails, flush, folder, listed, run, sending, start, stuck_at};
use crate::ATTACHE;

async fn assert_nothing_is_held(cluster: &Cluster) -> Result<()> {
    cluster.ledger(Workload::default()).verify().await?;
    ensure!(
        cluster.consul.get(&cluster.key("attache/hold")).await?.is_none_or(|value| value.is_empty()),
        "the hold is left"
    );
    Ok(())
}

/// Runs a command that can write no file of over 8 KiB.
async fn on_a_full_disk(cluster: &Cluster, args: &[&str]) -> Result<Output> {
    let (inner, mut limited) = (cluster.command_with_server(args)?, process::command("sh"));
    limited
        .args(["-c", r#"trap '' XFSZ; ulimit -f 16; exec "$@""#, "sh"])
        .arg(inner.get_program())
        .args(inner.get_args());
    limited.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    process::run(limited).await
}

#[tokio::test]
async fn a_full_disk_and_a_store_that_refuses_or_hangs_leave_no_backup_and_no_hold() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let s3 = S3::start(cluster.workspace()).await?;
    let shape = cluster.resize(2, 0).await?;
    cluster.load(2_000).await?;
    let (folder, url) = (folder(&cluster), format!("s3://{}", S3::BUCKET));
    s3.configure(cluster.consul_flags.env("AWS_TIMEOUT", "2s"));

    assert_fails(
        &on_a_full_disk(&cluster, &["backup", "--to", &folder]).await?,
        &["no backup was taken", "File too large", "free space"],
    );
    assert_eq!(std::fs::read_dir(&folder)?.count(), 0);
    assert_fails(&run(&cluster, &["backup", "--to", "s3://no-such-bucket"]).await?, &["NoSuchBucket", "AWS_*"]);
    let mut refused = cluster.command(&["backup", "--to", &url]);
    refused.env("AWS_SECRET_ACCESS_KEY", "hunter2hunter2");
    let refused = process::run(refused).await?;
    assert_fails(&refused, &["403", "AWS_*"]);
    assert!(!refused.text().contains("hunter2"));

    cluster.configure("rdb-key-save-delay", "2000").await?;
    let backup = start(&cluster, "hung", &["backup", "--to", &url, "--timeout", "8s"])?;
    sending(&cluster, shape.primaries()[0]).await?;
    s3.process.pause();
    assert_eq!(backup.exited().await?.code(), Some(1));
    assert!(backup.log().contains("timed out"), "{}", backup.log());
    s3.process.resume();
    let backup = start(&cluster, "interrupted", &["backup", "--to", &url])?;
    eventually("the earlier snapshot to end and the next to begin", async || {
        ensure!(cluster[shape.primaries()[0]].redis.times_called("psync").await? >= 3);
        Ok(())
    })
    .await?;
    backup.signal(Signal::SIGINT);
    assert_eq!(backup.exited().await?.code(), Some(1));
    assert_eq!(listed(&cluster, &url, &[]).await?, (Some(1), Vec::new()));
    assert_eq!(cluster.consul.get(&cluster.key("attache/last-backup")).await?, None);
    assert_nothing_is_held(&cluster).await?;

    cluster.configure("rdb-key-save-delay", "0").await?;
    cluster.consul_flags.env("AWS_TIMEOUT", "30s");
    run(&cluster, &["backup", "--to", &url]).await?.success()?;
    assert_fails(
        &on_a_full_disk(&cluster, &["restore", "--from", &url, "--replace"]).await?,
        &["nothing was written", "TMPDIR"],
    );
    cluster.finish()
}

#[tokio::test]
async fn a_backup_outlasts_a_handover_and_the_death_of_its_source() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.form_led_by(1, 2, 2).await?;
    let (ledger, folder) = (cluster.traffic(2_000, Workload::default()).await?, folder(&cluster));
    let [first, second] = [0, 1].map(|shard| shape.shards[shard].replicas[0]);
    cluster[second].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "1000000"]).await?;
    let backup = start(&cluster, "backup", &["backup", "--to", &folder])?;
    sending(&cluster, second).await?;

    cluster[shape.shards[0].primary].stop().await?;
    cluster[second].redis.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;
    cluster[second].kill();

    assert!(backup.exited().await?.success() && backup.log().contains("Trying again"), "{}", backup.log());
    ledger.verify().await?;
    assert_eq!(std::fs::read_dir(&folder)?.count(), 1);
    assert!(cluster.shape().await?.primaries().contains(&first));
    assert_nothing_is_held(&cluster).await?;
    flush(&cluster).await?;
    run(&cluster, &["restore", "--from", &folder]).await?.success()?;
    Dataset::new(2_000).verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_restore_outlasts_a_crash_and_goes_on_after_it_is_killed() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    // Files are written in the order of their shards' names, which follow the slots in a cluster that attache formed.
    let shape = cluster.resize(3, 3).await?;
    let (dataset, folder) = (cluster.load(3_000).await?, folder(&cluster));
    run(&cluster, &["backup", "--to", &folder]).await?.success()?;
    flush(&cluster).await?;
    let [first, second, third] = [0, 1, 2].map(|shard| shape.shards[shard].primary);
    for node in [second, third] {
        cluster[node].redis.run(&["CLIENT", "PAUSE", "3600000", "WRITE"]).await?;
    }
    let restore = start(&cluster, "restore", &["restore", "--from", &folder])?;

    stuck_at(&cluster, second).await?;
    cluster[second].redis.kill();
    stuck_at(&cluster, third).await?;
    restore.kill();

    eventually("the scratch server and its files to go", async || {
        ensure!(std::fs::read_dir(cluster.workspace().folder("tmp")?)?.count() == 0);
        Ok(())
    })
    .await?;
    cluster[third].redis.run(&["CLIENT", "UNPAUSE"]).await?;
    assert_fails(&run(&cluster, &["backup", "--to", &folder]).await?, &["a restore has not ended"]);
    eventually("the status to say how to go on", async || {
        let remedy = cluster.condition("restore-unfinished").await?.remedy;
        ensure!(remedy.contains(&format!("attache restore --from '{folder}' --id cache-")), "{remedy}");
        Ok(())
    })
    .await?;
    let sent = cluster[first].redis.times_called("restore").await?;
    run(&cluster, &["restore", "--from", &folder]).await?.success()?;
    assert_eq!(cluster[first].redis.times_called("restore").await?, sent);
    dataset.verify(&mut cluster.client()).await?;
    cluster.add_replacement(second).await?;
    cluster[second].agent().kill();
    cluster.end_session(second).await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_recovery_that_was_interrupted_goes_on_and_overwrites_no_newer_key() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let lost = cluster.form_led_by(0, 3, 0).await?.shard_of(2)?.slots.clone();
    let (dataset, folder) = (cluster.load(1_000).await?, folder(&cluster));
    run(&cluster, &["backup", "--to", &folder]).await?.success()?;
    cluster[2].kill();
    cluster.end_session(2).await?;
    let heir = cluster.add_replacement(2).await?;
    cluster.condition("slots-lost").await?;
    cluster[heir].redis.run(&["ACL", "SETUSER", "default", "-restore"]).await?;
    let recover = ["recover", "--accept-data-loss", "--from", &folder];

    assert_fails(
        &run(&cluster, &recover).await?,
        &["has not ended", "attache recover --accept-data-loss", "backup-users.conf"],
    );

    cluster.condition("restore-unfinished").await?;
    let newer = (0..1_000).map(Dataset::key).find(|key| lost.contains(&slot_of(key.as_bytes()))).unwrap_or_default();
    cluster.client().call::<()>(&["SET", &newer, "written since"]).await?;
    cluster[heir].redis.run(&["ACL", "SETUSER", "default", "+restore"]).await?;
    assert!(run(&cluster, &recover).await?.success()?.contains("left 1 that were there already"));
    cluster.converged().await?;
    assert_eq!(dataset.damaged(&mut cluster.client()).await?, [newer]);
    cluster.finish()
}

#[tokio::test]
async fn a_recovery_whose_slots_come_back_by_themselves_brings_no_deleted_key_back() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 3, 0).await?;
    let (dataset, folder) = (cluster.load(100).await?, folder(&cluster));
    run(&cluster, &["backup", "--to", &folder]).await?.success()?;
    let id = listed(&cluster, &folder, &[]).await?.1[0]["id"].clone();
    flush(&cluster).await?;
    // What a recovery leaves whose request the leader never got to, once the lost node has returned.
    let slots = cluster.status().await?["shards"][0]["slots"].clone();
    let nodes = [cluster[0].redis.id().await?, cluster[1].redis.id().await?, cluster[2].redis.id().await?];
    let left = json!({
        "version": 1, "location": folder, "id": id, "scope": { "lost": slots }, "files_done": [], "lost_with": nodes
    });
    cluster.consul.put(&cluster.key("attache/restore"), left.to_string()).await?;
    cluster.condition("restore-unfinished").await?;

    assert_fails(&run(&cluster, &["recover", "--accept-data-loss", "--from", &folder]).await?, &["are back"]);

    cluster.converged().await?;
    assert_eq!(dataset.damaged(&mut cluster.client()).await?.len(), 100);
    cluster.finish()
}
