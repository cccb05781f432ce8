//! The agents follow the users file.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use lab::{Cluster, Node, Server, Workload, eventually};

use super::{login, shipped_users, shown_behind, with_users};
use crate::scenario::conditions::said;

const SHOP: &str = "user shop on >SHOP_PASSWORD ~* +@read +ping\n";

fn write(cluster: &Cluster, users: &str, revision: usize) -> Result<()> {
    cluster.workspace().write("users.conf", format!("{users}\n# revision {revision}\n")).map(drop)
}

/// Fails unless every node takes this login, or every node refuses it.
async fn login_works(cluster: &Cluster, user: &str, password: &str, works: bool) -> Result<()> {
    for node in cluster.running() {
        let reply = login(user, password).connect(cluster[node].redis.addr()).await;
        ensure!(reply.is_ok() == works, "to {user}, node {node} says {reply:?}");
    }
    Ok(())
}

async fn users_of(cluster: &Cluster, node: usize) -> Result<Vec<String>> {
    let mut users: Vec<String> = cluster[node].redis.call(&["ACL", "LIST"]).await?;
    users.retain(|user| !user.starts_with("user attache-trial "));
    Ok(users)
}

/// Looks for every password and its hash in the agents' logs and routes, in Consul, and in what the commands print.
async fn no_password_is_shown(cluster: &Cluster) -> Result<()> {
    let mut shown = Vec::new();
    for agent in cluster.nodes().iter().map(Node::agent) {
        shown.extend([agent.log(), agent.ok("/").await?, agent.ok("/status").await?, agent.ok("/metrics").await?]);
    }
    for key in serde_json::from_value::<Vec<String>>(cluster.consul.json("kv/?keys").await?)? {
        shown.extend(cluster.consul.get(&key).await?);
    }
    for command in ["status", "history", "doctor"] {
        shown.push(cluster.attache(&[command]).await?.text());
    }
    let users = users_of(cluster, 0).await?.join(" ");
    let hashes = users.split(' ').filter_map(|rule| rule.strip_prefix('#')?.get(..8));
    let secrets: Vec<_> = hashes.chain(["_PASSWORD", "SECOND_HALF"]).collect();
    ensure!(secrets.len() > 6, "the node lists no hashes");
    for line in shown.iter().flat_map(|text| text.lines()) {
        ensure!(!secrets.iter().any(|secret| line.contains(secret)), "a secret is shown: {line}");
    }
    Ok(())
}

#[tokio::test]
async fn on_every_server_an_edit_reaches_every_node_and_only_a_removed_user_is_disconnected() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = with_users(server).await?;
        cluster.resize(1, 1).await?;
        let (users, addr) = (shipped_users()?, cluster[0].redis.addr());
        let mut app = login("app", "APP_PASSWORD").connect(addr).await?;

        write(&cluster, &(users.clone() + SHOP), 2)?;
        eventually("the new user", async || login_works(&cluster, "shop", "SHOP_PASSWORD", true).await).await?;
        let mut shop = login("shop", "SHOP_PASSWORD").connect(addr).await?;

        cluster[1].redis.run(&["ACL", "SETUSER", "app", "-get"]).await?;
        let event = eventually("the history to tell of it", async || {
            cluster.history().await?.into_iter().find(|event| event.kind == "configure").context("it does not")
        })
        .await?;
        assert!(event.what.contains(r#"the user "app" back"#), "{event:?}");

        cluster[1].redis.run(&["ACL", "SETUSER", "guest>GUEST_PASSWORD", "on"]).await?;
        eventually("that user to be deleted", async || {
            cluster.history().await?.into_iter().find(|event| event.what.contains("guest")).context("it is not")
        })
        .await?;

        write(&cluster, &users.replace(">APP_PASSWORD", ">NEXT_PASSWORD"), 3)?;
        eventually("the user to go", async || login_works(&cluster, "shop", "SHOP_PASSWORD", false).await).await?;
        login_works(&cluster, "app", "APP_PASSWORD", false).await?;
        login_works(&cluster, "app", "NEXT_PASSWORD", true).await?;
        assert!(redis::cmd("PING").exec_async(&mut shop).await.is_err());
        redis::cmd("PING").exec_async(&mut app).await?;
        no_password_is_shown(&cluster).await?;
        cluster.finish()
    };
    try_join_all(Server::ALL.map(run)).await.map(drop)
}

