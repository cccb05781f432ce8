//! Larger clusters. `make bench CASES=scale` does the same with 100 nodes, which need the machine to themselves.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::stand_ins::StandIns;
use lab::{Cluster, Workload, eventually};

use crate::ATTACHE;

const REST: Duration = Duration::from_secs(15);

#[tokio::test]
async fn a_cluster_of_four_times_the_nodes_asks_no_more_of_the_servers_for_each() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(10);
    cluster.resize(3, 3).await?;
    let dataset = cluster.load(300).await?;
    let small = cluster.load_during(REST).await?;
    cluster.resize(12, 12).await?;
    let large = cluster.load_during(REST).await?;

    // A load that grew with the square of the count would be four times as high.
    let growth = [
        large.consul_bytes / small.consul_bytes,
        large.redis_commands / small.redis_commands,
        large.redis_bytes / small.redis_bytes,
    ];
    assert!(growth.iter().all(|&factor| factor < 1.5), "{small:?} became {large:?}");

    let ledger = cluster.ledger(Workload::default()).covering(dataset);
    assert_eq!(cluster.resize(9, 9).await?.outsiders, Vec::from_iter(18..24));
    ledger.verify().await?;
    cluster.finish()
}

/// A long name makes `CLIENT LIST` as long as thousands of clients would.
#[tokio::test]
async fn the_leader_gives_up_a_connection_that_has_had_a_long_reply_and_leads_on() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 0).await?;
    let leaders = async || {
        let clients: String = cluster[0].redis.call(&["CLIENT", "LIST"]).await?;
        let lines = clients.lines().filter(|line| line.contains(" name=attache-leader:cache:term:"));
        anyhow::Ok(lines.filter_map(|line| Some(line.split(' ').next()?.to_owned())).collect::<Vec<_>>())
    };
    let before = leaders().await?;
    assert_eq!(before.len(), 1);

    let mut crowd = cluster[0].redis.connect().await?;
    redis::cmd("CLIENT").arg("SETNAME").arg("x".repeat(6 << 20)).exec_async(&mut crowd).await?;

    eventually("a new connection in place of the old", async || {
        let now = leaders().await?;
        ensure!(now.len() == 1 && now != before, "the leader has {now:?}");
        Ok(())
    })
    .await?;
    cluster.resize(4, 0).await?;
    cluster.finish()
}

/// `make bench CASES=stand-ins` does the same with 1,000.
#[tokio::test]
async fn the_commands_and_the_page_know_every_node_of_a_status_that_is_too_large_for_consul() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let stand_ins = StandIns::start(&mut cluster, 280).await?;
    cluster.attache(&["wait"]).await?.success()?;

    stand_ins.ensure_all_are_shown(&cluster, 280).await?;

    // As the release before reads it.
    let stored = cluster.status().await?;
    assert_eq!((stored["nodes"].as_array().map(Vec::len), &stored["nodes_omitted"]), (Some(100), &460.into()));
    drop(stand_ins);
    cluster.finish()
}
