//! `scale`, `pause`, `resume`, `failover`, `recover`, and the `history` that they leave.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Server, Signal, Workload, eventually, throughout};
use serde_json::Value;

use super::{assert_has, done, fails, items, json, printed, start};
use crate::ATTACHE;

#[tokio::test]
async fn scale_creates_the_spec_and_later_keeps_its_other_settings() -> Result<()> {
    let cluster = Cluster::new(ATTACHE).await?;
    let key = cluster.key("scaling");
    let scale = ["scale", "--primaries", "3", "--replicas", "6"];
    assert_has(&done(&cluster, &scale).await?, &["3 primaries, 6 replicas", "count to 9"]);
    assert_eq!(cluster.consul.get(&key).await?.as_deref(), Some("primary-count: 3\nreplica-count: 6\n"));

    cluster
        .consul
        .put(&key, r#"{"owner": "ads", "primary-count": "2", "replica-count": 2, "on-data-loss": "recreate"}"#)
        .await?;
    assert_has(&done(&cluster, &scale).await?, &["it was 2 primaries, 2 replicas"]);
    let expected = "owner: ads\nprimary-count: 3\nreplica-count: 6\non-data-loss: recreate\n";
    assert_eq!(cluster.consul.get(&key).await?.as_deref(), Some(expected));
    assert_has(&done(&cluster, &scale).await?, &["already"]);

    cluster.consul.put(&key, "primary_count: 2").await?;
    assert_has(&fails(&cluster, 1, &scale).await?, &["did you mean \"primary-count\""]);
    cluster.finish()
}

#[tokio::test]
async fn scale_confirms_a_spec_that_came_back_with_a_restore_of_consul() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let snapshot = cluster.consul.snapshot().await?;
    cluster.resize(1, 1).await?;
    cluster.consul.restore(&snapshot).await?;
    cluster.condition("spec-rewound").await?;
    assert_has(&fails(&cluster, 1, &["wait", "--for", "drained", "--timeout", "6s"]).await?, &["spec-rewound"]);

    done(&cluster, &["scale", "--primaries", "1", "--replicas", "0"]).await?;
    done(&cluster, &["wait", "--for", "drained"]).await?;
    assert_eq!(cluster.shape().await?.outsiders, [1]);
    cluster.finish()
}

#[tokio::test]
async fn pause_says_when_it_holds_up_the_repair_of_half_moved_slots() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shards = cluster.resize(2, 0).await?.shards;
    let warns = async || anyhow::Ok(cluster.attache(&["pause"]).await?.stderr.contains("half moved"));
    assert!(!warns().await?);

    let target = cluster[shards[1].primary].redis.id().await?;
    cluster[shards[0].primary].redis.run(&["CLUSTER", "SETSLOT", "0", "MIGRATING", &target]).await?;
    cluster.condition("slots-open").await?;

    assert!(warns().await?);
    cluster.finish()
}

#[tokio::test]
async fn a_pause_ends_a_move_at_a_slot_boundary_and_leaves_handover_on() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    cluster.disable_redis_failover().await?;
    let before = cluster.resize(2, 2).await?;
    let ledger = cluster.traffic(10_000, Workload::confirmed()).await?;
    cluster.set_spec_with(3, 3, "max-keys-per-second: 200").await?;
    cluster.add_nodes(2).await?;
    let wait = start(&cluster, &["wait"])?;
    cluster.mid_move(&before).await?;
    printed(&wait, "of 5,461 slots").await?;

    done(&cluster, &["pause", "--reason", "peak traffic"]).await?;
    let halted = cluster.shape().await?;
    assert_eq!(halted.with_open_slots(), [0; 0]);
    assert!((1..5_461).contains(&halted.slots_moved_since(&before)));
    throughout(Duration::from_secs(3), "no slot moves", async || {
        ensure!(cluster.shape().await?.slot_layout() == halted.slot_layout());
        Ok(())
    })
    .await?;
    printed(&wait, "peak traffic").await?;
    for command in ["status", "plan", "doctor", "pause"] {
        assert_has(&cluster.attache(&[command]).await?.stdout, &["paused", "peak traffic"]);
    }
    let leader = cluster[cluster.leader().await?].agent();
    assert_eq!(leader.metric("attache_cluster_paused", "").await?, Some(1.0));
    for route in ["/", "/status"] {
        assert_has(&leader.ok(route).await?, &["peak traffic"]);
    }
    assert_has(&done(&cluster, &["history"]).await?, &["halted"]);

    let (stopped, crashed) = (&halted.shards[0], &halted.shards[1]);
    cluster[stopped.primary].stop().await?;
    cluster.successor(stopped).await?;
    cluster[crashed.primary].redis.kill();
    cluster.successor(crashed).await?;
    cluster[crashed.primary].kill();
    cluster.end_session(crashed.primary).await?;

    // The dead are forgotten only once Redis marks them failed.
    cluster.configure("cluster-node-timeout", "2000").await?;
    cluster.defaults.redis.node_timeout = Duration::from_secs(2);
    cluster.set_spec(3, 3).await?;
    cluster.add_nodes(2).await?;
    done(&cluster, &["resume"]).await?;
    assert!(wait.exited().await?.success(), "{}", wait.log());
    cluster.check_converged(3, 3).await?;
    ledger.verify_confirmed().await?;
    cluster.finish()
}

