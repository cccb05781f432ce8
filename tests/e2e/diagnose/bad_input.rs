//! Values that make no sense and nodes that must not be used: each is named, and nothing changes.

use anyhow::{Context, Result, ensure};
use lab::{Cluster, Redis, Workload, eventually};

use crate::ATTACHE;

/// Documents, each with a part of the cause that must be reported.
const BAD_SPECS: [(&str, &str); 6] = [
    ("{primary-count: [", "not YAML"),
    ("primary-count: 2\nreplica-count: -1", "\"replica-count\" is -1"),
    ("primary-count: 1.5\nreplica-count: 1", "\"primary-count\" is 1.5"),
    ("primary-count: 0\nreplica-count: 0", "at least 1"),
    ("primary-count: 600\nreplica-count: 600", "over the limit"),
    ("primary_count: 1\nreplica-count: 0", "did you mean \"primary-count\""),
];

#[tokio::test]
async fn a_bad_spec_or_lock_is_reported_everywhere_and_changes_nothing() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let lock = cluster.key("attache/leader");
    // Nobody holds it, so it must not keep the agents from electing a leader.
    cluster.consul.put(&lock, "junk").await?;
    let before = cluster.resize(2, 1).await?;
    let ledger = cluster.traffic(500, Workload::default()).await?;
    let key = cluster.key("scaling");

    // A plain write leaves the lock with its holder.
    for (value, cause) in [("junk", "corrupt"), (r#"{"version":2}"#, "version 2")] {
        cluster.consul.put(&lock, value).await?;
        reported_everywhere(&cluster, "attache/leader", "unreadable-value", cause).await?;
        let doctor = cluster.attache(&["doctor"]).await?;
        assert!(doctor.code == Some(1) && doctor.stdout.contains("unreadable-value"), "{doctor:?}");
        assert_eq!(cluster.consul.get(&lock).await?.as_deref(), Some(value));
    }
    cluster.consul.delete(&lock).await?;
    cluster.attache(&["wait"]).await?.success()?;

    for (document, cause) in BAD_SPECS {
        cluster.consul.put(&key, document).await?;
        reported_everywhere(&cluster, "scaling", "spec-invalid", cause).await?;
    }
    cluster.consul.delete(&key).await?;
    reported_everywhere(&cluster, "scaling", "spec-missing", "does not exist").await?;

    assert_eq!(cluster.shape().await?.shards, before.shards);
    for node in cluster.nodes() {
        node.agent().ok("/ready").await?;
    }
    cluster.resize(2, 2).await?;
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn no_cluster_forms_until_the_first_spec_is_corrected() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let (document, cause) = BAD_SPECS[5];
    cluster.consul.put(&cluster.key("scaling"), document).await?;
    cluster.add_nodes(2).await?;

    reported_everywhere(&cluster, "scaling", "spec-invalid", cause).await?;
    assert_eq!(cluster.shape().await?.shards, []);

    cluster.resize(1, 1).await?;
    cluster.finish()
}

