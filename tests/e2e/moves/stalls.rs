//! An atomic migration that hangs is told from one that is only slow.

use anyhow::Result;
use futures::future::try_join_all;
use lab::{Cluster, Server, Workload};

use crate::ATTACHE;

#[tokio::test]
async fn an_atomic_migration_that_hangs_is_named_cancelled_and_done_by_key() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.resize(1, 0).await?;
        let ledger = cluster.traffic(500, Workload::patient()).await?;
        // The source's child process sleeps for half an hour after its first key.
        cluster[0].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "1800000000"]).await?;

        cluster.resize(2, 0).await?;

        let history = cluster.attache(&["history"]).await?.success()?;
        assert!(history.contains("atomic migration made no progress"), "{history}");
        assert!(cluster[0].agent().log().contains("reason=stalled"));
        assert_ne!(cluster.times_called("restore-asking").await?, 0);
        ledger.verify().await?;
        cluster.finish()
    };
    try_join_all([Server::Redis8, Server::Valkey9].map(run)).await.map(drop)
}

#[tokio::test]
async fn a_slow_atomic_migration_is_left_to_finish() -> Result<()> {
    let run = async |server: Server| {
        let mut cluster = Cluster::new(ATTACHE).await?;
        cluster.defaults.redis.server = server;
        cluster.resize(1, 0).await?;
        lab::Dataset { keys: 560, value_size: 20_000 }.load(&mut cluster.client()).await?;
        // Fourteen seconds for the half that moves.
        cluster[0].redis.run(&["CONFIG", "SET", "rdb-key-save-delay", "50000"]).await?;

        cluster.resize(2, 0).await?;

        assert_eq!(cluster.times_called("restore-asking").await?, 0, "on {server}");
        cluster.finish()
    };
    try_join_all([Server::Redis8, Server::Valkey9].map(run)).await.map(drop)
}