#[tokio::test]
async fn an_edit_that_is_broken_or_would_lock_attache_out_changes_nothing_and_is_named() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = with_users(server).await?;
        cluster.resize(1, 1).await?;
        let (users, before) = (shipped_users()? + SHOP, [users_of(&cluster, 0).await?, users_of(&cluster, 1).await?]);
        let without =
            |start: &str| users.lines().filter(|line| !line.starts_with(start)).collect::<Vec<_>>().join("\n");
        let edits = [
            (users.replace("SHOP_PASSWORD", "SHOP_PASSWORD SECOND_HALF"), "Redis refuses rule 3"),
            (users.replace(">SHOP_PASSWORD", "\">SHOP_PASSWORD"), "quote"),
            (users.replace("user admin", "usr admin"), "neither about a user"),
            (users.replace("shop on >SHOP", "shop>SHOP"), "as if a space were missing"),
            (users.clone() + SHOP, "the second for the user"),
            (without("user attache "), r#"log in as the user "attache""#),
            (users.replace("attache-config on", "attache-config off"), r#"log in as the user "attache-config""#),
            (users.replace("~* +info +cluster +migrate", "~* +info +migrate"), "could no longer run CLUSTER"),
            (users.replace("masterauth REPLICATION", "masterauth OTHER"), "the replicas could no longer log in"),
            (users.replace("+ping +psync", "+ping"), "could no longer run PSYNC"),
            (without("user default"), "lets anyone in"),
        ];
        for (revision, (edit, cause)) in (2..).zip(edits) {
            write(&cluster, &edit, revision)?;
            let nodes = [0, 1].map(|node| cluster[node].redis.addr().to_string());
            said(&cluster, "warning", "users-invalid", &[cause, &nodes[0], &nodes[1]]).await?;
            assert_eq!([users_of(&cluster, 0).await?, users_of(&cluster, 1).await?], before);
        }
        cluster[1].agent().kill();
        cluster.end_session(1).await?;
        cluster.start_agent(1)?;
        cluster[1].agent().ready().await?;
        eventually("them to be shown", async || shown_behind(&cluster, "users", 2).await).await?;
        no_password_is_shown(&cluster).await?;

        write(&cluster, &users, 20)?;
        eventually("the mended file", async || login_works(&cluster, "shop", "SHOP_PASSWORD", true).await).await?;
        eventually("none to be shown", async || shown_behind(&cluster, "users", 0).await).await?;
        cluster.finish()
    };
    try_join_all([Server::Redis62, Server::Valkey9].map(run)).await.map(drop)
}

#[tokio::test]
async fn passwords_that_are_simply_replaced_keep_working_while_one_node_lags() -> Result<()> {
    let mut cluster = with_users(Server::Redis72).await?;
    cluster.set_spec(1, 1).await?;
    cluster.add_node(|_| {}).await?;
    let files = |cluster: &Cluster, users: &str, password: &str| {
        let workspace = cluster.workspace();
        anyhow::Ok((workspace.write("late-users.conf", users)?, workspace.write("late-password", password)?))
    };
    let (users, password) = files(&cluster, &(shipped_users()? + "# revision 1\n"), "AGENT_PASSWORD")?;
    cluster
        .add_node(|node| _ = node.flags.set("--redis-users-file", users).set("--redis-password-file", password))
        .await?;
    cluster.converged().await?;
    let ledger = cluster.traffic(200, Workload::patient()).await?;

    let replaced = ["AGENT", "CONFIG", "REPLICATION"].into_iter().fold(shipped_users()?, |users, user| {
        users.replace(&format!("{user}_PASSWORD"), &format!("NEXT_{user}_PASSWORD"))
    });
    write(&cluster, &replaced, 2)?;
    cluster.workspace().write("password", "NEXT_AGENT_PASSWORD")?;
    said(&cluster, "warning", "node-behind", &["the latest users", &cluster[1].redis.addr().to_string()]).await?;
    let cut_connections = async |cluster: &Cluster| {
        for node in cluster.running() {
            for user in ["attache", "attache-config", "replication"] {
                cluster[node].redis.run(&["CLIENT", "KILL", "USER", user]).await?;
            }
        }
        cluster.converged().await
    };
    let replica = cut_connections(&cluster).await?.shards[0].replicas[0];
    cluster.fail_over_to(replica).await?.success()?;
    cluster.converged().await?;

    files(&cluster, &(replaced + "# revision 2\n"), "NEXT_AGENT_PASSWORD")?;
    for (user, old) in [("attache", "AGENT_PASSWORD"), ("replication", "REPLICATION_PASSWORD")] {
        eventually("the old password to go", async || login_works(&cluster, user, old, false).await).await?;
    }
    cut_connections(&cluster).await?;
    cluster.resize(2, 0).await?;
    ledger.verify().await?;
    no_password_is_shown(&cluster).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_password_that_no_node_takes_is_named_while_the_old_connections_still_work() -> Result<()> {
    let mut cluster = with_users(Server::Redis72).await?;
    let shard = cluster.resize(1, 1).await?.shards.remove(0);

    cluster.workspace().write("password", "WRONG_PASSWORD")?;
    said(&cluster, "blocking", "redis-auth", &["is refused by", "rotate attache"]).await?;

    assert!(!cluster.attache(&["status"]).await?.stdout.contains("outage"));
    cluster[shard.primary].stop().await?;
    assert_eq!(cluster.shape().await?.primaries(), shard.replicas);
    cluster.finish()
}
