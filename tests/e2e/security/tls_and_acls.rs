//! The set-up in example/: TLS-only Redis, mutual TLS, Consul at default-deny, and the shipped policy files.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use lab::secure::{Secure, example};
use lab::{
    Access, Cluster, Dataset, Disk, Host, KeyForm, Node, Pki, Redis, RedisConfig, Server, Workload, Workspace,
    eventually, password, process,
};

use crate::ATTACHE;
use crate::scenario::life_cycle;

async fn start(server: Server) -> Result<(Secure, Cluster)> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut cluster = secure.cluster(server, ATTACHE)?;
    cluster.defaults.flags.set("--log-level", "trace");
    Ok((secure, cluster))
}

#[tokio::test]
async fn the_policies_allow_the_life_cycle_on_redis_7_2() -> Result<()> {
    life_cycle_under_the_policies(Server::Redis72, "keys").await
}

#[tokio::test]
async fn the_policies_allow_atomic_migration_on_redis_8() -> Result<()> {
    life_cycle_under_the_policies(Server::Redis8, "atomic").await
}

#[tokio::test]
async fn the_policies_allow_atomic_migration_on_valkey_9() -> Result<()> {
    life_cycle_under_the_policies(Server::Valkey9, "atomic").await
}

async fn life_cycle_under_the_policies(server: Server, migration: &str) -> Result<()> {
    let (secure, mut cluster) = start(server).await?;
    cluster.defaults.flags.set("--migration", migration);

    life_cycle::run(&mut cluster).await?;

    assert_eq!(cluster.times_called("migrate").await? > 0, migration == "keys");
    for node in cluster.running() {
        let mut denials: Vec<Vec<String>> = cluster[node].redis.call(&["ACL", "LOG"]).await?;
        // These are optional, and left out of the policies because they show `masterauth` and the passwords' hashes.
        denials.retain(|denial| !denial.iter().any(|field| field == "config|get" || field == "acl|list"));
        assert!(denials.is_empty(), "node {node} denied {denials:?}");
    }
    assert_no_secret_is_shown(&secure, &cluster, &[]).await?;
    cluster.finish()
}

#[tokio::test]
async fn each_policy_allows_its_own_work_and_no_more() -> Result<()> {
    let (secure, mut cluster) = start(Server::Redis72).await?;
    cluster.add_nodes(2).await?;
    let scale = ["scale", "--primaries", "1", "--replicas", "1"];
    cluster.attache(&scale).await?.success()?;
    let shard = cluster.converged_to(1, 1).await?.shards.remove(0);

    let addr = cluster[shard.primary].redis.addr();
    let (app, agent) = (secure.access("app", &secure.passwords.app), secure.access("attache", &secure.passwords.agent));
    app.call::<()>(addr, &["SET", "key", "value"]).await?;
    // Between them, the common clients ask all of these before they send a command.
    for question in ["INFO", "NODES", "SHARDS", "SLOTS"] {
        app.call::<()>(addr, &["CLUSTER", question]).await?;
    }
    for (access, command) in [
        (&agent, &["GET", "key"][..]),
        (&agent, &["SET", "key", "other"]),
        (&agent, &["ACL", "LIST"]),
        (&agent, &["CONFIG", "SET", "appendonly", "no"]),
        (&app, &["CONFIG", "GET", "masterauth"]),
        (&app, &["CLUSTER", "FAILOVER"]),
        (&app, &["FLUSHALL"]),
        (&secure.access("replication", &secure.passwords.replication), &["SET", "key", "other"]),
    ] {
        let refusal = access.call::<()>(addr, command).await.expect_err("the command was allowed");
        assert!(format!("{refusal:#}").contains("no permissions"), "{refusal:#}");
    }
    assert!(cluster[shard.primary].redis.run(&["KEYS", "*"]).await.is_err());

    let replica = cluster[shard.replicas[0]].redis.addr().to_string();
    for command in [&["pause"][..], &["resume"], &["failover", &replica], &["wait"]] {
        cluster.attache(command).await?.success()?;
    }
    let reader = secure.create_token(&example("consul/reader.hcl")?).await?;
    for token in [&secure.token, &reader] {
        cluster.consul_flags.set("--consul-token-file", cluster.workspace().write("lesser-token", &token.secret)?);
        for command in ["status", "plan", "history", "wait"] {
            cluster.attache(&[command]).await?.success()?;
        }
        let refused = cluster.attache(&["scale", "--primaries", "2", "--replicas", "0"]).await?;
        assert!(refused.code == Some(1) && refused.stderr.contains("denied"), "{refused:?}");
    }
    cluster.finish()
}

