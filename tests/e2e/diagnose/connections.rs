//! No silent wait: each thing that can hold an agent up is told from the others, with its place and its remedy.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use lab::secure::{Secure, example};
use lab::{Cluster, Consul, ConsulConfig, Flags, Identity, Pki, Server, Workspace, eventually, throughout};

use crate::ATTACHE;
use crate::scenario::conditions::said;

/// What an agent says, rightly, when the servers get too little of a busy machine.
const TOO_SLOW: &str = "no answer in time";

/// One mistake in an agent's settings, and what must be said about it.
struct Case {
    flags: Flags,
    reason: &'static str,
    /// Parts of the message.
    message: Vec<String>,
    /// A part of the remedy.
    remedy: &'static str,
}

fn case(reason: &'static str, message: &[&str], remedy: &'static str, spoil: impl FnOnce(&mut Flags)) -> Case {
    let mut flags = Flags::default();
    spoil(&mut flags);
    Case { flags, reason, message: message.iter().map(ToString::to_string).collect(), remedy }
}

/// The secure set-up with one Redis, which has no agent yet.
async fn start() -> Result<(Secure, Cluster)> {
    let secure = Secure::start(&Workspace::new()?, "dc1").await?;
    let mut cluster = secure.cluster(Server::Redis72, ATTACHE)?;
    cluster.add_servers(1).await?;
    Ok((secure, cluster))
}

/// Starts an agent with each mistake in turn. It would retry only after an hour, so its first attempt must tell.
async fn assert_told_apart(cluster: &mut Cluster, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    for Case { flags, reason, message, remedy } in cases {
        let earlier = cluster[0].agent.as_ref().map_or(0, |agent| agent.log().len());
        cluster[0].flags = cluster.defaults.flags.clone();
        cluster[0].flags.set("--retry-initial", "1h").set("--retry-max", "1h").extend(&flags);
        let started = Instant::now();
        cluster.start_agent(0)?;

        let says_all = |text: &str| message.iter().all(|part| text.contains(part)) && text.contains(remedy);
        let about_access = |reason: &str| ["consul-", "redis-", "spec-"].iter().any(|kind| reason.starts_with(kind));
        eventually(&format!("{reason} with {message:?} and {remedy:?}"), async || {
            let conditions = cluster[0].agent().status().await?.conditions();
            if conditions.iter().any(|found| found.message.contains(TOO_SLOW)) {
                cluster.start_agent(0)?;
                bail!("the machine is too busy for a first attempt to succeed");
            }
            let told = conditions.iter().any(|found| found.reason == reason && says_all(&found.to_string()));
            ensure!(told, "/status has {conditions:#?}");
            ensure!(cluster[0].agent().log()[earlier..].lines().any(says_all), "it is not in the log");
            // The roster may hold the entry of the case before until its session expires.
            for other in conditions {
                ensure!(other.reason == reason || !about_access(&other.reason), "besides {reason}, it says: {other}");
            }
            Ok(())
        })
        .await?;
        println!("{reason} {message:?}: told after {:.2?}", started.elapsed());

        cluster[0].agent().ok("/live").await?;
        cluster[0].agent().stop().await?;
    }
    Ok(())
}

/// Certificates that a server refuses, and settings with which the agent refuses the server's.
fn bad_certificates(secure: &Secure, server: &str, addr: &str, reason: &'static str) -> Result<[Case; 6]> {
    let ours = &secure.identity;
    let stranger = Pki::new(secure.consul.workspace())?.issue("stranger")?;
    let other_key = secure.pki.issue("other")?.key_file;
    let missing = secure.consul.workspace().path().join("missing.pem");
    let with = |identity: Identity, cause: &str| {
        case(reason, &[addr, cause], "certificate", |flags| _ = flags.identity(server, &identity))
    };
    Ok([
        with(Identity { ca_file: stranger.ca_file.clone(), ..ours.clone() }, "not signed by"),
        with(Identity { ca_file: ours.ca_file.clone(), ..stranger }, "refused our certificate"),
        with(secure.pki.issue_expired("expired")?, "refused our certificate"),
        with(Identity { key_file: other_key, ..ours.clone() }, "other-key.pem"),
        with(Identity { cert_file: missing, ..ours.clone() }, "missing.pem"),
        case(reason, &[addr, "elsewhere.test"], "certificate", |flags| {
            flags.set(&format!("--{server}-tls-server-name"), "elsewhere.test");
        }),
    ])
}

