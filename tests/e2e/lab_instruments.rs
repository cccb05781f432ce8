//! The lab's own instruments, with no agent: the other tests prove nothing unless these can detect a fault.

use anyhow::{Result, ensure};
use lab::{Access, Cluster, Disk, Host, Login, Pki, Proxy, Redis, Server, Workload, eventually};

use crate::ATTACHE;

/// In slot 3300.
const KEY_OF_THE_FIRST_SHARD: &str = "b";

#[tokio::test]
async fn the_ledger_follows_a_failover_and_notices_lost_keys() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.host = Host::Ipv6;
    let shape = cluster.form_by_hand(2, 2).await?;
    let data = cluster.load(1_000).await?;
    let ledger = cluster.ledger(Workload::confirmed());
    ledger.progress().await?;
    // The ledger's own clients may see no redirect: a failover disconnects those in WAIT, and they ask for a new map.
    let mut idle = cluster.client();
    idle.call::<bool>(&["EXISTS", KEY_OF_THE_FIRST_SHARD]).await?;

    cluster.fail_over_by_hand(shape.shards[0].replicas[0]).await?;
    idle.call::<bool>(&["EXISTS", KEY_OF_THE_FIRST_SHARD]).await?;
    assert_eq!(idle.redirects, 1);
    ledger.progress().await?;
    ledger.verify().await?;
    data.verify(&mut cluster.client()).await?;

    let ledger = cluster.ledger(Workload::confirmed());
    ledger.progress().await?;
    cluster[shape.shards[1].primary].redis.run(&["FLUSHALL"]).await?;
    assert!(ledger.verify_confirmed().await.is_err_and(|error| error.to_string().contains("lost a write")));
    assert!(data.verify(&mut cluster.client()).await.is_err());
    cluster.finish()
}

#[tokio::test]
async fn every_server_starts_with_tls_and_a_login_and_keeps_its_disk() -> Result<()> {
    let cluster = Cluster::new(ATTACHE).await?;
    let tls = Some(Pki::new(cluster.workspace())?.issue("redis")?);
    let access = Access { tls, login: Some(Login { user: "lab".into(), password: "secret".into() }) };
    for server in Server::ALL {
        let config = lab::RedisConfig { server, access: access.clone(), ..Default::default() };
        let mut redis = Redis::start(cluster.workspace(), config).await?;
        let id = redis.id().await?;
        assert!(Access::default().call::<()>(redis.addr(), &["PING"]).await.is_err());
        redis.restart_elsewhere(Disk::Kept).await?;
        assert_eq!(redis.id().await?, id);
        redis.restart(Disk::Wiped).await?;
        assert_ne!(redis.id().await?, id);
    }
    cluster.finish()
}

#[tokio::test]
async fn consul_goes_back_to_a_snapshot_and_loses_a_wiped_disk() -> Result<()> {
    let cluster = Cluster::new(ATTACHE).await?;
    let consul = &cluster.consul;
    consul.put("key", "old").await?;
    let snapshot = consul.snapshot().await?;
    consul.put("key", "new").await?;
    consul.restore(&snapshot).await?;
    consul.restart(Disk::Kept).await?;
    assert_eq!(consul.get("key").await?.as_deref(), Some("old"));
    consul.restart(Disk::Wiped).await?;
    assert_eq!(consul.get("key").await?, None);
    cluster.finish()
}

#[tokio::test]
async fn a_cut_proxy_closes_connections_until_it_is_mended() -> Result<()> {
    let workspace = lab::Workspace::new()?;
    let redis = Redis::start(&workspace, Default::default()).await?;
    let proxy = Proxy::start(redis.addr().clone()).await?;
    let ping = async || Access::default().call::<()>(proxy.addr(), &["PING"]).await;
    let _open = Access::default().connect(proxy.addr()).await?;
    ping().await?;

    proxy.cut();
    assert!(ping().await.is_err());
    eventually("the open connection to close", async || {
        ensure!(redis.info("clients").await?["connected_clients"] == "1");
        Ok(())
    })
    .await?;
    proxy.mend();
    ping().await?;
    workspace.finish();
    Ok(())
}
