//! An agent and a server that do not speak the same way: a web server on a node's port, and an agent without TLS.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use lab::{Addr, Cluster, Login, Pki, eventually, eventually_within, throughout};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::ATTACHE;
use crate::scenario::conditions::condition_where;
use crate::scenario::waits::{A_WHILE, SOON, meanwhile, soon};

/// Calls every request bad, and keeps all that it is sent. Dropping it closes its port.
struct WebServer {
    heard: Arc<Mutex<Vec<u8>>>,
    _task: JoinSet<()>,
}

impl WebServer {
    async fn on(addr: &Addr) -> Result<Self> {
        let (listener, heard) = (TcpListener::bind(addr.to_string()).await?, Arc::<Mutex<Vec<u8>>>::default());
        let (mut task, log) = (JoinSet::new(), heard.clone());
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let log = log.clone();
                connections.spawn(async move {
                    let mut buffer = [0; 4_096];
                    while let Ok(length @ 1..) = client.read(&mut buffer).await {
                        log.lock().unwrap().extend(&buffer[..length]);
                        let _ = client.write_all(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n").await;
                        let _ = client.shutdown().await;
                    }
                });
            }
        });
        Ok(Self { heard, _task: task })
    }

    fn times_sent(&self, text: &str) -> usize {
        String::from_utf8_lossy(&self.heard.lock().unwrap()).matches(text).count()
    }
}

#[tokio::test]
async fn a_web_server_on_a_dead_nodes_port_is_never_sent_the_password() -> Result<()> {
    let (mut cluster, password) = (Cluster::new(ATTACHE).await?, lab::password()?);
    cluster.defaults.redis.access.login = Some(Login { user: "default".into(), password: password.clone() });
    cluster.form_led_by(0, 2, 1).await?;

    // A shard's only node dies with its agent, and a replica without.
    cluster[1].kill();
    cluster[2].redis.kill();
    let servers = [WebServer::on(cluster[1].redis.addr()).await?, WebServer::on(cluster[2].redis.addr()).await?];

    let is_secret = async || {
        let times = servers.each_ref().map(|server| server.times_sent(&password));
        ensure!(times == [0, 0], "the two were sent it {times:?} times");
        Ok(())
    };
    let missed = soon("the loss", condition_where(&cluster, &["slots-unavailable", "slots-lost"], |_| true));
    meanwhile(missed, "the password stays secret", is_secret).await?;
    throughout(Duration::from_secs(8), "the password stays secret", is_secret).await?;
    cluster.finish()
}

/// Redis may close or reset such a connection, so there are several runs.
#[tokio::test]
async fn a_leader_that_alone_lacks_the_tls_flags_yields_the_lock() -> Result<()> {
    try_join_all((0..4).map(|_| lead_without_tls())).await.map(drop)
}

async fn lead_without_tls() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.access.tls = Some(Pki::new(cluster.workspace())?.issue("redis")?);
    cluster.form_by_hand(1, 1).await?;
    cluster.set_spec(1, 1).await?;
    cluster[0].flags.unset("--redis-ca-file").unset("--redis-cert-file").unset("--redis-key-file");
    cluster.start_agent(0)?;
    eventually("the agent without TLS to lead", async || {
        ensure!(cluster[0].agent().log().contains("now the leader"), "it does not");
        Ok(())
    })
    .await?;

    cluster.start_agent(1)?;

    let other_leads = async || {
        ensure!(cluster[1].agent().status().await?["leader"] == true, "it does not");
        Ok(())
    };
    eventually_within(SOON, "the other agent to lead", other_leads).await?;
    throughout(A_WHILE, "the other agent leads", other_leads).await?;
    cluster.finish()
}