#[tokio::test]
async fn every_fault_on_the_way_to_the_spec_is_told_apart() -> Result<()> {
    let (secure, mut cluster) = start().await?;
    let (key, url, addr) = (cluster.key("scaling"), cluster.consul.url(), cluster.consul.addr().to_string());
    assert_told_apart(&mut cluster, [case("spec-missing", &[&key], "attache scale", |_| ())]).await?;
    cluster.set_spec(1, 0).await?;

    let denied = async |rules: String, message: &[&str]| {
        let name = cluster.workspace().next_name("token");
        let file = cluster.workspace().write(&name, secure.create_token(&rules).await?.secret)?;
        anyhow::Ok(case("consul-denied", message, "policy", |flags| _ = flags.set("--consul-token-file", file)))
    };
    let policy = example("consul/agent.hcl")?;
    let unknown = cluster.workspace().write("unknown-token", lab::password()?)?;
    let missing = cluster.workspace().path().join("missing-token");
    let mut cases = vec![
        denied(format!("{policy}\nkey {key:?} {{ policy = \"deny\" }}"), &[&url, &key]).await?,
        denied(policy.replace("session_prefix", "node_prefix"), &[&url, "sessions"]).await?,
        denied(policy.replace("cache/attache/", "other/attache/"), &[&url, &cluster.key("attache/")]).await?,
        case("consul-denied", &[&url, "ACL not found"], "token", |flags| _ = flags.set("--consul-token-file", unknown)),
        case("consul-denied", &["missing-token"], "token", |flags| _ = flags.set("--consul-token-file", missing)),
        case("consul-datacenter", &[&url, "dc9"], "--consul-datacenter", |flags| {
            flags.set("--consul-datacenter", "dc9");
        }),
        case("consul-tls", &[&addr, "HTTPS"], "--consul-addr", |flags| {
            flags.set("--consul-addr", format!("http://{addr}"));
            flags.unset("--consul-ca-file").unset("--consul-cert-file").unset("--consul-key-file");
        }),
    ];
    cases.extend(bad_certificates(&secure, "consul", &url, "consul-tls")?);

    assert_told_apart(&mut cluster, cases).await?;
    cluster.finish()
}

#[tokio::test]
async fn every_fault_on_the_way_to_redis_is_told_apart() -> Result<()> {
    let (secure, mut cluster) = start().await?;
    cluster.set_spec(1, 0).await?;
    let addr = cluster[0].redis.addr().to_string();
    let (wrong, missing) = (cluster.workspace().write("wrong", "not-it")?, cluster.workspace().path().join("missing"));
    let login = |message: &str, file| {
        case("redis-auth", &[&addr, message], "--redis-password-file", |flags| {
            flags.set("--redis-password-file", file);
        })
    };
    let mut cases = vec![
        login("invalid username-password", wrong),
        login("missing", missing),
        case("redis-auth", &[&addr, "Authentication required"], "--redis-password-file", |flags| {
            flags.unset("--redis-username").unset("--redis-password-file");
        }),
        case("redis-unreachable", &[&addr], "--redis-ca-file", |flags| {
            flags.unset("--redis-ca-file").unset("--redis-cert-file").unset("--redis-key-file");
        }),
    ];
    cases.extend(bad_certificates(&secure, "redis", &addr, "redis-tls")?);
    assert_told_apart(&mut cluster, cases).await?;

    // The first is needed at once; the others only on the day of a failover or a move.
    for (rule, named) in [("info", "info"), ("cluster|failover", "FAILOVER"), ("restore-asking", "RESTORE-ASKING")] {
        cluster[0].redis.run(&["ACL", "SETUSER", "attache", &format!("-{rule}")]).await?;
        assert_told_apart(&mut cluster, [case("redis-permission", &[&addr, named], "Grant", |_| ())]).await?;
        cluster[0].redis.run(&["ACL", "SETUSER", "attache", &format!("+{rule}")]).await?;
    }
    cluster[0].redis.config.extra.push("rename-command MIGRATE \"\"".into());
    cluster[0].redis.restart(lab::Disk::Wiped).await?;
    assert_told_apart(&mut cluster, [case("redis-permission", &[&addr, "MIGRATE"], "rename", |_| ())]).await?;
    cluster.finish()
}