#[tokio::test]
async fn failover_takes_an_index_an_address_or_an_id_and_history_spans_the_leaders() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let shape = cluster.resize(3, 3).await?;
    let ledger = cluster.traffic(1_000, Workload::default()).await?;
    let [a, b, c] = &shape.shards[..] else { panic!("three shards") };
    assert_has(&fails(&cluster, 1, &["failover", "17"]).await?, &["no node", "index 17"]);
    assert_has(&fails(&cluster, 1, &["recover", "--accept-data-loss"]).await?, &["nothing to recover"]);

    let first = cluster.leader().await?;
    for (shard, name) in [(a, a.replicas[0].to_string()), (b, cluster[b.primary].redis.addr().to_string())] {
        done(&cluster, &["failover", &name]).await?;
        assert!(cluster.shape().await?.primaries().contains(&shard.replicas[0]));
        cluster.converged().await?;
    }
    cluster[first].agent().kill();
    let second = cluster.leader().await?;
    cluster.start_agent(first)?;
    done(&cluster, &["wait", "--stable", "1s"]).await?;
    done(&cluster, &["failover", &cluster[c.replicas[0]].redis.id().await?[..8]]).await?;
    assert_eq!(
        cluster.converged().await?.primaries(),
        shape.shards.iter().map(|shard| shard.replicas[0]).collect::<Vec<_>>()
    );
    ledger.verify().await?;

    eventually("the history to hold the three failovers", async || {
        let history = json(&cluster, &["history"]).await?;
        let asked = |event: &&Value| event["why"] == "the operator asked for it" && event["outcome"] == "done";
        let by: Vec<_> = items(&history["events"]).iter().filter(asked).map(|event| event["by"].clone()).collect();
        ensure!(by == [first, first, second].map(|node| cluster[node].redis.addr().to_string()), "{history:#}");
        Ok(())
    })
    .await?;
    assert_has(&done(&cluster, &["history"]).await?, &["TOOK", "fail over from", "because the operator asked for it"]);
    assert_eq!(items(&json(&cluster, &["history", "--last", "2"]).await?["events"]).len(), 2);
    cluster.finish()
}

#[tokio::test]
async fn a_request_that_is_not_answered_is_withdrawn_and_never_carried_out() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(1, 1).await?;
    let key = cluster.key("attache/request");
    let stored = async || {
        ensure!(cluster.consul.get(&key).await?.is_some(), "there is none");
        Ok(())
    };
    cluster.nodes().iter().for_each(|node| node.agent().pause());

    let interrupted = start(&cluster, &["failover", "0"])?;
    eventually("the request", stored).await?;
    assert_has(&fails(&cluster, 1, &["failover", "1"]).await?, &["has no answer yet"]);
    interrupted.signal(Signal::SIGINT);
    assert_eq!(interrupted.exited().await?.code(), Some(1));
    assert_has(&fails(&cluster, 1, &["failover", "0", "--timeout", "200ms"]).await?, &["did not answer", "withdrawn"]);
    assert_eq!(cluster.consul.get(&key).await?, None);

    cluster.nodes().iter().for_each(|node| node.agent().resume());
    done(&cluster, &["wait", "--stable", "2s"]).await?;
    assert_eq!(cluster.shape().await?.shards, before.shards);
    cluster.finish()
}
