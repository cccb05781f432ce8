//! Failovers by the leader: a planned one holds writes instead of calling an election, and several run at once.

use anyhow::{Context, Result, ensure};
use lab::cluster::Event;
use lab::{Cluster, Disk, Server, Workload, eventually};

use crate::ATTACHE;

#[tokio::test]
async fn a_planned_failover_holds_writes_and_calls_no_election_even_for_a_node_that_just_restarted() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(1, 3, 1).await?;
    cluster.disable_redis_failover().await?;
    let ledger = cluster.traffic(200, Workload::patient()).await?;

    for (from, to) in [(0, 3), (3, 0)] {
        cluster[to].stop().await?;
        cluster[to].redis.restart(Disk::Kept).await?;
        cluster.start_agent(to)?;
        cluster[to].agent().ready().await?;
        cluster.converged().await?;
        let holds = cluster[from].redis.times_called("client|pause").await?;

        cluster.fail_over_to(to).await?.success()?;

        assert_eq!(cluster.shape().await?.owner(0)?.primary, to);
        let counters: String = cluster[to].redis.call(&["CLUSTER", "INFO"]).await?;
        assert!(!counters.contains("auth-req_sent"), "node {to} stood for election");
        assert!(cluster[from].redis.times_called("client|pause").await? > holds, "writes were not held");
        cluster.converged().await?;
    }

    assert_all_done(&cluster, 2).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_planned_failover_whose_replica_cannot_catch_up_fails_and_lets_writes_go_on() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(1, 3, 1).await?;
    cluster.disable_redis_failover().await?;
    let (primary, replica) = (&cluster[0].redis, &cluster[3].redis);
    let ledger = cluster.traffic(200, Workload::patient()).await?;
    // Its link stays up, and it applies nothing.
    replica.run(&["CLIENT", "PAUSE", "600000", "WRITE"]).await?;
    ledger.progress().await?;
    let holds = primary.times_called("client|pause").await?;

    let failed = eventually("the step to fail", async || {
        cluster.failovers().await?.into_iter().find(|event| event.outcome == "failed").context("none has")
    });
    // The command may wait on, since a step that fails is tried again.
    let asked = async {
        let output = cluster.fail_over_to(3).await?;
        ensure!(output.code != Some(0), "the failover succeeded: {}", output.text());
        std::future::pending().await
    };
    tokio::select! {
        failed = failed => failed?,
        asked = asked => return asked,
    };

    assert_eq!(replica.times_called("cluster|failover").await?, 0, "the replica was told to take over");
    assert_eq!(primary.times_called("client|pause").await?, holds, "writes were held for a replica that was behind");
    ledger.progress().await?;
    assert_eq!(cluster.shape().await?.owner(0)?.primary, 0);
    replica.run(&["CLIENT", "UNPAUSE"]).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn primaries_that_die_together_with_their_agents_are_succeeded_together_with_no_failed_step() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shards = cluster.form_led_by(4, 5, 2).await?.shards;
    cluster.disable_redis_failover().await?;
    let dataset = cluster.load(200).await?;
    let dead = &shards[..2];
    eventually("the replicas to have the keys", async || {
        for shard in dead {
            let [primary, replica] = [shard.primary, shard.replicas[0]].map(|node| &cluster[node].redis);
            ensure!(replica.key_count().await? == primary.key_count().await?, "one lacks some");
        }
        Ok(())
    })
    .await?;

    // The leader finds both dead at its next look.
    cluster[4].agent().pause();
    dead.iter().for_each(|shard| cluster[shard.primary].agent().kill());
    dead.iter().for_each(|shard| cluster[shard.primary].redis.kill());
    cluster[4].agent().resume();

    for shard in dead {
        cluster.successor(shard).await?;
    }
    let failovers = assert_all_done(&cluster, 2).await?;
    let first_end = failovers.iter().map(|event| event.started_at + event.duration_ms).min();
    let last_start = failovers.iter().map(|event| event.started_at).max();
    assert!(last_start <= first_end, "one waited for the other: {failovers:#?}");
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

/// The history comes to have so many failovers, and none failed.
async fn assert_all_done(cluster: &Cluster, count: usize) -> Result<Vec<Event>> {
    let failovers = eventually("the history to have the failovers", async || {
        Some(cluster.failovers().await?).filter(|failovers| failovers.len() >= count).context("it has too few")
    })
    .await?;
    assert!(failovers.iter().all(|event| event.outcome == "done"), "{failovers:#?}");
    Ok(failovers)
}

#[tokio::test]
async fn a_replica_that_shares_the_highest_epoch_with_its_primary_ends_above_it() -> Result<()> {
    let runs = Server::ALL.into_iter().zip([true, false, true, false]);
    futures::future::try_join_all(runs.map(|(server, crashes)| shared_epoch(server, crashes))).await.map(drop)
}

async fn shared_epoch(server: Server, crashes: bool) -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = server;
    cluster.form_by_hand(1, 2).await?;
    cluster.disable_redis_failover().await?;
    cluster[2].redis.run(&["CONFIG", "SET", "cluster-replica-no-failover", "yes"]).await?;
    let shared = cluster.share_highest_epoch(0, 1, 2).await?;
    cluster.set_spec(1, 2).await?;
    cluster.start_agents_led_by(2).await?;
    cluster.converged().await?;

    if crashes {
        cluster[0].redis.kill();
    } else {
        cluster.fail_over_to(1).await?.success()?;
    }

    let heir = cluster[1].redis.id().await?;
    eventually("the other replica to follow the successor", async || {
        ensure!(cluster[2].redis.view().await?.myself().primary.as_ref() == Some(&heir), "it does not");
        Ok(())
    })
    .await?;
    assert!(cluster[1].redis.view().await?.myself().epoch > shared, "{server}");
    cluster.finish()
}
