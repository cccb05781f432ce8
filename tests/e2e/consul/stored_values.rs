//! Values in Consul that are corrupt, or that a newer release wrote: none is misread or overwritten.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use lab::{Cluster, eventually, throughout};
use serde_json::{Value, json};

use crate::ATTACHE;

const UNREADABLE: [(&str, &str); 2] = [("{\"version\":1,\"nodes\":[", "corrupt"), ("{\"version\":2}", "version 2")];

#[tokio::test]
async fn an_unreadable_value_in_any_key_is_reported_and_left_as_it_is() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(1, 1).await?;

    for (value, cause) in UNREADABLE {
        for name in ["record", "status", "history", "paused", "request"] {
            let key = cluster.key(&format!("attache/{name}"));
            cluster.consul.put(&key, value).await?;
            reported(&cluster, &key, cause).await?;
            // A change of the spec has the leader write whatever it would write.
            cluster.set_spec_with(1, 1, &format!("note: {name} {cause}")).await?;
            for command in ["status", "plan", "history", "doctor"] {
                let output = cluster.attache(&[command]).await?;
                ensure!(matches!(output.code, Some(0 | 1)), "attache {command} with {key} unreadable: {output:?}");
            }
            stays(&cluster, &key, value).await?;
            cluster.consul.delete(&key).await?;
            assert_eq!(cluster.converged().await?.shards, before.shards);
        }
    }
    cluster.finish()
}

#[tokio::test]
async fn an_unreadable_record_keeps_empty_nodes_from_forming_a_cluster() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let (key, (value, cause)) = (cluster.key("attache/record"), UNREADABLE[1]);
    cluster.consul.put(&key, value).await?;
    cluster.set_spec(1, 1).await?;
    cluster.add_nodes(2).await?;

    reported(&cluster, &key, cause).await?;
    stays(&cluster, &key, value).await?;
    assert_eq!(cluster.shape().await?.shards, []);

    cluster.consul.delete(&key).await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn an_unreadable_member_or_leader_is_borne_with() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let session = cluster.consul.create_session().await?;
    let (lock, member) = (cluster.key("attache/leader"), cluster.key("attache/members/newer"));
    ensure!(cluster.consul.acquire(&lock, UNREADABLE[1].0, &session).await?);
    cluster.set_spec(1, 1).await?;
    cluster.add_nodes(2).await?;

    // The session, not the value, is the lock: an agent of a newer release leads, and these follow.
    eventually("both agents to have the spec", async || {
        for node in cluster.nodes() {
            ensure!(node.agent().status().await?.desired() == Some((1, 1)));
        }
        Ok(())
    })
    .await?;
    stays(&cluster, &lock, UNREADABLE[1].0).await?;
    assert_eq!(cluster.shape().await?.shards, []);
    cluster.consul.delete(&lock).await?;
    let before = cluster.converged().await?;

    for (value, cause) in UNREADABLE {
        ensure!(cluster.consul.acquire(&member, value, &session).await?);
        reported(&cluster, &member, cause).await?;
        stays(&cluster, &member, value).await?;
    }
    assert_eq!(cluster.shape().await?.shards, before.shards);
    cluster.finish()
}

#[tokio::test]
async fn fields_that_a_newer_release_added_are_passed_over() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let key = cluster.key("attache/record");
    let mut record: Value = serde_json::from_str(&cluster.consul.get(&key).await?.context("there is no record")?)?;
    record["added"] = json!({ "by": "a newer release" });
    cluster.consul.put(&key, record.to_string()).await?;

    cluster.resize(1, 1).await?;

    assert_eq!(cluster.status().await?["identity"], record["identity"]);
    cluster.finish()
}

/// Waits until the leader names the key and the cause, in `/status` and in its log.
async fn reported(cluster: &Cluster, key: &str, cause: &str) -> Result<()> {
    let names_both = |text: &str| text.contains(key) && text.contains(cause);
    eventually(&format!("{key} to be reported as {cause:?}"), async || {
        let agent = cluster[cluster.leader().await?].agent();
        let conditions = agent.status().await?.conditions();
        let told = conditions.iter().any(|found| found.reason == "unreadable-value" && names_both(&found.message));
        ensure!(told, "/status has {conditions:?}");
        ensure!(agent.log().lines().any(names_both), "it is not in the log");
        Ok(())
    })
    .await
}

async fn stays(cluster: &Cluster, key: &str, value: &str) -> Result<()> {
    throughout(Duration::from_millis(1_500), &format!("{key} is left as it is"), async || {
        let found = cluster.consul.get(key).await?;
        ensure!(found.as_deref() == Some(value), "it holds {found:?}");
        cluster.nodes().iter().try_for_each(|node| node.agent().ensure_alive())
    })
    .await
}
