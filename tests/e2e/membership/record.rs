//! What attache remembers outlasts a restore of Consul, a slow start and the nodes themselves.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Status, Workload, eventually, throughout};
use serde_json::Value;

use crate::ATTACHE;
use crate::scenario::waits::meanwhile;

#[tokio::test]
async fn a_restore_of_consul_from_before_every_node_was_replaced_rewinds_nothing() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--grace", "1h");
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.form_led_by(0, 1, 1).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    let snapshot = cluster.consul.snapshot().await?;
    replace_in_turn(&mut cluster, &[1, 0]).await?;
    let (before, id) = (cluster.converged().await?, cluster[2].redis.id().await?);

    cluster.consul.restore(&snapshot).await?;
    let recovered = async {
        // The restore brings the old agents' sessions back, and the first of them holds the lock.
        cluster.end_session(0).await?;
        eventually("a status about the present nodes", async || row_of(&cluster.status().await?, &id).map(drop))
            .await?;
        cluster.end_session(1).await?;
        cluster.converged().await
    };
    let after = meanwhile(recovered, "the serving nodes are not doubted", async || {
        let Ok(status) = cluster.status().await else { return Ok(()) };
        let doubts = ["node-refused", "slots-unavailable", "slots-lost"];
        ensure!(doubts.iter().all(|reason| status.condition(reason).is_none()), "the status is {status}");
        Ok(())
    })
    .await?;

    assert_eq!(after.shards, before.shards);
    ledger.verify().await?;
    cluster.finish()
}

/// A real server answers `INFO` while it loads, and the simulator's does not.
#[tokio::test]
async fn the_time_that_a_node_spends_loading_does_not_count_as_absence() -> Result<()> {
    const GRACE: Duration = Duration::from_secs(10);
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--grace", humantime::format_duration(GRACE).to_string());
    cluster.defaults.redis.node_timeout = Duration::from_secs(1);
    cluster.defaults.redis.extra =
        vec!["enable-debug-command yes".into(), "loading-process-events-interval-bytes 1024".into()];
    cluster.form_led_by(0, 2, 0).await?;
    cluster.load(6_000).await?;
    // With a full roster, slots count as lost as soon as their holder is overdue.
    let spare = cluster.add_node(|_| ()).await?;
    cluster[spare].agent().ready().await?;
    cluster[1].agent().kill();
    cluster.end_session(1).await?;
    let primary = &cluster[1].redis;

    primary.run(&["CONFIG", "SET", "key-load-delay", "50000"]).await?;
    let mut connection = primary.connect().await?;
    tokio::spawn(async move { redis::cmd("DEBUG").arg("RELOAD").exec_async(&mut connection).await });
    let is_awaited = async || {
        let status = cluster.status().await?;
        ensure!(status.condition("slots-lost").is_none(), "the status is {status}");
        Ok(())
    };
    eventually("the leader to see the node loading", async || {
        ensure!(primary.info("persistence").await?["loading"] == "1", "it does not load");
        ensure!(!cluster.status().await?.is_converged(), "it has not noticed");
        Ok(())
    })
    .await?;
    throughout(GRACE, "the node is awaited while it loads", is_awaited).await?;
    assert_eq!(primary.info("persistence").await?["loading"], "1");
    primary.pause();
    // A node that loads answers slowly, so the leader's last sign of it can be a few seconds old.
    throughout(GRACE / 2, "the silent node is awaited", is_awaited).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_shard_keeps_its_name_through_a_failover_new_nodes_and_a_new_leader() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 2, 2).await?;
    ensure!(cluster.status().await?["shards"].is_array(), "the status lists no shards");
    let names = shard_names(&cluster).await?;
    assert_eq!(names.values().collect::<Vec<_>>(), ["A", "B"]);

    cluster.fail_over_to(2).await?.success()?;
    assert_eq!(shard_names(&cluster).await?, names);

    replace_in_turn(&mut cluster, &[0, 2]).await?;
    assert_ne!(cluster.leader().await?, 0);
    assert_eq!(shard_names(&cluster).await?, names);
    cluster.finish()
}

/// Waits until the status describes the shards as the nodes do, and returns their names by their first slots.
async fn shard_names(cluster: &Cluster) -> Result<BTreeMap<u16, String>> {
    eventually("the status to describe the shards", async || {
        let (status, shape, mut names) = (cluster.status().await?, cluster.shape().await?, BTreeMap::new());
        let listed = status["shards"].as_array().context("it lists none")?;
        ensure!(listed.len() == shape.shards.len(), "it lists {}", listed.len());
        for shard in &shape.shards {
            let primary = shape.view(shard.primary)?.myself();
            let (first, last) = (*primary.slots[0].start(), *primary.slots[0].end());
            let entry =
                listed.iter().find(|entry| entry["primary"] == primary.id).context("a primary is not listed")?;
            ensure!(entry["state"] == "serving" && entry["epoch"] == primary.epoch, "it lists {entry}");
            ensure!(entry["slots"] == format!("{first}-{last}"), "it lists {entry}");
            for node in shard.nodes() {
                let row = row_of(&status, &shape.view(node)?.myself().id)?;
                ensure!(row["shard"] == entry["name"], "it has node {node} in shard {}", row["shard"]);
            }
            names.insert(first, entry["name"].as_str().context("a shard has no name")?.to_owned());
        }
        Ok(names)
    })
    .await
}

async fn replace_in_turn(cluster: &mut Cluster, nodes: &[usize]) -> Result<()> {
    for &old in nodes {
        cluster[old].stop().await?;
        let new = cluster.add_replacement(old).await?;
        cluster[new].agent().ready().await?;
    }
    Ok(())
}

fn row_of(status: &Status, id: &str) -> Result<Value> {
    let row = status["nodes"].as_array().into_iter().flatten().find(|row| row["id"] == id);
    row.cloned().with_context(|| format!("the status has no node {id}"))
}
