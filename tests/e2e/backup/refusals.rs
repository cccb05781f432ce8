//! What is refused before anything is written.

use std::fs;

use anyhow::Result;
use lab::{Cluster, Dataset, Redis, RedisConfig, Server};

use super::{assert_fails, back_up, flush, folder, key_count, listed, run};
use crate::ATTACHE;

/// The dump of a server that is in no cluster, after these commands.
async fn dump(cluster: &Cluster, server: Server, writes: &mut redis::Pipeline) -> Result<String> {
    let config = RedisConfig { server, extra: vec!["cluster-enabled no".into()], ..RedisConfig::default() };
    let plain = Redis::start(cluster.workspace(), config).await?;
    writes.cmd("SAVE").exec_async(&mut plain.connect().await?).await?;
    Ok(plain.folder().join("dump.rdb").display().to_string())
}

#[tokio::test]
async fn a_restore_that_cannot_end_well_writes_nothing() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let (dataset, folder) = (Dataset { keys: 1_000, value_size: 10_000 }, folder(&cluster));
    dataset.load(&mut cluster.client()).await?;
    let (backup, _) = back_up(&cluster, &folder, &[]).await?;
    let restore = async |from: &str| run(&cluster, &["restore", "--from", from]).await;
    assert_fails(&restore(&folder).await?, &["nothing was written", "holds 1,000 keys", "--replace"]);
    flush(&cluster).await?;

    cluster.configure("maxmemory", "5mb").await?;
    cluster.attache(&["wait", "--stable", "1s"]).await?.success()?;
    assert_fails(&restore(&folder).await?, &["too small", "maxmemory is 5.0 MiB"]);
    cluster.configure("maxmemory", "11mb").await?;
    let others =
        (0..1_000).map(|n| format!("other{n}")).map(|key| (key.clone(), redis::Cmd::set(key, vec![1_u8; 10_000])));
    cluster.client().pipeline(&others.collect::<Vec<_>>()).await?;
    assert_fails(&run(&cluster, &["restore", "--from", &folder, "--replace"]).await?, &["too small"]);
    flush(&cluster).await?;
    dataset.load(&mut cluster.client()).await?;
    run(&cluster, &["restore", "--from", &folder, "--replace"]).await?.success()?;
    flush(&cluster).await?;
    cluster.configure("maxmemory", "0").await?;

    let other_database =
        dump(&cluster, Server::Redis72, redis::pipe().set("a", 1).cmd("SELECT").arg(5).set("b", 1)).await?;
    assert_fails(&restore(&other_database).await?, &["database 5, which the cluster lacks"]);
    let newer = dump(&cluster, Server::Redis8, redis::pipe().set("a", 1)).await?;
    assert_fails(&restore(&newer).await?, &["RDB format version", "later --redis-server"]);
    let server = Server::Redis8.path()?.display().to_string();
    assert_fails(
        &run(&cluster, &["restore", "--from", &newer, "--redis-server", &server]).await?,
        &["too new", "Redis 7.2"],
    );
    assert_fails(
        &run(&cluster, &["restore", "--from", &folder, "--redis-server", "no-such-server"]).await?,
        &["cannot be run"],
    );
    let whole = fs::read(&other_database)?;
    for (name, bytes) in [("empty", &[][..]), ("text", b"SET a 1\n"), ("cut", &whole[..whole.len() - 12])] {
        let file = cluster.workspace().write(&format!("{name}.rdb"), bytes)?;
        assert_fails(&restore(&file.display().to_string()).await?, &[name, "cannot load it"]);
    }

    // The last file, so that the first would have been written by then.
    let file = backup.join("shard-B.rdb.zst");
    let good = fs::read(&file)?;
    let mut flipped = good.clone();
    flipped[good.len() / 2] ^= 1;
    for (bytes, is_listed_as_whole) in [(&flipped[..], true), (&good[..good.len() - 1], false)] {
        fs::write(&file, bytes)?;
        assert_fails(&restore(&folder).await?, &["shard-B.rdb.zst", "damaged"]);
        assert_eq!(listed(&cluster, &folder, &[]).await?.0 == Some(0), is_listed_as_whole);
        assert_eq!(listed(&cluster, &folder, &["--verify"]).await?.0, Some(1));
    }
    fs::write(&file, good)?;
    assert_eq!(key_count(&cluster).await?, 0);
    assert_eq!(cluster.consul.get(&cluster.key("attache/restore")).await?, None);

    let mut client = cluster.client();
    client.call::<()>(&["SET", &Dataset::key(0), "to be overwritten"]).await?;
    client.call::<()>(&["SET", "newer", "stays"]).await?;
    run(&cluster, &["restore", "--from", &folder, "--replace"]).await?.success()?;
    dataset.verify(&mut client).await?;
    assert_eq!(client.call::<String>(&["GET", "newer"]).await?, "stays");
    cluster.finish()
}
