//! `status`, `plan` and `doctor`.

use anyhow::{Result, ensure};
use lab::{Cluster, Pki, Server, eventually};
use serde_json::Value;

use super::{assert_has, done, fails, items, json, printed, start};
use crate::ATTACHE;

#[tokio::test]
async fn status_lists_the_nodes_by_shard_follows_changes_and_fails_once_stale() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.set_spec(2, 2).await?;
    assert_has(&fails(&cluster, 1, &["status"]).await?, &["No agent is in the roster", "2 primaries, 2 replicas"]);
    let watch = start(&cluster, &["status", "--watch", "--json"])?;
    cluster.add_nodes(3).await?;
    printed(&watch, "1 missing").await?;
    assert_has(&done(&cluster, &["status"]).await?, &["cache: not converged", "blocking too-few-nodes", "1 missing"]);

    let mut shape = cluster.resize(2, 2).await?;
    shape.shards.sort_by_key(|shard| shard.nodes().into_iter().min());
    printed(&watch, r#""converged":true"#).await?;
    let text = done(&cluster, &["status"]).await?;
    let first = "cache: converged (2 of 2 primaries, 2 of 2 replicas); the loss of any one of 2 hosts, such as";
    assert!(text.starts_with(first), "{text}");
    let rows = text.lines().skip_while(|line| !line.starts_with("SHARD")).skip(1).take_while(|line| !line.is_empty());
    let rows: Vec<_> = rows.map(|row| row.split_whitespace().take(4).collect::<Vec<_>>().join(" ")).collect();
    let row = |label, role, node: usize| format!("{label} {role} {node} {}", cluster[node].redis.addr());
    let shards = shape.shards.iter().zip(["A", "B"]);
    let expected = shards
        .flat_map(|(shard, label)| [row(label, "primary", shard.primary), row(label, "replica", shard.replicas[0])]);
    assert_eq!(rows, expected.collect::<Vec<_>>());
    assert_eq!(json(&cluster, &["status"]).await?["stale"], false);
    for line in watch.log().split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        assert!(serde_json::from_str::<Value>(line)?["stale"].is_boolean());
    }

    cluster.nodes().iter().for_each(|node| node.agent().kill());
    assert_has(&eventually("a stale status", async || fails(&cluster, 1, &["status"]).await).await?, &["is stale"]);
    let last = json(&cluster, &["status"]).await?;
    assert!(last["stale"] == true && last["converged"] == true, "{last}");
    for command in
        [&["plan"][..], &["doctor", "--ignore", "few-primaries"], &["failover", "0"], &["wait", "--timeout", "6s"]]
    {
        assert_has(&fails(&cluster, 1, command).await?, &["is stale"]);
    }
    cluster.finish()
}

#[tokio::test]
async fn plan_changes_nothing_and_foretells_what_then_happens() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    let before = cluster.resize(2, 2).await?;
    cluster.load(6_000).await?;
    eventually("the leader to have counted the keys", async || {
        let status = cluster.status().await?;
        ensure!(items(&status["nodes"]).iter().filter_map(|node| node["keys"].as_u64()).sum::<u64>() == 12_000);
        Ok(())
    })
    .await?;
    let written = async |cluster: &Cluster| cluster.consul.json(&format!("kv/{}", cluster.key("scaling"))).await;
    let spec = written(&cluster).await?;

    assert_has(&done(&cluster, &["plan"]).await?, &["primaries 2 -> 2", "No slot moves."]);
    let three = ["plan", "--primaries", "3", "--replicas", "3"];
    assert_has(&done(&cluster, &three).await?, &["Nodes to start: 2", "too-few-nodes", "a new shard", "5,461"]);
    let grow = json(&cluster, &three).await?;
    assert_eq!((written(&cluster).await?, cluster.shape().await?.shards), (spec, before.shards.clone()));

    let grown = cluster.resize(3, 3).await?;
    let sum = |plan: &Value, field| items(&plan["moves"]).iter().filter_map(|one| one[field].as_u64()).sum::<u64>();
    assert_eq!(sum(&grow, "slots"), grown.slots_moved_since(&before) as u64);
    let new = grown.primaries().into_iter().find(|node| *node >= 4).expect("a new primary");
    let arrived = cluster[new].redis.key_count().await? as u64;
    assert!(sum(&grow, "keys").abs_diff(arrived) < arrived / 10 && sum(&grow, "bytes") > arrived * 100, "{grow}");

    // Only a failover keeps every shard in place while the highest indexes go.
    let surplus = grown
        .replicas()
        .into_iter()
        .find(|node| *node >= 3 && grown.shard_of(*node).is_ok_and(|shard| shard.primary < 3));
    let surplus = surplus.expect("a replica that is to go, of a primary that is to stay");
    done(&cluster, &["failover", &surplus.to_string()]).await?;
    done(&cluster, &["wait"]).await?;
    let shrink = json(&cluster, &["plan", "--primaries", "3", "--replicas", "0"]).await?;
    let mut ids = Vec::new();
    for node in cluster.nodes() {
        ids.push(node.redis.id().await?);
    }
    let node = |id: &Value| ids.iter().position(|known| id == known).expect("a known node");
    let after = cluster.resize(3, 0).await?;
    let mut spares: Vec<_> = items(&shrink["spares"]).iter().map(node).collect();
    spares.sort_unstable();
    assert_eq!(spares, after.outsiders);
    let failovers = items(&shrink["failovers"]);
    assert!(failovers.iter().any(|one| node(&one["from"]) == surplus), "{shrink}");
    assert!(failovers.iter().all(|one| after.primaries().contains(&node(&one["to"]))), "{shrink}");
    assert_eq!((sum(&shrink, "slots"), after.slot_layout()), (0, grown.slot_layout()));
    cluster.finish()
}

