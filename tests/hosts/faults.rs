//! The lab's own faults do what their names say, so that a test which survives one has shown something.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::hosts::{Direction, Hosts, Machine};
use lab::{Access, Addr, eventually};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::ATTACHE;

/// How long a silence is listened to.
const SILENCE: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
enum Answer {
    Accepted,
    Refused,
    None,
}

async fn knock(machine: &Machine, port: u16) -> Answer {
    match timeout(SILENCE, TcpStream::connect((machine.ip.as_str(), port))).await {
        Ok(Ok(_)) => Answer::Accepted,
        Ok(Err(_)) => Answer::Refused,
        Err(_) => Answer::None,
    }
}

/// Waits until a node hears the only other one, or has given up on it.
async fn until_link(from: &Addr, up: bool) -> Result<()> {
    eventually("the link to change", async || {
        let nodes: String = Access::default().call(from, &["CLUSTER", "NODES"]).await?;
        ensure!(nodes.contains("fail") != up, "{nodes}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_host_can_be_delayed_cut_frozen_and_powered_off() -> Result<()> {
    let mut hosts = Hosts::start(ATTACHE, 2).await?;
    hosts.job.variables.insert("redis_config", r#"["cluster-node-timeout 1000"]"#.into());
    hosts.job.resize(2, 0).await?;
    let node = async |host| anyhow::Ok(hosts.allocations_on(host).await?.pop().context("the host is empty")?.addr);
    let (near, far, machine) = (node(0).await?, node(1).await?, &hosts[1]);
    let ping = async || Access::default().call::<String>(&far, &["PING"]).await;
    assert_eq!((knock(machine, far.port).await, knock(machine, 1).await), (Answer::Accepted, Answer::Refused));

    // A lower bound, which no load on this machine can break: the handshake and the command each go there and back.
    let delay = Duration::from_millis(100);
    machine.delay(delay).await?;
    eventually("an answer", ping).await?;
    let start = Instant::now();
    ping().await?;
    assert!(start.elapsed() >= delay * 4, "the answer took {:?}", start.elapsed());
    machine.delay(Duration::ZERO).await?;

    for direction in [Direction::In, Direction::Out, Direction::Both] {
        machine.cut(direction, [&hosts[0]]).await?;
        until_link(&near, false).await?;
        ping().await?;
        machine.mend().await?;
        until_link(&near, true).await?;
    }

    machine.freeze().await?;
    assert_eq!(knock(machine, 1).await, Answer::Refused);
    assert!(timeout(SILENCE, ping()).await.is_err(), "a frozen Redis answered");
    machine.thaw().await?;
    ping().await?;

    machine.power_off().await?;
    assert_eq!((knock(machine, far.port).await, knock(machine, 1).await), (Answer::None, Answer::None));
    machine.power_on().await?;
    hosts.job.converged_to(2, 0).await?;
    hosts.finish()
}
