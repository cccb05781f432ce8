//! New nodes are like the old, or the difference is named before they serve.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::secure::Secure;
use lab::{Cluster, Server, Workload, Workspace, process, throughout};

use crate::ATTACHE;
use crate::scenario::by_hand::run_on;
use crate::scenario::conditions::said;

const LIBRARY: &str = "#!lua name=greetings\nredis.register_function('hello', function() return 1 end)";

async fn load_library(cluster: &Cluster) -> Result<()> {
    run_on(cluster, cluster.shape().await?.primaries(), &["FUNCTION", "LOAD", LIBRARY]).await
}

async fn assert_every_shard_has_the_library(cluster: &Cluster) -> Result<()> {
    for primary in cluster.shape().await?.primaries() {
        assert_eq!(cluster[primary].redis.call::<u8>(&["FCALL", "hello", "0"]).await?, 1);
    }
    Ok(())
}

#[tokio::test]
async fn libraries_reach_a_new_primary_by_every_way_of_moving_under_the_shipped_policies() -> Result<()> {
    let run = async |server: Server| {
        let secure = Secure::start(&Workspace::new()?, "dc1").await?;
        let mut cluster = secure.cluster(server, ATTACHE)?;
        cluster.resize(1, 0).await?;
        load_library(&cluster).await?;

        cluster.set_spec(2, 0).await?;
        cluster.add_nodes(1).await?;
        cluster.shape_where("the new primary to have a slot", |shape| shape.shards.len() == 2).await?;

        assert_every_shard_has_the_library(&cluster).await?;
        cluster.converged().await?;
        cluster.finish()
    };
    try_join_all([Server::Redis72, Server::Redis8, Server::Valkey9].map(run)).await.map(drop)
}

#[tokio::test]
async fn libraries_reach_the_owner_of_lost_slots_and_those_that_differ_are_named() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 3, 0).await?;
    load_library(&cluster).await?;
    cluster[2].kill();
    cluster.end_session(2).await?;
    let heir = cluster.add_replacement(2).await?;
    cluster.condition("slots-lost").await?;

    cluster.attache(&["recover", "--accept-data-loss"]).await?.success()?;

    assert_every_shard_has_the_library(&cluster).await?;
    cluster.converged().await?;
    cluster[heir].redis.run(&["FUNCTION", "LOAD", "REPLACE", &LIBRARY.replace("return 1", "return 2")]).await?;
    said(&cluster, "warning", "libraries-differ", &["\"greetings\" has other code"]).await?;
    cluster[heir].redis.run(&["FUNCTION", "FLUSH"]).await?;
    said(&cluster, "blocking", "libraries-differ", &["\"greetings\" is missing on shard"]).await?;
    cluster.finish()
}

#[tokio::test]
async fn under_the_first_releases_acl_file_all_works_as_before_and_doctor_names_what_is_not_checked() -> Result<()> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut cluster = secure.cluster(Server::Redis72, ATTACHE)?;
    cluster.defaults.redis.users =
        Some(secure.with_passwords(include_str!("../../fixtures/acl/v1-users.conf").into())?);
    cluster.resize(1, 1).await?;
    load_library(&cluster).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;

    cluster.resize(2, 2).await?;

    said(&cluster, "warning", "libraries-differ", &["+function|restore"]).await?;
    let doctor = cluster.attache(&["doctor", "--ignore", "few-primaries,libraries-differ"]).await?.success()?;
    for right in ["acl|users", "acl|list", "config|get", "function|list", "function|dump"] {
        assert!(doctor.contains(&format!("lacks +{right}")), "{doctor}");
    }
    ledger.verify().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_node_without_the_others_user_gets_no_slots_until_it_has_it() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let before = cluster.resize(2, 0).await?;
    run_on(&cluster, [0, 1], &["ACL", "SETUSER", "shop", "on", ">hunter2", "~*", "+@all"]).await?;
    cluster.configure("maxmemory-policy", "allkeys-lfu").await?;

    cluster.set_spec(3, 0).await?;
    let new = cluster.add_nodes(1).await?.start;

    let address = cluster[new].redis.addr().to_string();
    said(&cluster, "blocking", "nodes-differ", &[&address, "lacks the user \"shop\"", "when-unlike"]).await?;
    said(&cluster, "warning", "nodes-differ", &["maxmemory-policy is \"noeviction\" on index 2", &address.to_string()])
        .await?;
    throughout(Duration::from_secs(3), "no slot moves", async || {
        ensure!(cluster.shape().await?.slots_moved_since(&before) == 0);
        Ok(())
    })
    .await?;
    cluster[new].redis.run(&["ACL", "SETUSER", "shop", "on", ">another", "~*", "+@all"]).await?;
    cluster.converged().await?;
    said(&cluster, "warning", "nodes-differ", &["\"shop\" has other passwords", &address]).await?;
    let lines: Vec<String> = cluster[0].redis.call(&["ACL", "LIST"]).await?;
    let hash =
        lines.iter().flat_map(|line| line.split(' ')).find_map(|word| word.strip_prefix('#')).unwrap_or_default();
    let shown = cluster.status().await?.0.to_string() + &cluster[cluster.leader().await?].agent().log();
    assert!(!shown.contains("hunter2") && !shown.contains(hash), "{shown}");
    cluster.finish()
}

#[tokio::test]
async fn modules_and_indexes_are_compared_and_the_operator_can_go_on_without() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    let module = cluster.workspace().path().join("search.so");
    let mut compiler = process::command("cc");
    compiler
        .args(["-shared", "-fPIC", "-o"])
        .arg(&module)
        .arg(lab::servers::checkout().join("tests/e2e/fixtures/module.c"));
    process::run(compiler).await?.success()?;
    cluster.defaults.redis.extra.push(format!("loadmodule {}", module.display()));
    cluster.resize(2, 0).await?;
    cluster[0].redis.run(&["FT.CREATE", "books"]).await?;

    cluster.set_spec(3, 0).await?;
    cluster.add_node(|node| node.redis.extra.clear()).await?;

    said(&cluster, "blocking", "nodes-differ", &["lacks the module \"search\""]).await?;
    said(&cluster, "warning", "nodes-differ", &["index \"books\" is missing", &cluster[1].redis.addr().to_string()])
        .await?;
    cluster.set_spec_with(3, 0, "when-unlike: proceed").await?;
    cluster.converged().await?;
    cluster.finish()
}

#[tokio::test]
async fn a_rolling_update_that_drops_a_user_ends_with_replicas_and_without() -> Result<()> {
    let run = async |(primaries, replicas)| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.flags.set("--stop-timeout", "80s");
        cluster.defaults.redis.extra.push("user old on >secret ~* +@all".into());
        cluster.form_led_by(1, primaries, replicas).await?;
        let ledger = cluster.traffic(200, Workload::default()).await?;
        cluster.defaults.redis.extra.clear();

        for old in [1, 0] {
            cluster[old].stop().await?;
            let new = cluster.add_replacement(old).await?;
            cluster[new].agent().ready().await?;
        }

        assert_eq!(cluster.converged().await?.members(), [2, 3]);
        ledger.verify().await?;
        cluster.finish()
    };
    try_join_all([(1, 1), (2, 0)].map(run)).await.map(drop)
}
