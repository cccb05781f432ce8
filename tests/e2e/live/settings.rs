//! `attache config`, and the document that it writes.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use lab::secure::Secure;
use lab::{Cluster, Dataset, Disk, Server, Workload, Workspace, eventually};
use serde_json::{Value, json};

use super::{shown_behind, with_users};
use crate::ATTACHE;
use crate::scenario::conditions::said;

async fn value(cluster: &Cluster, node: usize, name: &str) -> Result<Option<String>> {
    Ok(cluster[node].redis.call::<Vec<String>>(&["CONFIG", "GET", name]).await?.pop())
}

/// Fails unless every node has these values now.
async fn everywhere(cluster: &Cluster, settings: &[(&str, &str)]) -> Result<()> {
    for node in cluster.running() {
        for (name, wanted) in settings {
            let value = value(cluster, node, name).await?;
            ensure!(value.as_deref() == Some(wanted), "node {node} has {name} {value:?}");
        }
    }
    Ok(())
}

async fn config(cluster: &Cluster, words: &str) -> Result<String> {
    cluster.attache(&[&["config"], &words.split(' ').collect::<Vec<_>>()[..]].concat()).await?.success()
}

#[tokio::test]
async fn on_every_server_a_setting_is_kept_until_it_is_unset() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = with_users(server).await?;
        cluster.defaults.redis.extra.push("timeout 77".into());
        let replica = cluster.form_led_by(0, 1, 1).await?.shards[0].replicas[0];

        config(&cluster, "set MaxMemory 1GB save 3600 1 300 100 timeout 300 lua-time-limit 4000").await?;
        let set =
            [("maxmemory", "1073741824"), ("save", "3600 1 300 100"), ("timeout", "300"), ("lua-time-limit", "4000")];
        everywhere(&cluster, &set).await?;
        let shown: Value = serde_json::from_str(&config(&cluster, "show --json").await?)?;
        assert_eq!(shown["maxmemory"], "1gb");

        cluster[replica].redis.run(&["CONFIG", "SET", "timeout", "5"]).await?;
        let event = eventually("the history to tell of it", async || {
            cluster.history().await?.into_iter().find(|event| event.kind == "configure").context("it does not")
        })
        .await?;
        assert_eq!((&*event.what, &*event.why), (r#"put timeout back from "5" to "300""#, "it was changed by hand"));

        cluster[replica].redis.restart(Disk::Kept).await?;
        cluster.set_spec(1, 2).await?;
        let new = cluster.add_node(|_| {}).await?;
        cluster[replica].agent().ready().await?;
        cluster[new].agent().ready().await?;
        everywhere(&cluster, &set).await?;
        cluster.converged().await?;

        // The next agent has never seen the value of redis.conf on its node.
        cluster[new].agent().kill();
        cluster.end_session(new).await?;
        cluster.start_agent(new)?;
        cluster[new].agent().ready().await?;
        config(&cluster, "unset timeout save").await?;
        eventually("redis.conf's values", async || {
            everywhere(&cluster, &[("timeout", "77"), ("save", ""), set[0]]).await
        })
        .await?;
        assert_eq!(cluster.history().await?.iter().filter(|event| event.kind == "configure").count(), 1);
        cluster.finish()
    };
    try_join_all(Server::ALL.map(run)).await.map(drop)
}