#[tokio::test]
async fn the_default_user_cannot_log_in_and_yet_replays_transactions_and_scripts() -> Result<()> {
    let workspace = Workspace::new()?;
    let secure = Secure::start(&workspace, "dc1").await?;
    let (admin, app) = (secure.access("admin", &secure.passwords.admin), secure.access("app", &secure.passwords.app));
    for server in Server::ALL {
        let (access, users) = (admin.clone(), Some(secure.redis_conf(server)?));
        let config = RedisConfig { server, access, users, persistent: true, ..RedisConfig::default() };
        let mut node = Redis::start(&workspace, config).await?;
        node.run(&["CLUSTER", "ADDSLOTS", &lab::redis::slot_of(b"k").to_string()]).await?;
        node.run(&["CONFIG", "SET", "cluster-require-full-coverage", "no"]).await?;
        let mut writes = redis::pipe();
        writes.atomic().set("{k}1", 1).set("{k}2", 2);
        eventually("a transaction", async || Ok(writes.exec_async(&mut app.connect(node.addr()).await?).await?))
            .await?;
        let script = "redis.call('SET', KEYS[1], 3) redis.call('SET', KEYS[2], 4)";
        app.call::<()>(node.addr(), &["EVAL", script, "2", "{k}3", "{k}4"]).await?;

        node.stop().await?;
        node.restart(Disk::Kept).await?;

        assert_eq!(node.call::<usize>(&["DBSIZE"]).await?, 4, "{server} has lost keys");
        let anyone = Access { login: None, ..app.clone() };
        for (command, code) in [(&["DBSIZE"][..], "NOAUTH"), (&["AUTH", "default", ""], "WRONGPASS")] {
            let refusal = anyone.call::<()>(node.addr(), command).await.expect_err("the command was allowed");
            assert!(format!("{refusal:#}").contains(code), "{server}: {refusal:#}");
        }
    }
    workspace.finish();
    Ok(())
}

