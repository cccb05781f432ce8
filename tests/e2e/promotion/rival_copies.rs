//! Copies that may hold writes which no other has are kept until the operator chooses.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::ledger::Promise;
use lab::{Cluster, Condition, Disk, Report, Workload, eventually};

use crate::ATTACHE;
use crate::scenario::changes::Changes;
use crate::scenario::conditions::{condition_where, failover_command};
use crate::scenario::waits::A_WHILE;

/// The node that is the primary at first, and whose agent leads.
const OLD: usize = 0;

#[tokio::test]
async fn the_replica_of_a_silent_successor_is_kept_beside_a_rival_until_the_operator_chooses_it() -> Result<()> {
    let (mut cluster, heir, report) = succeeded(2).await?;
    let keeper = if heir == 1 { 2 } else { 1 };
    let epoch = cluster[heir].redis.view().await?.myself().epoch;
    silence(&cluster, heir).await?;
    set_epoch_on_disk(&cluster, OLD, epoch)?;

    assert_waits_on_return(&mut cluster, heir, &[OLD, keeper]).await?;
    cluster.fail_over_to(keeper).await?.success()?;

    cluster.shape_where("the rival to step down", |shape| shape.primaries() == [keeper]).await?;
    assert_eq!(report.lost(&mut cluster.client(), Promise::Acknowledged).await?, [""; 0]);
    cluster.finish()
}

#[tokio::test]
async fn an_old_primary_whose_successor_is_silent_is_built_on_only_when_the_operator_chooses_it() -> Result<()> {
    let (mut cluster, heir, _) = succeeded(1).await?;
    silence(&cluster, heir).await?;

    assert_waits_on_return(&mut cluster, heir, &[OLD]).await?;
    cluster.fail_over_to(OLD).await?.success()?;

    cluster[heir].kill();
    assert_eq!(cluster.converged().await?.primaries(), [OLD]);
    cluster.finish()
}

#[tokio::test]
async fn a_successor_that_was_given_up_and_starts_again_takes_nothing_from_the_chosen_primary() -> Result<()> {
    let (mut cluster, heir, _) = succeeded(1).await?;
    // Its agent runs on, as while Nomad restarts the server.
    cluster[heir].redis.kill();
    cluster[OLD].redis.restart(Disk::Kept).await?;
    cluster.condition("stale-primary").await?;
    cluster.fail_over_to(OLD).await?.success()?;
    eventually("a write", async || cluster[OLD].redis.run(&["SET", "chosen", "1"]).await).await?;

    cluster[heir].redis.restart(Disk::Kept).await?;

    cluster.condition("node-refused").await?;
    Changes::so_far(&cluster, [OLD, heir]).await?.none_for(&cluster, A_WHILE).await?;
    assert_eq!(cluster[OLD].redis.info("replication").await?["role"], "master");
    assert_eq!(cluster[OLD].redis.call::<String>(&["GET", "chosen"]).await?, "1");
    cluster.finish()
}

/// As after a restart of the job in which one node has got the old bus port of another.
#[tokio::test]
async fn a_primary_that_its_peers_credit_with_a_higher_epoch_takes_a_new_one() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.form_led_by(0, 2, 0).await?;
    let (dataset, epoch) = (cluster.load(200).await?, cluster[1].redis.view().await?.myself().epoch);
    cluster[1].redis.kill();
    set_epoch_on_disk(&cluster, 1, 0)?;

    cluster[1].redis.restart(Disk::Kept).await?;

    eventually("a new epoch", async || {
        ensure!(cluster[1].redis.view().await?.myself().epoch > epoch, "it has none");
        Ok(())
    })
    .await?;
    cluster.converged().await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_refused_node_that_holds_the_keys_of_lost_slots_is_named_and_no_remedy_empties_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.form_led_by(0, 2, 0).await?;
    let dataset = cluster.load(200).await?;
    let keys = cluster[1].redis.key_count().await?;

    // Without this file it has a new node ID, and all its keys.
    cluster[1].redis.kill();
    fs::remove_file(cluster[1].redis.folder().join("nodes.conf"))?;
    cluster[1].redis.restart(Disk::Kept).await?;

    let (address, id) = (cluster[1].redis.addr().to_string(), cluster[1].redis.id().await?);
    cluster.condition("node-refused").await?;
    let conditions = cluster.status().await?.conditions();
    for condition in &conditions {
        let remedy = condition.remedy.to_lowercase();
        assert!(!["empty data folder", "flush", "wipe"].iter().any(|advice| remedy.contains(advice)), "{condition}");
    }
    let names_it = |lost: &Condition| [&address, &id[..8]].iter().any(|name| lost.to_string().contains(name));
    condition_where(&cluster, &["slots-lost", "slots-unavailable"], names_it).await?;
    assert_eq!(cluster[1].redis.key_count().await?, keys);

    cluster.condition("slots-lost").await?;
    let refusal = cluster.attache(&["recover", "--accept-data-loss"]).await?;
    let text = refusal.text();
    assert!(refusal.success().is_err() && text.contains("still holds keys") && text.contains("--from COPY"), "{text}");
    cluster[1].redis.run(&["SAVE"]).await?;
    let dump = cluster[1].redis.folder().join("dump.rdb").display().to_string();
    lab::process::run(cluster.command_with_server(&["recover", "--accept-data-loss", "--from", &dump])?)
        .await?
        .success()?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