#[tokio::test]
async fn a_refused_change_is_tried_on_a_replica_alone_and_is_neither_kept_nor_stored() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let primary = cluster.resize(1, 1).await?.shards[0].primary;
    let dataset = Dataset { keys: 5_000, value_size: 1_000 };
    dataset.load(&mut cluster.client()).await?;
    config(&cluster, "set maxmemory-policy allkeys-lru").await?;
    let stored = cluster.consul.get(&cluster.key("settings")).await?;
    let changes = cluster[primary].redis.times_called("config|set").await?;

    for (words, code, cause) in [
        ("hz 20 maxmemory-policy all-keys", 1, "refuses maxmemory-policy"),
        ("maxmemory 2mb", 1, "more than the maxmemory"),
        ("dir /etc", 2, "names a path"),
        ("requirepass hunter2", 2, "is a secret"),
        ("appendonly no", 2, "the job's to set"),
        ("databases 4", 2, "only with a restart"),
        ("maxmemroy 1gb", 2, "the nearest is maxmemory"),
        ("maxmemory lots", 2, "a size such as"),
        ("timeout", 2, "has no value"),
    ] {
        let output = cluster.attache(&[&["config", "set"], &words.split(' ').collect::<Vec<_>>()[..]].concat()).await?;
        assert!(output.code == Some(code) && output.stderr.contains(cause), "{words}: {output:?}");
        assert!(!output.text().contains("hunter2"));
        assert_eq!(cluster.consul.get(&cluster.key("settings")).await?, stored);
        everywhere(&cluster, &[("hz", "10"), ("maxmemory", "0"), ("maxmemory-policy", "allkeys-lru")]).await?;
    }

    assert_eq!(cluster[primary].redis.times_called("config|set").await?, changes);
    cluster.converged().await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_node_that_is_still_loading_takes_no_maxmemory_below_what_it_will_hold() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.persistent = true;
    // It answers while it loads, which takes seconds.
    cluster.defaults.redis.extra.push("key-load-delay 500\nloading-process-events-interval-bytes 1024".into());
    cluster.resize(1, 0).await?;
    let dataset = Dataset { keys: 5_000, value_size: 2_000 };
    dataset.load(&mut cluster.client()).await?;
    let spare = cluster.add_node(|_| {}).await?;
    cluster[spare].agent().ready().await?;
    cluster[0].redis.kill();
    cluster.condition("redis-unreachable").await?;
    config(&cluster, "set maxmemory 8mb maxmemory-policy allkeys-lru").await?;

    cluster[0].redis.restart(Disk::Kept).await?;

    said(&cluster, "blocking", "node-behind", &["more than the maxmemory"]).await?;
    dataset.verify(&mut cluster.client()).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_typed_document_is_read_as_the_spec_is_and_the_last_good_one_stays() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let key = cluster.key("settings");
    let typed = "\u{feff}MaxMemory: 1GB\r\nlazyfree_lazy_expire: true\r\nMAXMEMORY-POLICY: AllKeys-LRU\r\n";
    cluster.consul.put(&key, typed).await?;
    cluster.resize(1, 1).await?;
    let good = [("maxmemory", "1073741824"), ("lazyfree-lazy-expire", "yes"), ("maxmemory-policy", "allkeys-lru")];
    everywhere(&cluster, &good).await?;

    for (document, cause) in [
        ("maxmemory: 2gb\ndbfilename: other.rdb".to_owned(), "names a path"),
        ("maxmemory: 2gb\nmaxmemory-policy: lru".to_owned(), "was taken back"),
        (format!("hz: 20\n#{}", "x".repeat(70_000)), "64"),
        (format!("save: {}{}", "[".repeat(500), "]".repeat(500)), "nest"),
    ] {
        cluster.consul.put(&key, document).await?;
        said(&cluster, "blocking", "settings-invalid", &[&key, cause]).await?;
        eventually("the last good settings", async || everywhere(&cluster, &good).await).await?;
    }
    let waited = cluster.attache(&["wait", "--stable", "1s", "--fail-on-lapse"]).await?;
    assert!(waited.code == Some(1) && waited.stderr.contains(&key), "{waited:?}");

    // A node that is replaced meanwhile gets them too.
    cluster.consul.delete(&key).await?;
    said(&cluster, "warning", "settings-invalid", &["does not exist any more"]).await?;
    cluster.resize(1, 2).await?;
    everywhere(&cluster, &good).await?;

    cluster.consul.put(&key, json!({}).to_string()).await?;
    eventually("redis.conf's values", async || everywhere(&cluster, &[("maxmemory", "0")]).await).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_node_that_cannot_take_the_settings_is_shown_and_does_not_join() -> Result<()> {
    let mut cluster = with_users(Server::Redis72).await?;
    cluster.resize(1, 0).await?;
    config(&cluster, "set hz 20").await?;

    cluster.set_spec(1, 1).await?;
    let lacking = cluster.add_node(|node| _ = node.flags.unset("--redis-config-user")).await?;
    said(&cluster, "blocking", "node-behind", &["lacks the present settings", "attache-config"]).await?;
    eventually("it to be shown", async || shown_behind(&cluster, "settings", 1).await).await?;
    assert_eq!(cluster[lacking].agent().get("/ready").await?.0, 503);
    assert_eq!(cluster[lacking].redis.cluster_info("cluster_known_nodes").await?, "1");

    cluster[lacking].agent().stop().await?;
    cluster[lacking].flags.set("--redis-config-user", "attache-config");
    cluster.start_agent(lacking)?;
    cluster.converged().await?;
    everywhere(&cluster, &[("hz", "20")]).await?;
    eventually("none to be shown", async || shown_behind(&cluster, "settings", 0).await).await?;
    cluster.finish()
}