/// Waits until the key and the cause are in every agent's log and `/status`, in a metric, and in `attache status`.
async fn reported_everywhere(cluster: &Cluster, name: &str, reason: &str, cause: &str) -> Result<()> {
    let key = cluster.key(name);
    let names_both = |text: &str| text.lines().any(|line| line.contains(&key) && line.contains(cause));
    eventually(&format!("{cause:?} to be reported"), async || {
        for agent in cluster.nodes().iter().map(lab::Node::agent) {
            let condition = agent.status().await?.condition(reason).context("/status has no such condition")?;
            ensure!(names_both(&condition.message), "/status says: {condition}");
            ensure!(names_both(&agent.log()), "it is not in the log");
            let metric = agent.metric("attache_conditions", &format!("reason=\"{reason}\"")).await?;
            ensure!(metric >= Some(1.0), "the metric is {metric:?}");
        }
        let status = cluster.attache(&["status"]).await?.text();
        let unwrapped = status.split_whitespace().collect::<Vec<_>>().join(" ");
        ensure!(names_both(&unwrapped), "attache status says:\n{status}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn nodes_that_hold_keys_or_have_cluster_mode_off_are_refused_and_left_untouched() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let [with_keys, with_cluster] = [cluster.add_servers(1).await?.start, cluster.add_servers(1).await?.start];
    for stranger in [with_keys, with_cluster] {
        found_cluster_with_a_key(&cluster[stranger].redis).await?;
    }
    cluster[with_keys].redis.run(&["CLUSTER", "DELSLOTSRANGE", "0", "16383"]).await?;
    let ids = [cluster[with_keys].redis.id().await?, cluster[with_cluster].redis.id().await?];

    cluster.set_spec(2, 1).await?;
    cluster.start_agents([with_keys, with_cluster])?;
    let standalone = cluster.add_node(|node| node.redis.extra.push("cluster-enabled no".into())).await?;
    cluster[standalone].redis.run(&["SET", "precious", "data"]).await?;

    for (node, reason) in
        [(with_keys, "node-refused"), (with_cluster, "node-refused"), (standalone, "cluster-mode-off")]
    {
        let addr = cluster[node].redis.addr().to_string();
        eventually(&format!("the leader to refuse {addr}"), async || {
            let conditions = cluster.status().await?.conditions();
            ensure!(conditions.iter().any(|condition| condition.reason == reason && condition.message.contains(&addr)));
            Ok(())
        })
        .await?;
        assert_eq!(cluster[node].agent().get("/ready").await?.0, 503);
    }
    let empty = cluster.add_node(|_| ()).await?;
    eventually("the empty node to be used instead", async || cluster.shape_of([0, 1, empty]).await?.check(2, 1))
        .await?;

    for (stranger, id) in [with_keys, with_cluster].into_iter().zip(ids) {
        let view = cluster[stranger].redis.view().await?;
        assert_eq!((view.rows.len(), &view.myself().id), (1, &id));
    }
    for stranger in [with_keys, with_cluster, standalone] {
        assert_eq!(cluster[stranger].redis.key_count().await?, 1);
    }
    cluster.finish()
}

async fn found_cluster_with_a_key(redis: &Redis) -> Result<()> {
    redis.run(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]).await?;
    eventually("the stranger to take a key", async || redis.run(&["SET", "precious", "data"]).await).await
}

#[tokio::test]
async fn a_spec_past_the_limits_costs_an_agent_little_and_scale_mends_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec_with(1, 0, "on-data-loss: RECREATE").await?;
    cluster.add_nodes(1).await?;
    cluster.converged().await?;
    let (key, agent) = (cluster.key("scaling"), cluster[0].agent());
    let before = agent.peak_resident()?;

    for document in [format!("a: &a [{}]\nb: [{}]", "1,".repeat(15_000), "*a,".repeat(10_000)), "[".repeat(65_000)] {
        cluster.consul.put(&key, document.clone()).await?;
        assert!(agent.condition("spec-invalid").await?.message.contains("nested over 32 deep"));

        let mut scale = cluster.command(&["scale", "--primaries", "1", "--replicas", "0"]);
        scale.env("TMPDIR", cluster.workspace().path());
        let scale = lab::process::run(scale).await?;

        let saved = scale.stderr.trim_end().trim_end_matches('.').rsplit(' ').next().unwrap_or_default();
        assert_eq!(std::fs::read_to_string(saved)?, document);
        assert_eq!(
            cluster.consul.get(&key).await?.unwrap_or_default(),
            "primary-count: 1\nreplica-count: 0\non-data-loss: recreate\n"
        );
        eventually("the agent to take the new spec", async || {
            ensure!(agent.status().await?.condition("spec-invalid").is_none());
            Ok(())
        })
        .await?;
    }
    let grown = agent.peak_resident()? - before;
    assert!(grown < 8 << 20, "the agent's peak memory grew by {grown} bytes");
    cluster.finish()
}