/// One shard whose first primary is dead. Returns its successor, and writes that only it and its replicas have.
async fn succeeded(replicas: usize) -> Result<(Cluster, usize, Report)> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    let shard = cluster.form_led_by(OLD, 1, replicas).await?.shards.remove(0);
    cluster[OLD].redis.kill();
    let heir = cluster.successor(&shard).await?;
    let id = cluster[heir].redis.id().await?;
    eventually("the leader and the replicas to know the successor", async || {
        let status = cluster.status().await?;
        let row = status["nodes"].as_array().into_iter().flatten().find(|row| row["id"] == id);
        ensure!(row.is_some_and(|row| row["role"] == "primary"), "the leader does not");
        ensure!(cluster.shape().await?.shard_of(heir)?.replicas.len() == replicas - 1, "a replica does not");
        Ok(())
    })
    .await?;
    let report = cluster.traffic(0, Workload::default()).await?.stop().await;
    let mut client = cluster.client();
    client.call::<String>(&["SET", "last", "1"]).await?;
    ensure!(client.confirm(replicas - 1, Duration::from_secs(9)).await, "the replica lacks writes");
    Ok((cluster, heir, report))
}

/// As when its host is cut off: nothing proves that the node is dead.
async fn silence(cluster: &Cluster, node: usize) -> Result<()> {
    cluster[node].agent().pause();
    cluster[node].redis.pause();
    cluster.end_session(node).await
}

/// Gives a stopped primary the epoch that it would have if it had been promoted in the same instant as another.
fn set_epoch_on_disk(cluster: &Cluster, node: usize, epoch: u64) -> Result<()> {
    let (file, epoch) = (cluster[node].redis.folder().join("nodes.conf"), epoch.to_string());
    let (text, mut lines) = (fs::read_to_string(&file)?, Vec::new());
    for line in text.lines() {
        let mut words: Vec<_> = line.split(' ').collect();
        if line.contains("myself") || line.starts_with("vars") {
            *words.get_mut(if line.starts_with("vars") { 2 } else { 6 }).context("the line is short")? = &epoch;
        }
        lines.push(words.join(" ") + "\n");
    }
    Ok(fs::write(file, lines.concat())?)
}

/// Restarts the old primary and fills the roster. The nodes that answer are left alone, and each is offered as a choice.
async fn assert_waits_on_return(cluster: &mut Cluster, silent: usize, choices: &[usize]) -> Result<()> {
    cluster[OLD].redis.restart(Disk::Kept).await?;
    let changes = Changes::so_far(cluster, choices.iter().copied()).await?;
    let replacement = cluster.add_replacement(silent).await?;
    let offers_all =
        |stale: &Condition| choices.iter().all(|&node| stale.remedy.contains(&failover_command(cluster, node)));
    let stale = changes.none_until(cluster, condition_where(cluster, &["stale-primary"], offers_all)).await?;
    assert_eq!(stale.severity, "blocking");
    changes.none_for(cluster, A_WHILE).await?;
    assert_eq!(cluster.status().await?["shards"][0]["state"], "stale");
    assert!(!cluster[replacement].redis.is_in_sync().await?, "the stale primary was given a replica");
    Ok(())
}
