//! Everything comes back: on each server, into another shape, and into lost slots.

use anyhow::Result;
use lab::redis::slot_of;
use lab::secure::{Secure, example};
use lab::{Cluster, Dataset, Redis, RedisConfig, S3, Server, Workspace, eventually, password};
use redis::Value;

use super::{back_up, folder, key_count, listed, run};
use crate::ATTACHE;

const LIBRARY: &str = "#!lua name=greetings\nredis.register_function('hello', function() return 1 end)";
const FAR_OFF: &str = "4102444800000";

/// A write, and the read whose answer must be the same after a restore.
const VALUES: [(&str, &str); 9] = [
    ("SET text hello PXAT 4102444800000", "GET text"),
    ("RPUSH list a b c", "LRANGE list 0 -1"),
    ("SADD set 1 2 3", "SMEMBERS set"),
    ("ZADD sorted 1.5 a 2 b", "ZRANGE sorted 0 -1 WITHSCORES"),
    ("HSET hash field value", "HGETALL hash"),
    ("PFADD visitors a b", "PFCOUNT visitors"),
    ("GEOADD places 13.4 52.5 berlin", "GEOHASH places berlin"),
    ("XADD {s}events 1-1 kind click", "XRANGE {s}events - +"),
    ("SET \u{0}\u{7f}ü\r\n{} odd", "GET \u{0}\u{7f}ü\r\n{}"),
];

async fn write_every_type(cluster: &Cluster, server: Server) -> Result<()> {
    let mut client = cluster.client();
    for (write, _) in VALUES {
        client.call::<()>(&write.split(' ').collect::<Vec<_>>()).await?;
    }
    for command in ["XGROUP CREATE {s}events readers 0", "XREADGROUP GROUP readers ann STREAMS {s}events >"] {
        client.insist(b"{s}", redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>())).await?;
    }
    if server != Server::Redis62 {
        for primary in cluster.shape().await?.primaries() {
            cluster[primary].redis.run(&["FUNCTION", "LOAD", LIBRARY]).await?;
        }
    }
    if matches!(server, Server::Redis8 | Server::Valkey9) {
        client.call::<()>(&["HPEXPIREAT", "hash", FAR_OFF, "FIELDS", "1", "field"]).await?;
    }
    Ok(())
}

async fn read_every_type(cluster: &Cluster, server: Server) -> Result<Vec<Value>> {
    let (mut client, mut answers) = (cluster.client(), Vec::new());
    let fields = matches!(server, Server::Redis8 | Server::Valkey9).then_some("HPEXPIRETIME hash FIELDS 1 field");
    for read in VALUES.map(|(_, read)| read).into_iter().chain(["XPENDING {s}events readers"]).chain(fields) {
        answers.push(client.call(&read.split(' ').collect::<Vec<_>>()).await?);
    }
    let now = std::time::UNIX_EPOCH.elapsed()?.as_millis() as i64;
    let expiry = now + client.call::<i64>(&["PTTL", "text"]).await?;
    assert!((expiry - FAR_OFF.parse::<i64>()?).abs() < 60_000, "the key expires at {expiry}");
    for primary in cluster.shape().await?.primaries().into_iter().filter(|_| server != Server::Redis62) {
        assert_eq!(cluster[primary].redis.call::<u8>(&["FCALL", "hello", "0"]).await?, 1);
    }
    Ok(answers)
}

/// From 2+1 through S3 into 3+0, with mutual TLS and each command under just its shipped user and policy.
async fn round_trip(server: Server, restored_on: Server) -> Result<()> {
    let workspace = Workspace::new()?;
    let (secure, s3, secret) = (Secure::start(&workspace, "dc1").await?, S3::start(&workspace).await?, password()?);
    let mut users =
        example("redis/backup-users.conf")?.replace("BACKUP_PASSWORD", &secret).replace("RESTORE_PASSWORD", &secret);
    if server == Server::Redis62 {
        users = users.replace(" +function|load", "");
    }
    let token = workspace.write("backup-token", secure.create_token(&example("consul/backup.hcl")?).await?.secret)?;
    let cluster_of = |server| {
        let mut cluster = secure.cluster(server, ATTACHE)?;
        cluster.defaults.redis.extra.push(users.clone());
        anyhow::Ok(cluster)
    };
    let log_in = |cluster: &mut Cluster, user| {
        let flags = cluster.consul_flags.set("--consul-token-file", &token).identity("redis", &secure.identity);
        flags.set("--redis-username", user).set("--redis-password-file", workspace.write("its-password", &secret)?);
        s3.configure(flags);
        anyhow::Ok(())
    };
    let url = format!("s3://{}/some/where", S3::BUCKET);

    let mut old = cluster_of(server)?;
    old.resize(2, 1).await?;
    // Enough for a file of several parts.
    let dataset = Dataset { keys: 1_300, value_size: 10_000 };
    dataset.load(&mut old.client()).await?;
    write_every_type(&old, server).await?;
    let (answers, keys) = (read_every_type(&old, server).await?, key_count(&old).await?);
    log_in(&mut old, "backup")?;
    run(&old, &["backup", "--to", &url]).await?.success()?;
    let (code, backups) = listed(&old, &url, &["--verify"]).await?;
    assert_eq!((code, &backups[0]["verified_keys"], &backups[0]["one_instant"]), (Some(0), &keys.into(), &true.into()));

    old.nodes().iter().for_each(lab::Node::kill);
    for key in ["attache/record", "attache/leader", "attache/status"] {
        old.consul.delete(&old.key(key)).await?;
    }
    for session in old.consul.json("session/list").await?.as_array().into_iter().flatten() {
        let path = format!("session/destroy/{}", session["ID"].as_str().unwrap_or_default());
        old.consul.request(reqwest::Method::PUT, &path).send().await?.error_for_status()?;
    }
    let mut new = cluster_of(restored_on)?;
    new.resize(3, 0).await?;
    log_in(&mut new, "restore")?;
    run(&new, &["restore", "--from", &url]).await?.success()?;

    dataset.verify(&mut new.client()).await?;
    assert_eq!((read_every_type(&new, server).await?, key_count(&new).await?), (answers, keys));
    new.finish()
}

