//! A firewall refuses connections to a primary that lives. That is what a dead process does too, and proves nothing.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, PinnedClient, eventually};

use crate::ATTACHE;
use crate::scenario::by_hand::adopt;
use crate::scenario::changes::Changes;
use crate::scenario::waits::{A_WHILE, soon};

const PRIMARY: usize = 0;
const REPLICA: usize = 3;

/// Whom the firewall shuts out besides the other nodes' agents. The cluster bus always passes.
#[derive(Clone, Copy, PartialEq)]
enum AlsoRejected {
    Nobody,
    OwnAgent,
    Replica,
}

#[tokio::test]
async fn a_primary_that_is_refused_to_the_leader_keeps_its_role() -> Result<()> {
    assert_keeps_its_role(AlsoRejected::Nobody).await
}

#[tokio::test]
async fn a_primary_that_is_refused_to_its_own_agent_too_keeps_its_role() -> Result<()> {
    assert_keeps_its_role(AlsoRejected::OwnAgent).await
}

#[tokio::test]
async fn a_primary_that_is_refused_to_its_replica_too_keeps_its_role() -> Result<()> {
    assert_keeps_its_role(AlsoRejected::Replica).await
}

async fn assert_keeps_its_role(also: AlsoRejected) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    // This puts a proxy before each node's client port.
    cluster.defaults.redis.delay = Duration::from_millis(1);
    cluster.form_by_hand(3, 1).await?;
    if also == AlsoRejected::OwnAgent {
        let outside = cluster[PRIMARY].redis.announced().to_string();
        cluster[PRIMARY].flags.set("--redis-addr", outside);
    }
    adopt(&mut cluster, 1, 3, 1).await?;
    let (primary, changes) = (&cluster[PRIMARY].redis, Changes::so_far(&cluster, 0..4).await?);
    let (id, firewall) = (primary.id().await?, primary.proxy()?);

    firewall.refuse().await?;
    primary.run(&["CLIENT", "KILL", "TYPE", "normal"]).await?;
    let inside = PinnedClient::start(primary.addr(), 0).await?;
    if also == AlsoRejected::Replica {
        primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await?;
    }
    let missed = eventually("the leader to miss the primary", async || {
        let status = cluster.status().await?;
        let row = status["nodes"].as_array().into_iter().flatten().find(|row| row["id"] == id);
        ensure!(row.context("it has no row")?["role"] == "missing", "the status is {status}");
        Ok(())
    });
    changes.none_until(&cluster, missed).await?;
    changes.none_for(&cluster, A_WHILE).await?;
    assert_eq!(cluster[REPLICA].redis.is_in_sync().await?, also != AlsoRejected::Replica);

    firewall.mend();
    assert_eq!(soon("convergence", cluster.converged()).await?.owner(0)?.primary, PRIMARY);
    let seen = inside.progress().await?;
    assert!(seen.errors == 0 && cluster.client().call::<u64>(&["GET", &inside.key]).await? >= seen.acknowledged);
    cluster.finish()
}