#[tokio::test]
async fn the_spec_timeout_ends_a_wait_for_the_first_spec_with_its_cause() -> Result<()> {
    let (secure, mut cluster) = start().await?;
    cluster[0].flags.set("--spec-timeout", "5s");
    let key = cluster.key("scaling");

    exits_with(&mut cluster, &[&key, "does not exist"]).await?;
    cluster.consul.put(&key, "primary_count: 1").await?;
    exits_with(&mut cluster, &[&key, "did you mean"]).await?;
    secure.write_token(&secure.create_token("").await?)?;
    exits_with(&mut cluster, &[&key, "denied"]).await?;

    secure.write_token(&secure.token)?;
    cluster.set_spec(1, 0).await?;
    cluster.start_agent(0)?;
    cluster[0].agent().ready().await?;
    cluster.consul.kill();
    let stays = async || cluster[0].agent().ok("/ready").await.map(drop);
    throughout(Duration::from_secs(5), "an agent that had a spec stays", stays).await?;

    exits_with(&mut cluster, &["cannot be reached"]).await?;
    cluster.finish()
}

async fn exits_with(cluster: &mut Cluster, cause: &[&str]) -> Result<()> {
    cluster.start_agent(0)?;
    assert_eq!(cluster[0].agent().exited().await?.code(), Some(1));
    let log = cluster[0].agent().log();
    let last = log.lines().last().unwrap_or_default();
    ensure!(cause.iter().all(|part| last.contains(part)), "the last line is: {last}");
    Ok(())
}

#[tokio::test]
async fn a_consul_that_allows_no_session_of_ten_seconds_is_named() -> Result<()> {
    let config =
        ConsulConfig { extra: Some(serde_json::json!({ "session_ttl_min": "30s" })), ..ConsulConfig::default() };
    let consul = Consul::new(&Workspace::new()?, config)?;
    consul.start().await?;
    let mut cluster = Cluster::on(consul, "cache", ATTACHE);
    cluster.add_nodes(1).await?;

    eventually("the agent to name the setting", async || {
        let condition = cluster[0].agent().condition("consul-unreachable").await?;
        ensure!(condition.message.contains("its session_ttl_min is higher"), "{condition}");
        ensure!(condition.remedy.contains("session_ttl_min to 10s"), "{condition}");
        Ok(())
    })
    .await?;
    cluster.finish()
}

#[tokio::test]
async fn a_newcomer_whose_bus_cannot_be_reached_is_named() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let nowhere = lab::ports::one()?;

    cluster.set_spec(2, 1).await?;
    let new = cluster.add_node(|node| node.redis.extra.push(format!("cluster-announce-bus-port {nowhere}"))).await?;

    said(&cluster, "blocking", "stalled", &["introduce", "bus ports"]).await?;
    cluster[new].redis.run(&["CONFIG", "SET", "cluster-announce-bus-port", "0"]).await?;
    cluster.converged().await?;
    cluster.finish()
}
