//! Files that attache did not write, as people have them.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use lab::{Cluster, Dataset, Output, Redis, RedisConfig, Server, eventually, process};

use super::{assert_fails, flush, key_count, run};
use crate::ATTACHE;

/// Runs a shell's command in a folder.
async fn sh(folder: &Path, command: &str) -> Result<()> {
    let mut shell = process::command("sh");
    shell.args(["-ec", command]).current_dir(folder);
    process::run(shell).await?.success().map(drop)
}

async fn plain(cluster: &Cluster, server: Server, more: &str) -> Result<Redis> {
    let extra = vec!["cluster-enabled no".into(), more.into()];
    Redis::start(cluster.workspace(), RedisConfig { server, persistent: true, extra, ..RedisConfig::default() }).await
}

/// A server with 150 keys, of which its dump and the start of its append-only file have 100.
async fn with_later_writes(cluster: &Cluster, server: Server) -> Result<Redis> {
    let (redis, dataset) = (plain(cluster, server, "").await?, Dataset::new(150));
    let mut connection = redis.connect().await?;
    let mut write = async |numbers: std::ops::Range<usize>| {
        let mut writes = redis::pipe();
        numbers.for_each(|number| _ = writes.set(Dataset::key(number), dataset.value(number)));
        writes.exec_async(&mut connection).await
    };
    write(0..100).await?;
    redis.run(&["SAVE"]).await?;
    redis.run(&["BGREWRITEAOF"]).await?;
    eventually("the rewrite to end", async || {
        ensure!(redis.info("persistence").await?["aof_rewrite_in_progress"] == "0");
        Ok(())
    })
    .await?;
    write(100..150).await?;
    Ok(redis)
}

async fn restore(cluster: &Cluster, from: &Path, more: &[&str]) -> Result<Output> {
    flush(cluster).await?;
    run(cluster, &[&["restore", "--from", &from.display().to_string()], more].concat()).await
}

/// Asserts that a restore brings just the first so many keys of the dataset, and gives what it said.
async fn assert_restores(cluster: &Cluster, from: &Path, keys: usize) -> Result<String> {
    let output = restore(cluster, from, &[]).await?;
    assert_eq!((output.code, key_count(cluster).await?), (Some(0), keys), "{}: {output:?}", from.display());
    Dataset::new(keys).verify(&mut cluster.client()).await.map(|()| output.text())
}

