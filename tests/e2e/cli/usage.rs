//! Usage, variables, pipes and terminals.

use std::process::Command;

use anyhow::{Result, ensure};
use lab::process::{self, run};
use lab::secure::Secure;
use lab::{Cluster, Server, Workspace, eventually};

use super::{assert_has, done, fails};
use crate::ATTACHE;

#[tokio::test]
async fn a_mistyped_cluster_name_lists_those_that_exist_and_writes_nothing() -> Result<()> {
    let cluster = Cluster::new(ATTACHE).await?;
    for key in ["service/accounts/scaling", "service/caches/scaling", "service/web/config"] {
        cluster.consul.put(key, "primary-count: 1\nreplica-count: 0").await?;
    }
    let commands = ["status", "status --watch", "plan", "doctor", "history", "pause", "resume", "failover 0"];
    for command in commands.into_iter().chain(["recover --accept-data-loss", "wait --for drained --timeout 6s"]) {
        let error = fails(&cluster, 1, &command.split(' ').collect::<Vec<_>>()).await?;
        assert!(error.contains("no cluster \"cache\"") && error.ends_with(": caches, accounts"), "{error}");
    }
    assert!(cluster.consul.json("kv/service/cache/?keys").await?.is_null());
    cluster.finish()
}

#[tokio::test]
async fn bad_usage_exits_with_2_and_an_absent_consul_with_1() -> Result<()> {
    let cluster = Cluster::new(ATTACHE).await?;
    for command in [
        "scale --primaries 0 --replicas 1",
        "scale --primaries 3",
        "scale --primaries 600 --replicas 600",
        "plan --primaries 3",
        "wait --stable 1h",
        "wait --timeout soon",
        "failover xyz",
        "doctor --ignore memroy",
        "recover",
    ] {
        fails(&cluster, 2, &command.split(' ').collect::<Vec<_>>()).await?;
    }
    cluster.consul.kill();
    assert_has(&fails(&cluster, 1, &["status"]).await?, &[&cluster.consul.url(), "cannot be reached", "--consul-addr"]);
    cluster.finish()
}

#[tokio::test]
async fn consuls_own_variables_are_enough_and_a_denied_key_is_not_taken_for_a_missing_one() -> Result<()> {
    let workspace = Workspace::new()?;
    let secure = Secure::start(&workspace, "dc1").await?;
    let attache = |line: &str, token: &str| {
        let mut command = process::command(ATTACHE);
        command.args(line.split(' ')).env("ATTACHE_CLUSTER", "cache");
        command.envs(["ATTACHE_CONSUL_ADDR", "ATTACHE_TIMEOUT", "CONSUL_HTTP_TOKEN_FILE"].map(|name| (name, "")));
        command.env("CONSUL_HTTP_ADDR", secure.consul.addr().to_string()).env("CONSUL_HTTP_SSL", "true");
        command.env("CONSUL_CACERT", &secure.identity.ca_file).env("CONSUL_TLS_SERVER_NAME", "localhost");
        command
            .env("CONSUL_CLIENT_CERT", &secure.identity.cert_file)
            .env("CONSUL_CLIENT_KEY", &secure.identity.key_file);
        command.env("CONSUL_HTTP_TOKEN", token);
        command
    };
    let token = &secure.operator_token.secret;
    run(attache("scale --primaries 1 --replicas 0", token)).await?.success()?;
    run(attache("wait --for drained", token)).await?.success()?;

    let blinkered = secure.create_token(r#"key "service/cache/scaling" { policy = "read" }"#).await?;
    let wait = run(attache("wait --for drained --timeout 6s", &blinkered.secret)).await?;
    assert!(wait.code == Some(1) && wait.stderr.contains("denied access"), "{}", wait.text());

    let mut help = attache("status --help", token);
    help.env("ATTACHE_CONSUL_TOKEN", token).env("ATTACHE_CONSUL_ADDR", format!("https://me:{token}@127.0.0.1:1"));
    assert!(!run(help).await?.success()?.contains(token));
    workspace.finish();
    Ok(())
}

#[tokio::test]
async fn no_command_overwrites_a_value_that_it_cannot_read() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 1).await?;
    for (key, value, command) in [
        ("attache/request", r#"{"version": 2}"#, "failover 0"),
        ("attache/paused", "\0", "pause"),
        ("attache/paused", r#"{"version": 2}"#, "resume"),
        ("scaling", "- [", "scale --primaries 1 --replicas 1"),
    ] {
        let key = cluster.key(key);
        cluster.consul.put(&key, value).await?;
        assert_has(&fails(&cluster, 1, &command.split(' ').collect::<Vec<_>>()).await?, &[&key, "left as it is"]);
        assert_eq!(cluster.consul.get(&key).await?.as_deref(), Some(value));
    }
    cluster.finish()
}

#[tokio::test]
async fn output_suits_a_terminal_a_pipe_and_a_pipe_that_is_closed() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Redis8;
    cluster.resize(1, 0).await?;
    cluster.load(2_000).await?;

    for (line, code) in [("status", 0), ("status --watch", 0), ("history --json", 0), ("plan", 0), ("doctor", 1)] {
        let command = cluster.command(&line.split(' ').collect::<Vec<_>>());
        assert_eq!(into_a_closed_pipe(command).await?, Some(code), "{line}");
    }
    for shell in ["bash", "zsh", "fish"] {
        let completions = || {
            let mut command = process::command(ATTACHE);
            command.args(["completions", shell]);
            command
        };
        assert_has(&run(completions()).await?.success()?, &["failover", "accept-data-loss"]);
        assert_eq!(into_a_closed_pipe(completions()).await?, Some(0));
    }

    cluster.set_spec_with(2, 0, "max-keys-per-second: 20").await?;
    cluster.add_nodes(1).await?;
    eventually("a progress bar", async || {
        let text = on_a_terminal(&cluster, "wait --timeout 2s", "").await?;
        ensure!(["█", "%", "of 8,192 slots"].iter().all(|part| text.contains(part)), "{text:?}");
        Ok(())
    })
    .await?;
    cluster.set_spec(2, 0).await?;
    assert_has(&on_a_terminal(&cluster, "wait", "").await?, &["cache is converged"]);

    done(&cluster, &["pause", "--reason", "\x1b[2Jgone\nline"]).await?;
    assert_has(&on_a_terminal(&cluster, "status", "").await?, &["\x1b[33mcache: paused"]);
    for text in [on_a_terminal(&cluster, "status", "1").await?, done(&cluster, &["status"]).await?] {
        assert!(!text.contains('\x1b') && text.contains(r"[2Jgone\nline"), "{text:?}");
    }
    cluster.finish()
}

async fn into_a_closed_pipe(mut command: Command) -> Result<Option<i32>> {
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    command.stdout(writer.try_clone()?).stderr(writer);
    let mut child = tokio::process::Command::from(command).kill_on_drop(true).spawn()?;
    Ok(tokio::time::timeout(lab::wait::PATIENCE, child.wait()).await??.code())
}

async fn on_a_terminal(cluster: &Cluster, name: &str, no_color: &str) -> Result<String> {
    let mut command = process::command("script");
    command.args(["-qc", &format!(r#"stty cols 120 rows 40; "$PROGRAM" {name} --cluster cache"#), "/dev/null"]);
    command.envs([("PROGRAM", ATTACHE), ("SHELL", "/bin/sh"), ("TERM", "xterm"), ("NO_COLOR", no_color)]);
    command.env("ATTACHE_CONSUL_ADDR", cluster.consul.url()).env("ATTACHE_TIMEOUT", "80s");
    Ok(run(command).await?.text())
}
