//! `host-timeout`. Redis's own timeout outlasts every wait here, so each failover is attache's.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use lab::hosts::{Direction, Hosts, Placed};
use lab::nomad::Allocation;
use lab::redis::calls_in;
use lab::wait::PATIENCE;
use lab::{Access, PinnedClient, Signal, eventually, throughout};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::ATTACHE;

/// Several times the `host-timeout`.
const LONG_ENOUGH: Duration = Duration::from_secs(4);

async fn cluster_of(shards: usize) -> Result<(Hosts, Vec<Placed>)> {
    let mut hosts = Hosts::start(ATTACHE, 3).await?;
    let shards = hosts.form(shards, PATIENCE * 2, "1s").await?;
    Ok((hosts, shards))
}

async fn ask(node: &Allocation, words: &[&str]) -> Result<String> {
    Access::default().call(&node.addr, words).await
}

/// How often a node's writes have been held.
async fn holds(node: &Allocation) -> Result<u64> {
    Ok(calls_in(&ask(node, &["INFO", "commandstats"]).await?).remove("client|pause").unwrap_or(0))
}

/// Waits until a primary's writes are held, and shows that they stay so.
async fn are_held(primary: &Allocation, before: u64, client: &PinnedClient) -> Result<()> {
    eventually("the writes to be held", async || (holds(primary).await? > before + 1).then_some(()).context("no"))
        .await?;
    let acknowledged = client.seen().acknowledged;
    throughout(LONG_ENOUGH, "no write gets through", async || {
        ensure!(client.seen().acknowledged == acknowledged, "one did");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn both_primaries_of_a_host_that_loses_power_are_succeeded_without_consul() -> Result<()> {
    let (hosts, shards) = cluster_of(5).await?;
    let has_two = |host: &usize| shards.iter().filter(|shard| shard.host == *host).count() == 2;
    let host = (0..3).find(has_two).context("no host has two primaries")?;
    let (lost, others): (Vec<_>, Vec<_>) = shards.iter().partition(|shard| shard.host == host);
    let successors = try_join_all(lost.iter().map(|shard| shard.at_replica())).await?;
    let bystanders = try_join_all(others.iter().map(|shard| shard.at_primary())).await?;

    try_join_all(hosts.servers.iter().map(|server| server.freeze())).await?;
    hosts[host].power_off().await?;

    try_join_all(successors.iter().map(PinnedClient::progress)).await?;
    for bystander in &bystanders {
        assert_eq!(bystander.progress().await?.errors, 0);
    }
    for shard in lost {
        assert!(ask(&shard.replica, &["CLUSTER", "INFO"]).await?.contains("auth-ack_received"), "nobody elected it");
    }
    hosts.finish()
}

#[tokio::test]
async fn a_primary_that_is_cut_off_takes_no_writes_until_it_is_confirmed_or_demoted() -> Result<()> {
    let (hosts, shards) = cluster_of(3).await?;
    let shard = &shards[0];
    let (stranded, successor) = (shard.at_primary().await?, shard.at_replica().await?);
    let forbid = async |word| ask(&shard.replica, &["CONFIG", "SET", "cluster-replica-no-failover", word]).await;

    // With nobody to replace it, it goes on afterwards and has lost nothing.
    forbid("yes").await?;
    let before = holds(&shard.primary).await?;
    hosts.cut_off(shard.host, Direction::In).await?;
    are_held(&shard.primary, before, &stranded).await?;
    hosts[shard.host].mend().await?;
    let seen = stranded.progress().await?;
    assert!(ask(&shard.primary, &["GET", &stranded.key]).await?.parse::<u64>()? >= seen.acknowledged);
    assert_eq!((seen.errors, successor.seen().acknowledged), (0, 0));

    forbid("no").await?;
    hosts.spread(3).await?;
    let before = holds(&shard.primary).await?;
    hosts.cut_off(shard.host, Direction::Out).await?;
    are_held(&shard.primary, before, &stranded).await?;
    successor.progress().await?;
    let acknowledged = stranded.seen().acknowledged;
    hosts[shard.host].mend().await?;
    eventually("its client to be redirected", async || (stranded.seen().errors > 0).then_some(()).context("no"))
        .await?;
    assert_eq!(stranded.seen().acknowledged, acknowledged);

    drop((stranded, successor));
    hosts.job.converged_to(3, 3).await?;
    assert_eq!(hosts.elections_on_silence().await?, 1);
    hosts.finish()
}

#[tokio::test]
async fn a_replication_link_that_stands_still_after_a_cut_is_renewed_without_a_full_sync() -> Result<()> {
    let (hosts, shards) = cluster_of(3).await?;
    let Placed { primary, replica, .. } = &shards[0];
    let client = shards[0].at_primary().await?;
    let syncs = async |kind: &str| {
        let stats = ask(primary, &["INFO", "stats"]).await?;
        anyhow::Ok(stats.lines().find_map(|line| line.strip_prefix(kind)).context("it is not counted")?.parse::<u64>()?)
    };
    let (full, partial) = (syncs("sync_full:").await?, syncs("sync_partial_ok:").await?);

    // TCP tries again after about 13 s, and then not before 26 s.
    let host = hosts.host_of(replica)?;
    hosts.cut_off(host, Direction::Both).await?;
    throughout(Duration::from_secs(16), "the primary takes writes", async || client.progress().await.map(drop)).await?;
    hosts[host].mend().await?;

    eventually("a new link", async || (syncs("sync_partial_ok:").await? > partial).then_some(()).context("no")).await?;
    assert_eq!(syncs("sync_full:").await?, full);
    hosts.finish()
}

#[tokio::test]
async fn no_trouble_short_of_a_lost_host_fails_over_or_holds_a_write() -> Result<()> {
    const TEN_SECONDS: &str =
        "local start = redis.call('TIME')[1] while redis.call('TIME')[1] - start < 10 do end return 'done'";
    let (hosts, shards) = cluster_of(3).await?;
    let Placed { primary, replica, host, .. } = &shards[0];
    let activity = async || {
        let stood =
            async |node: &Allocation| anyhow::Ok(ask(node, &["CLUSTER", "INFO"]).await?.contains("auth-req_sent"));
        let both = async |shard: &Placed| anyhow::Ok((holds(&shard.primary).await?, stood(&shard.replica).await?));
        try_join_all(shards.iter().map(both)).await
    };
    let before = activity().await?;
    let stays_quiet = async |trouble: &str, span| {
        throughout(span, &format!("{trouble} changes nothing"), async || {
            ensure!(activity().await? == before, "{before:?} became {:?}", activity().await?);
            Ok(())
        })
        .await
    };

    ask(primary, &["EVAL", TEN_SECONDS, "0"]).await?;
    stays_quiet("a long script", Duration::ZERO).await?;

    primary.redis.signal(Signal::SIGSTOP)?;
    let knock = || timeout(Duration::from_secs(1), TcpStream::connect(primary.addr.to_string()));
    let queued = join_all((0..600).map(|_| knock())).await;
    assert!(knock().await.is_err(), "the frozen server's queue is not full");
    throughout(LONG_ENOUGH, "the replica of a frozen server stays one", async || {
        ensure!(ask(replica, &["INFO", "replication"]).await?.contains("role:slave"));
        Ok(())
    })
    .await?;
    drop(queued);
    primary.redis.signal(Signal::SIGCONT)?;
    stays_quiet("a frozen server", Duration::ZERO).await?;

    let agents = || shards.iter().flat_map(|shard| [shard.primary.agent, shard.replica.agent]);
    agents().try_for_each(|agent| agent.signal(Signal::SIGSTOP))?;
    stays_quiet("a starved agent", LONG_ENOUGH).await?;
    agents().try_for_each(|agent| agent.signal(Signal::SIGCONT))?;
    stays_quiet("an agent that was starved", LONG_ENOUGH).await?;

    hosts[*host].cut(Direction::Both, [&hosts[hosts.host_of(replica)?]]).await?;
    stays_quiet("one broken link", LONG_ENOUGH).await?;
    hosts[*host].mend().await?;

    hosts[*host].filter(1).await?;
    eventually("doctor to name the firewall", async || {
        let said = hosts.job.operator.attache(&["doctor"]).await?.text();
        ensure!(said.contains("host-timeout cannot judge") && said.contains(&hosts[*host].ip), "{said}");
        Ok(())
    })
    .await?;
    hosts[*host].mend().await?;

    primary.agent.kill()?;
    try_join_all(hosts.servers.iter().map(|server| server.freeze())).await?;
    stays_quiet("a dead agent while Consul is down", LONG_ENOUGH).await?;
    hosts.finish()
}