#[tokio::test]
async fn doctor_finds_nothing_in_a_sound_cluster_and_each_risk_as_it_arises() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(3, 3).await?;
    assert_has(&done(&cluster, &["doctor"]).await?, &["Nothing found"]);

    let used: u64 = cluster[0].redis.info("memory").await?["used_memory"].parse()?;
    // Well under its use, which goes up and down with its clients' buffers.
    cluster[0].redis.run(&["CONFIG", "SET", "maxmemory", &(used / 2).to_string()]).await?;
    finds(&cluster, "memory", "is near maxmemory").await?;
    finds(&cluster, "memory-full", &cluster[0].redis.addr().to_string()).await?;
    assert_has(&fails(&cluster, 1, &["doctor"]).await?, &["findings in cache: 2"]);
    assert_has(&fails(&cluster, 1, &["doctor", "--ignore", "memory"]).await?, &["findings in cache: 1"]);
    done(&cluster, &["doctor", "--ignore", "memory,memory-full"]).await?;
    cluster[0].redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await?;

    let spare = cluster.add_node(|config| config.redis.server = Server::Redis8).await?;
    finds(&cluster, "surplus-nodes", &cluster[spare].redis.addr().to_string()).await?;
    finds(&cluster, "mixed-versions", "1 on Redis 8").await?;

    cluster[1].redis.run(&["ACL", "SETUSER", "default", "-migrate"]).await?;
    cluster.start_agent(1)?;
    finds(&cluster, "redis-permission", &cluster[1].redis.addr().to_string()).await?;

    cluster.set_spec(5, 5).await?;
    finds(&cluster, "too-few-nodes", "missing").await?;
    cluster.finish()
}

#[tokio::test]
async fn doctor_warns_of_a_small_crowded_cluster_with_an_old_certificate_and_a_node_without_an_agent() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let pki = Pki::new(cluster.workspace())?;
    cluster.defaults.redis.access.tls = Some(pki.issue_lasting("node", std::time::Duration::from_secs(86_400))?);
    cluster.defaults.host = Some("only".into());
    cluster.set_spec(2, 1).await?;
    let shape = cluster.form_by_hand(2, 1).await?;
    cluster.start_agents(0..2)?;

    finds(&cluster, "no-agent", &cluster[2].redis.addr().to_string()).await?;
    cluster.start_agent(2)?;
    finds(&cluster, "shared-location", "host").await?;
    let status = cluster.attache(&["status"]).await?.success()?;
    assert!(status.lines().next().is_some_and(|first| first.ends_with("the host \"only\" would stop it")), "{status}");
    finds(&cluster, "few-primaries", "2 primaries").await?;
    finds(&cluster, "certificate", "expires at").await?;
    let alone = shape.shards.iter().find(|shard| shard.replicas.is_empty()).expect("a shard without a replica");
    finds(&cluster, "unreplicated", &cluster[alone.primary].redis.addr().to_string()).await?;
    cluster.finish()
}

/// Waits until `doctor` has this finding, with a remedy, and with `part` in its message.
async fn finds(cluster: &Cluster, name: &str, part: &str) -> Result<()> {
    eventually(&format!("doctor to find {name}"), async || {
        let report = json(cluster, &["doctor"]).await?;
        let says = |finding: &Value, field, part| finding[field].as_str().is_some_and(|text| text.contains(part));
        let fits =
            |finding| says(finding, "name", name) && says(finding, "message", part) && says(finding, "remedy", " ");
        ensure!(items(&report["findings"]).iter().any(fits), "{report:#}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn doctor_names_a_cluster_without_a_password_or_a_volume_and_still_exits_with_0() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster
        .defaults
        .flags
        .env("NOMAD_JOB_ID", "cache")
        .env("NOMAD_GROUP_NAME", "redis")
        .env("NOMAD_NAMESPACE", "default");
    cluster.defaults.flags.set("--disk", "ephemeral");
    cluster.resize(1, 0).await?;
    let doctor = ["doctor", "--ignore", "few-primaries,unreplicated"];

    let password = ["no-password", "`attache up --cluster cache --var insecure=false`", "Clients must log in"];
    let volume = ["no-volume", "`attache up --cluster cache --var ephemeral=false`"];
    assert_has(&done(&cluster, &doctor).await?, &[&password[..], &volume].concat());

    cluster[0].redis.run(&["CONFIG", "SET", "requirepass", "secret"]).await?;
    cluster[0].agent().stop().await?;
    let file = cluster.workspace().write("password", "secret")?;
    cluster[0].flags.set("--redis-password-file", file).set("--disk", "volume");
    cluster.start_agent(0)?;
    eventually("doctor to name neither", async || {
        let report = json(&cluster, &doctor).await?;
        anyhow::ensure!(
            report["cautions"] == serde_json::json!([]) && report["findings"] == report["cautions"],
            "{report}"
        );
        Ok(())
    })
    .await?;
    cluster.finish()
}