#[tokio::test]
async fn redis_6_2_comes_back() -> Result<()> {
    round_trip(Server::Redis62, Server::Redis62).await
}

#[tokio::test]
async fn redis_7_2_comes_back_on_valkey() -> Result<()> {
    round_trip(Server::Redis72, Server::Valkey9).await
}

#[tokio::test]
async fn redis_8_comes_back() -> Result<()> {
    round_trip(Server::Redis8, Server::Redis8).await
}

#[tokio::test]
async fn valkey_9_comes_back() -> Result<()> {
    round_trip(Server::Valkey9, Server::Valkey9).await
}

#[tokio::test]
async fn a_backup_in_the_first_format_is_restored() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.resize(1, 0).await?;
    let fixture = lab::servers::checkout().join("tests/fixtures/backup/v1");

    run(&cluster, &["restore", "--from", &fixture.display().to_string()]).await?.success()?;

    for number in 0..20 {
        assert_eq!(
            cluster.client().call::<String>(&["GET", &format!("key:{number}")]).await?,
            format!("value {number}")
        );
    }
    cluster.finish()
}

#[tokio::test]
async fn a_plain_servers_dump_is_moved_in_with_its_databases() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.defaults.redis.server = Server::Valkey9;
    cluster.defaults.redis.extra.push("cluster-databases 4".into());
    let shape = cluster.resize(2, 0).await?;
    let config =
        RedisConfig { server: Server::Redis62, extra: vec!["cluster-enabled no".into()], ..RedisConfig::default() };
    let plain = Redis::start(cluster.workspace(), config).await?;
    let mut writes = redis::pipe();
    writes.set("a", "zero").set("b", "zero").cmd("SELECT").arg(3).set("a", "three").cmd("SAVE");
    writes.exec_async(&mut plain.connect().await?).await?;

    run(&cluster, &["restore", "--from", &plain.folder().join("dump.rdb").display().to_string()]).await?.success()?;

    let mut owner = cluster[shape.owner(slot_of(b"a"))?.primary].redis.connect().await?;
    let read: (String, String) =
        redis::pipe().get("a").cmd("SELECT").arg(3).ignore().get("a").query_async(&mut owner).await?;
    assert_eq!(read, ("zero".into(), "three".into()));
    assert_eq!(cluster.client().call::<String>(&["GET", "b"]).await?, "zero");
    cluster.finish()
}

#[tokio::test]
async fn recover_puts_back_only_the_lost_slots_though_the_cluster_has_been_resharded() -> Result<()> {
    let mut cluster = Cluster::new(ATTACHE).await?;
    cluster.form_led_by(0, 2, 0).await?;
    let (dataset, folder) = (cluster.load(1_000).await?, folder(&cluster));
    let (backup, _) = back_up(&cluster, &folder, &[]).await?;
    let id = backup.file_name().unwrap_or_default().display();
    let offer = format!("recover --accept-data-loss --from '{folder}' --id {id}");
    let lost = cluster.resize(3, 0).await?.shard_of(2)?.slots.clone();
    let is_lost = |key: &String| lost.contains(&slot_of(key.as_bytes()));
    let others: Vec<_> = (0..1_000).map(Dataset::key).filter(|key| !is_lost(key)).take(2).collect();
    cluster.client().call::<()>(&["SET", &others[0], "changed since"]).await?;
    cluster.client().call::<()>(&["DEL", &others[1]]).await?;
    cluster[2].kill();
    let remedy = cluster.condition("slots-unavailable").await?.remedy;
    assert!(remedy.contains(&offer), "{remedy}");
    cluster.add_replacement(2).await?;
    cluster.end_session(2).await?;
    let remedy = cluster.condition("slots-lost").await?.remedy;
    assert!(remedy.contains("1m old") || remedy.contains("2m old"), "{remedy}");
    assert!(remedy.contains(&offer), "{remedy}");
    super::assert_fails(
        &run(&cluster, &["recover", "--accept-data-loss", "--from", "/nowhere"]).await?,
        &["does not exist"],
    );
    cluster.condition("slots-lost").await?;

    run(&cluster, &["recover", "--accept-data-loss", "--from", &folder]).await?.success()?;

    cluster.converged().await?;
    assert_eq!(dataset.damaged(&mut cluster.client()).await?, others);
    assert_eq!(cluster.client().call::<String>(&["GET", &others[0]]).await?, "changed since");
    for command in ["status", "doctor"] {
        assert!(cluster.attache(&[command]).await?.stdout.contains(&format!("in {folder}, ")));
    }
    eventually("the metric", async || {
        let taken = cluster[0].agent().metric("attache_cluster_last_backup_timestamp_seconds", "").await?;
        anyhow::ensure!(taken > Some(std::time::UNIX_EPOCH.elapsed()?.as_secs_f64() - 600.0));
        Ok(())
    })
    .await?;
    // The keys are about as many as before, so only the record tells of the loss.
    let (_, said) = back_up(&cluster, &folder, &["--keep", "1"]).await?;
    assert!(said.contains("gave up data") && backup.exists(), "{said}");
    cluster.finish()
}
