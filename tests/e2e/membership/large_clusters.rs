//! Larger clusters. `make bench CASES=scale` does the same with 100 nodes, which need the machine to themselves.

use std::time::Duration;

use anyhow::Result;
use lab::stand_ins::StandIns;
use lab::{Cluster, Workload};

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