#[tokio::test]
async fn in_a_rolling_update_a_setting_goes_to_the_nodes_that_have_it() -> Result<()> {
    const NEW: &str = "max-new-connections-per-cycle";
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        let shard = cluster.resize(1, 1).await?.shards.remove(0);
        let ledger = cluster.traffic(200, Workload::default()).await?;
        let refused = cluster.attache(&["config", "set", NEW, "20"]).await?;
        assert!(refused.code == Some(1) && refused.stderr.contains("nor has any other node"), "{refused:?}");

        cluster.defaults.redis.server = server;
        cluster[shard.replicas[0]].stop().await?;
        let new = cluster.add_replacement(shard.replicas[0]).await?;
        cluster.converged().await?;
        let said = config(&cluster, &format!("set {NEW} 20 hz 20")).await?;
        assert!(said.contains(&format!("has no {NEW}: {}", cluster[shard.primary].redis.addr())), "{said}");
        assert_eq!(value(&cluster, new, NEW).await?.as_deref(), Some("20"));
        everywhere(&cluster, &[("hz", "20")]).await?;
        // Valkey lists its scripting as a module, which the older server has built in.
        assert!(!cluster.status().await?.to_string().contains("module"));

        cluster[shard.primary].stop().await?;
        cluster.add_replacement(shard.primary).await?;
        cluster.converged().await?;
        everywhere(&cluster, &[(NEW, "20"), ("hz", "20")]).await?;
        ledger.verify().await?;
        cluster.finish()
    };
    try_join_all([Server::Redis8, Server::Valkey9].map(run)).await.map(drop)
}

#[tokio::test]
async fn under_a_policy_without_these_rights_the_cluster_runs_on_and_doctor_says_what_it_lacks() -> Result<()> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut cluster = secure.cluster(Server::Redis72, ATTACHE)?;
    cluster.resize(1, 1).await?;
    let doctor = cluster.attache(&["doctor"]).await?.stdout;
    assert!(doctor.contains("change only by a restart") && doctor.contains("attache-config"), "{doctor}");

    let refused = cluster.attache(&["config", "set", "hz", "20"]).await?;
    assert!(refused.code == Some(1) && refused.stderr.contains("attache-config"), "{refused:?}");
    assert_eq!(cluster.consul.get(&cluster.key("settings")).await?, None);

    cluster.consul.put(&cluster.key("settings"), "hz: 20").await?;
    said(&cluster, "warning", "settings-invalid", &["is not followed"]).await?;
    cluster.resize(2, 1).await?;
    everywhere(&cluster, &[("hz", "10")]).await?;
    cluster.finish()
}
