//! What the status says when nodes fail.

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Disk, eventually, process};

use crate::ATTACHE;
use crate::cli::json;

#[tokio::test]
async fn a_dead_shard_is_one_message_in_the_tables_names_and_its_remedy_runs_as_printed() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shard = cluster.form_led_by(0, 3, 3).await?.shards.swap_remove(2);
    let nodes = [shard.primary, shard.replicas[0]];

    nodes.iter().for_each(|node| cluster[*node].redis.kill());

    cluster.condition("slots-unavailable").await?;
    let text = eventually("the effects", async || {
        let text = cluster.attache(&["status"]).await?.success()?;
        ensure!(text.contains("  - redis-unreachable: index") && text.contains("  - too-few-nodes"), "{text}");
        Ok(text)
    })
    .await?;
    let roots: Vec<_> = text.lines().filter(|line| line.starts_with("blocking")).collect();
    let row = text.lines().find(|line| line.contains(" missing ")).context("the table lacks the shard")?;
    let name = format!("index {0} on host-{0} ", shard.primary);
    assert!(roots[0].contains(&format!("shard {} is down", &row[..1])), "{text}");
    assert!(roots.len() == 1 && roots[0].contains(&name), "{text}");
    assert!(json(&cluster, &["status"]).await?["conditions"].as_array().is_some_and(|all| all.len() > 3));

    for node in nodes {
        cluster[node].redis.restart(Disk::Wiped).await?;
    }
    let remedy = cluster.condition("slots-lost").await?.remedy;
    let printed = remedy.split('`').nth(1).context("the remedy has no command")?;
    let mut command = process::command(ATTACHE);
    command.args(printed.split(' ').skip(1)).env("CONSUL_HTTP_ADDR", cluster.consul.addr().to_string());
    process::run(command).await?.success()?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_frozen_replica_is_said_to_get_a_spare_where_one_runs() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.flags.set("--grace", "45s");
    cluster.form_led_by(0, 1, 1).await?;
    cluster.add_nodes(1).await?;
    cluster.attache(&["wait", "--for", "drained"]).await?.success()?;

    cluster[1].redis.pause();

    eventually("word of the spare", async || {
        let text = cluster.attache(&["status"]).await?.success()?;
        ensure!(text.contains("A spare steps in") && text.contains("45s") && !text.contains("allocations"), "{text}");
        Ok(())
    })
    .await?;
    cluster[1].redis.resume();
    cluster.finish()
}