#[tokio::test]
async fn dumps_logs_and_folders_are_restored_whole_or_named_for_what_they_are() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(2, 0).await?;
    let (old, new) =
        (with_later_writes(&cluster, Server::Redis62).await?, with_later_writes(&cluster, Server::Redis72).await?);
    let (files, port) = (cluster.workspace().folder("files")?, new.addr().port);
    let (cli, from_old, from_new) = (Server::Redis72.cli()?, old.folder(), new.folder());
    let copies = format!(
        "cp {from_new:?}/dump.rdb DUMP.RDB; cp {from_old:?}/appendonly.aof renamed.bak; cp -R {from_new:?} zipped
         gzip -r zipped; gzip <DUMP.RDB >dump.rdb.gz; {cli:?} -p {port} --rdb - | gzip >piped
         mkdir only-a-dump several unfinished baseless; cp dump.rdb.gz only-a-dump/Dump.RDB.GZ
         cp DUMP.RDB only-a-dump/temp-7.rdb; touch only-a-dump/app.manifest
         cp DUMP.RDB several/a.rdb; cp DUMP.RDB several/b.rdb
         cp {from_new:?}/appendonlydir/*.*.*.* baseless; cp DUMP.RDB unfinished/shard-A.rdb.zst
         cp renamed.bak long.bak; printf '*3\\r\\n$3\\r\\nSET\\r\\n$4\\r\\nlong\\r\\n$100000\\r\\n%100000s\\r\\n' x >>long.bak
         mkdir upgraded; cp DUMP.RDB upgraded/appendonly.aof
         cp {from_new:?}/appendonlydir/*.2.incr.aof upgraded/appendonly.aof.1.incr.aof
         printf 'file appendonly.aof seq 1 type b\\nfile appendonly.aof.1.incr.aof seq 1 type i\\n' >upgraded/appendonly.aof.manifest
         head -c -20 renamed.bak >cut.aof; head -c -20 dump.rdb.gz >cut.gz; tar czf data.tgz DUMP.RDB"
    );
    sh(&files, &copies).await?;
    let dump = fs::read(files.join("DUMP.RDB"))?;
    let (head, tail) = dump.split_at(dump.len() / 2);
    fs::write(files.join("dump.rdb.ZST"), zstd::encode_all(&dump[..], 0)?)?;
    let (mut bzip2, mut lz4) = (bzip2::write::BzEncoder::new(Vec::new(), Default::default()), Vec::new());
    bzip2.write_all(&fs::read(files.join("dump.rdb.gz"))?)?;
    fs::write(files.join("twice.gz.bz2"), bzip2.finish()?)?;
    for half in [head, tail] {
        let mut frame = lz4_flex::frame::FrameEncoder::new(&mut lz4);
        frame.write_all(half)?;
        frame.finish()?;
    }
    fs::write(files.join("dump.lz4"), lz4)?;
    sh(&files, "xz <DUMP.RDB >dump.xz").await?;

    for name in ["DUMP.RDB", "dump.rdb.gz", "dump.rdb.ZST", "twice.gz.bz2", "dump.lz4", "dump.xz", "only-a-dump"] {
        assert_restores(&cluster, &files.join(name), 100).await?;
    }
    let log = from_new.join("appendonlydir");
    let base = log.join("appendonly.aof.2.base.rdb");
    let others = [from_old.join("appendonly.aof"), from_old, log.join("appendonly.aof.manifest"), base, log, from_new];
    for from in
        ["renamed.bak", "zipped", "piped", "upgraded/appendonly.aof"].map(|name| files.join(name)).iter().chain(&others)
    {
        assert_restores(&cluster, from, 150).await?;
    }
    // No command begins near its end.
    restore(&cluster, &files.join("long.bak"), &[]).await?.success()?;
    assert_eq!(key_count(&cluster).await?, 151);
    let said = assert_restores(&cluster, &files.join("cut.aof"), 149).await?;
    assert!(said.contains("ends in the middle of a command"), "{said}");
    for (name, what) in [
        ("data.tgz", "tar archive"),
        ("cut.gz", "damaged"),
        ("several", "a.rdb and b.rdb"),
        ("unfinished", "never finished"),
        ("baseless", "appendonly.aof.manifest is not beside it"),
        ("baseless/appendonly.aof.2.base.rdb", "only a part"),
    ] {
        assert_fails(&restore(&cluster, &files.join(name), &[]).await?, &[name, what]);
    }
    let server = Server::Redis62.path()?.display().to_string();
    let refused = restore(&cluster, &files.join("zipped"), &["--redis-server", &server]).await?;
    assert_fails(&refused, &["reads no append-only folder"]);

    // What `redis-cli --cluster backup` leaves, beside a file of a primary that has gone since an earlier run.
    cluster.load(200).await?;
    let node = cluster[0].redis.addr();
    let backup = format!("mkdir cli; {cli:?} --cluster backup {node} cli; cp DUMP.RDB cli/redis-node-gone-1-0.rdb");
    sh(&files, &backup).await?;
    assert_restores(&cluster, &files.join("cli"), 200).await?;
    sh(&files, &format!("rm cli/redis-node-*-{}-*.rdb", node.port)).await?;
    assert_fails(&restore(&cluster, &files.join("cli"), &[]).await?, &["lacks redis-node-", "8192 slots"]);

    // A module's keys need it on the nodes, and its indexes are no keys.
    let source = lab::servers::checkout().join("tests/e2e/fixtures/module.c");
    sh(&files, &format!("cc -shared -fPIC -o module.so {source:?}")).await?;
    let (module, server) = (files.join("module.so"), Server::Redis72.path()?);
    let script = cluster
        .workspace()
        .write("server", format!("#!/bin/sh\nexec {server:?} \"$@\" --loadmodule {module:?} books"))?;
    fs::set_permissions(&script, PermissionsExt::from_mode(0o755))?;
    let with_module = ["--redis-server", &script.display().to_string()];
    let output = restore(&cluster, &files.join("DUMP.RDB"), &with_module).await?;
    assert!(output.code == Some(0) && output.stderr.contains("index \"books\" is not restored"), "{output:?}");
    let marked = plain(&cluster, Server::Redis72, &format!("loadmodule {module:?}")).await?;
    for command in [&["FT.MARK", "marked"][..], &["SET", "text", "1"], &["SAVE"]] {
        marked.run(command).await?;
    }
    let refused = restore(&cluster, &marked.folder().join("dump.rdb"), &with_module).await?;
    assert_fails(&refused, &["nothing was written", "\"stand-in0\"", "Load the module"]);

    // A new node is started on an old dump, and its operator follows the remedy.
    let mut config = RedisConfig::default();
    config.extra.push(format!("dir {:?}", cluster.workspace().folder("old-data")?));
    sh(&files, "cp DUMP.RDB ../old-data/dump.rdb").await?;
    let node = cluster.add_node(|node| node.redis = config).await?;
    let remedy = cluster.condition("node-refused").await?.remedy;
    assert!(remedy.contains("attache restore --missing --from"), "{remedy}");
    cluster[node].kill();
    restore(&cluster, &files.join("../old-data"), &["--missing"]).await?.success()?;
    Dataset::new(100).verify(&mut cluster.client()).await?;
    cluster.finish()
}