#[tokio::test]
async fn keys_are_read_as_pkcs1_pkcs8_and_sec1() -> Result<()> {
    let (secure, mut cluster) = start(Server::Redis72).await?;
    cluster.set_spec(1, 2).await?;

    for (form, label) in [(KeyForm::Pkcs1, "RSA "), (KeyForm::Pkcs8, ""), (KeyForm::Sec1, "EC ")] {
        let identity = secure.pki.issue_in(&format!("{form:?}"), form).await?;
        assert!(fs::read_to_string(&identity.key_file)?.starts_with(&format!("-----BEGIN {label}PRIVATE KEY")));
        cluster.add_node(|node| _ = node.flags.identity("consul", &identity).identity("redis", &identity)).await?;
    }

    cluster.converged().await?;
    for node in cluster.nodes() {
        node.agent().ready().await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn servers_are_known_by_a_dns_name_dialled_or_given() -> Result<()> {
    let (secure, mut cluster) = start(Server::Redis72).await?;
    cluster.defaults.redis.host = Host::Name;
    cluster.defaults.redis.access.tls = Some(secure.pki.issue_for("named", &["localhost"])?);
    let consul_by_name = format!("https://localhost:{}", cluster.consul.addr().port);
    cluster.set_spec(1, 1).await?;

    cluster.add_node(|node| _ = node.flags.set("--consul-addr", &consul_by_name)).await?;
    let by_ip = cluster.add_servers(1).await?.start;
    let port = cluster[by_ip].redis.addr().port;
    let flags = cluster[by_ip].flags.set("--redis-addr", format!("127.0.0.1:{port}"));
    flags.set("--advertise-addr", format!("localhost:{port}"));
    flags.set("--redis-tls-server-name", "localhost").set("--consul-tls-server-name", "localhost");
    cluster.start_agent(by_ip)?;

    cluster.converged().await?;
    for node in cluster.nodes() {
        node.agent().ready().await?;
    }
    cluster.finish()
}

#[tokio::test]
async fn the_standard_consul_variables_are_enough() -> Result<()> {
    let (secure, mut cluster) = start(Server::Redis72).await?;
    let flags = &mut cluster.defaults.flags;
    for flag in ["addr", "token-file", "ca-file", "cert-file", "key-file"] {
        flags.unset(&format!("--consul-{flag}"));
    }
    flags.env("CONSUL_HTTP_ADDR", secure.consul.addr().to_string()).env("CONSUL_HTTP_SSL", "true");
    flags.env("CONSUL_CACERT", &secure.identity.ca_file).env("CONSUL_TLS_SERVER_NAME", "localhost");
    flags.env("CONSUL_CLIENT_CERT", &secure.identity.cert_file).env("CONSUL_CLIENT_KEY", &secure.identity.key_file);
    let token_file = secure.write_token(&secure.token)?;
    cluster.set_spec(1, 1).await?;

    cluster.add_node(|node| _ = node.flags.env("CONSUL_HTTP_TOKEN", &secure.token.secret)).await?;
    cluster.add_node(|node| _ = node.flags.env("CONSUL_HTTP_TOKEN_FILE", &token_file)).await?;

    cluster.converged().await?;
    assert_no_secret_is_shown(&secure, &cluster, &[]).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_rotated_password_and_token_are_used_without_a_restart() -> Result<()> {
    // The oldest server, whose ACLs differ the most, moves slots under the policies here.
    let (secure, mut cluster) = start(Server::Redis62).await?;
    cluster.resize(1, 1).await?;
    let ledger = cluster.traffic(200, Workload::default()).await?;
    let (password, token) = (password()?, secure.create_token(&example("consul/agent.hcl")?).await?);

    run_everywhere(&cluster, &["ACL", "SETUSER", "attache", &format!(">{password}")]).await?;
    secure.write_password(&password)?;
    secure.write_token(&token)?;
    run_everywhere(&cluster, &["ACL", "SETUSER", "attache", &format!("<{}", secure.passwords.agent)]).await?;
    run_everywhere(&cluster, &["CLIENT", "KILL", "USER", "attache"]).await?;
    secure.revoke(&secure.token).await?;

    // MIGRATE carries the password from one node to the other, so this needs it in one more place.
    cluster.resize(2, 0).await?;
    for node in cluster.nodes() {
        node.agent().ready().await?;
    }
    ledger.verify().await?;
    assert_no_secret_is_shown(&secure, &cluster, &[&password, &token.secret]).await?;
    cluster.finish()
}

#[tokio::test]
async fn rotated_certificates_are_used_without_a_restart() -> Result<()> {
    let (secure, mut cluster) = start(Server::Redis72).await?;
    cluster.resize(1, 0).await?;
    let expiry = async || anyhow::Ok(cluster[0].agent().status().await?["certificate_expiry"].as_u64());
    let valid_until = expiry().await?.context("/status has no expiry")?;

    // The servers refuse each spoilt file, which proves that the agent has dropped the one before.
    secure.pki.issue_expired("attache")?;
    both_servers_refuse(&cluster).await?;
    eventually("the new expiry", async || expiry().await?.filter(|at| *at < valid_until).context("unchanged")).await?;
    secure.pki.issue("attache")?;
    all_is_well(&cluster).await?;

    let ours = fs::read_to_string(&secure.identity.ca_file)?;
    let next = fs::read_to_string(Pki::new(cluster.workspace())?.issue("unused")?.ca_file)?;
    cluster.workspace().write("attache-ca.pem", &next)?;
    both_servers_refuse(&cluster).await?;
    cluster.workspace().write("attache-ca.pem", next + &ours)?;
    all_is_well(&cluster).await?;

    cluster.consul.restart(Disk::Kept).await?;
    cluster.resize(1, 1).await?;
    cluster.finish()
}

async fn both_servers_refuse(cluster: &Cluster) -> Result<()> {
    run_everywhere(cluster, &["CLIENT", "KILL", "USER", "attache"]).await?;
    cluster[0].agent().condition("redis-tls").await?;
    cluster[0].agent().condition("consul-tls").await.map(drop)
}

async fn all_is_well(cluster: &Cluster) -> Result<()> {
    eventually("the agent to recover", async || {
        let status = cluster[0].agent().status().await?;
        ensure!(status.conditions().iter().all(|condition| condition.severity == "warning"), "{status}");
        cluster[0].agent().ok("/ready").await.map(drop)
    })
    .await
}

async fn run_everywhere(cluster: &Cluster, command: &[&str]) -> Result<()> {
    for node in cluster.running() {
        cluster[node].redis.run(command).await?;
    }
    Ok(())
}

#[tokio::test]
async fn the_example_runs_the_shipped_job_on_nomad() -> Result<()> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut job = secure.job(Path::new(ATTACHE)).await?;

    job.resize(1, 1).await?;
    let dataset = Dataset::new(200);
    dataset.load(&mut job.client()).await?;
    job.resize(2, 0).await?;

    dataset.verify(&mut job.client()).await?;
    job.finish()
}

/// Looks in the agents' logs, arguments and routes, in attache's keys, and in what the commands print.
async fn assert_no_secret_is_shown(secure: &Secure, cluster: &Cluster, more: &[&str]) -> Result<()> {
    let mut shown = Vec::new();
    for agent in cluster.nodes().iter().map(Node::agent) {
        shown.push(agent.log());
        if agent.is_running() {
            let mut ps = process::command("ps");
            ps.args(["-ww", "-o", "args=", "-p", &agent.pid().to_string()]);
            shown.push(process::run(ps).await?.success()?);
            for route in ["/", "/status", "/metrics"] {
                shown.push(agent.ok(route).await?);
            }
        }
    }
    let keys = cluster.consul.json(&format!("kv/{}?keys", cluster.key(""))).await?;
    for key in serde_json::from_value::<Vec<String>>(keys)? {
        shown.extend(cluster.consul.get(&key).await?);
    }
    for command in ["status", "history", "doctor", "plan"] {
        shown.push(cluster.attache(&[command, "--json"]).await?.text());
    }

    let key = fs::read_to_string(&secure.identity.key_file)?;
    let sessions = cluster.consul.json("session/list").await?;
    let mut secrets = vec![&*secure.passwords.agent, &secure.token.secret, &secure.operator_token.secret];
    secrets.extend(more.iter().copied().chain(key.lines().nth(2)));
    secrets.extend(sessions.as_array().into_iter().flatten().filter_map(|session| session["ID"].as_str()));
    for line in shown.iter().flat_map(|text| text.lines()) {
        ensure!(!secrets.iter().any(|secret| line.contains(secret)), "a secret is shown: {line}");
    }
    Ok(())
}
