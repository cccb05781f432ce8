//! Data that is hard to move. Each move completes or stops with a condition, and no key is lost or brought back.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::redis::SLOTS;
use lab::{Client, Cluster, Condition, Server, Shape, eventually};
use redis::{Cmd, FromRedisValue, Value};
use tokio::time::timeout;

use super::{FIRST, cluster_of, ensure_no_election, fill, keys_in, tag};
use crate::scenario::by_hand::open_slot;

/// For each type, a command that makes a key and one that reads all of it. `K` stands for the key.
const TYPES: [(&str, &str); 9] = [
    ("SET K text", "GET K"),
    ("SETBIT K 4097 1", "GET K"),
    ("RPUSH K c a b", "LRANGE K 0 -1"),
    ("SADD K 3 1 2", "SMEMBERS K"),
    ("ZADD K 1.5 a -inf b", "ZRANGE K 0 -1 WITHSCORES"),
    ("HSET K a 1 b 2", "HGETALL K"),
    ("PFADD K a b c", "PFCOUNT K"),
    ("GEOADD K 13.36 38.11 a", "GEOHASH K a"),
    ("XADD K 7-1 field value", "XRANGE K - +"),
];

#[tokio::test]
async fn every_type_keeps_its_value_and_ttl_under_migrate() -> Result<()> {
    every_type_survives(Server::Redis72).await
}

#[tokio::test]
async fn every_type_keeps_its_value_and_ttl_on_redis_8() -> Result<()> {
    every_type_survives(Server::Redis8).await
}

#[tokio::test]
async fn every_type_keeps_its_value_and_ttl_on_valkey_9() -> Result<()> {
    every_type_survives(Server::Valkey9).await
}

async fn every_type_survives(server: Server) -> Result<()> {
    let mut cluster = cluster_of(server, "auto").await?;
    cluster.resize(1, 0).await?;
    let (mut client, mut keys) = (cluster.client(), Vec::new());
    for (number, (make, read)) in TYPES.into_iter().enumerate() {
        for expires in [false, true] {
            let key = [tag(FIRST).as_bytes(), b"\0\xff\r\n \"KEYS", &[number as u8, expires.into()]].concat();
            send(&mut client, make, &key).await?;
            if expires {
                send(&mut client, "EXPIRE K 3600", &key).await?;
            }
            keys.push((send(&mut client, read, &key).await?, expiry(&mut client, &key).await?, read, key));
        }
    }
    // The empty name is in slot 0 too.
    send(&mut client, "SET K nameless", b"").await?;

    cluster.resize(2, 0).await?;

    assert_eq!(keys_in(&cluster, 1, FIRST).await?, keys.len() + 1);
    for (value, expires_at, read, key) in keys {
        assert_eq!(send(&mut client, read, &key).await?, value, "{read}");
        // MIGRATE sends the time that is left, so a key gains as long as it was under way.
        let gained = expiry(&mut client, &key).await? - expires_at;
        assert!((-1..=2).contains(&gained), "{read}: the key gained {gained} s");
    }
    cluster.finish()
}

async fn send(client: &mut Client, line: &str, key: &[u8]) -> Result<Value> {
    let words: Vec<_> = line.split(' ').map(|word| if word == "K" { key } else { word.as_bytes() }).collect();
    client.insist(key, Cmd::new().arg(words)).await
}

async fn expiry(client: &mut Client, key: &[u8]) -> Result<i64> {
    Ok(i64::from_redis_value(send(client, "EXPIRETIME K", key).await?)?)
}

#[tokio::test]
async fn a_million_keys_under_one_tag_move_in_bounded_memory() -> Result<()> {
    const KEYS: usize = 1_000_000;
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    cluster.resize(1, 0).await?;
    fill(&cluster, FIRST, KEYS, 8).await?;
    let before = cluster[0].agent().peak_resident()?;

    cluster.set_spec(2, 0).await?;
    cluster.add_nodes(1).await?;
    for tenth in 1..=10 {
        arrived(&cluster, 1, KEYS / 10 * tenth).await?;
    }
    cluster.converged().await?;

    assert_eq!((cluster[0].redis.key_count().await?, keys_in(&cluster, 1, FIRST).await?), (0, KEYS));
    // The names alone would take over 50 MB.
    let growth = cluster[0].agent().peak_resident()? - before;
    assert!(growth < 16 << 20, "the leader grew by {growth} bytes");
    cluster.finish()
}

async fn arrived(cluster: &Cluster, node: usize, keys: usize) -> Result<()> {
    eventually(&format!("{keys} keys to arrive"), async || {
        ensure!(cluster[node].redis.key_count().await? >= keys, "fewer have");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_key_of_200_mb_stays_behind_alone_until_it_can_move_without_a_failover() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    let before = cluster.resize(3, 3).await?;
    // On a busy machine, merely making the key can block a node for longer than its timeout.
    cluster.disable_redis_failover().await?;
    let source = before.owner(FIRST)?.primary;
    let (key, mut client, mut noise) = (tag(FIRST), cluster.client(), vec![0; 1_000_000]);
    fastrand::fill(&mut noise);
    // From the end, so that the server allocates it once.
    for piece in (0..200).rev() {
        client.insist(key.as_bytes(), &Cmd::setrange(&key, piece * 1_000_000, &noise)).await?;
    }
    let bits: u64 = client.call(&["BITCOUNT", &key]).await?;
    arrived(&cluster, before.owner(FIRST)?.replicas[0], 1).await?;
    cluster.configure("cluster-node-timeout", "15000").await?;

    cluster.set_spec(4, 4).await?;
    cluster.add_nodes(2).await?;
    move_fails(&cluster, |why| why.message.contains("slot 0 ") && why.remedy.contains("cluster-node-timeout")).await?;
    let rest_moved =
        |shape: &Shape| shape.slots_moved_since(&before) == SLOTS / 4 - 1 && shape.with_open_slots().is_empty();
    cluster.shape_where("every other slot to have moved", rest_moved).await?;
    cluster.configure("cluster-node-timeout", "60000").await?;
    let after = cluster.converged().await?;

    assert!(after.primaries().contains(&source) && after.owner(FIRST)?.primary != source);
    assert_eq!(client.call::<u64>(&["STRLEN", &key]).await?, 200_000_000);
    assert_eq!(client.call::<u64>(&["BITCOUNT", &key]).await?, bits);
    assert_eq!(keys_in(&cluster, after.owner(FIRST)?.replicas[0], FIRST).await?, 1);
    ensure_no_election(&cluster).await?;
    cluster.finish()
}

#[tokio::test]
async fn a_stray_copy_on_the_target_gives_way_to_the_owners_value() -> Result<()> {
    let mut cluster = cluster_of(Server::Redis72, "auto").await?;
    let shape = cluster.resize(2, 0).await?;
    let slot = *shape.shard_of(1)?.slots.first().unwrap();
    let (key, owner, mut client) = (tag(slot), cluster[1].redis.id().await?, cluster.client());
    client.call::<()>(&["SET", &key, "new"]).await?;
    // In one write, so that the leader never sees the mark.
    let mut plant = redis::pipe();
    plant.cmd("CLUSTER").arg(("SETSLOT", slot, "IMPORTING", owner)).cmd("ASKING").set(&key, "old");
    plant.cmd("CLUSTER").arg(("SETSLOT", slot, "STABLE")).exec_async(&mut cluster[0].redis.connect().await?).await?;

    cluster.resize(1, 0).await?;

    assert_eq!(cluster[0].redis.call::<String>(&["GET", &key]).await?, "new");
    cluster.finish()
}

#[tokio::test]
async fn keys_in_other_databases_go_by_migrate_too_and_so_from_a_slot_that_was_left_open() -> Result<()> {
    let mut cluster = cluster_of(Server::Valkey9, "keys").await?;
    cluster.defaults.redis.extra.push("cluster-databases 3".into());
    cluster.form_by_hand(2, 0).await?;
    let in_database = |database: u8| redis::pipe().cmd("SELECT").arg(database).ignore().clone();
    let (left_open, moved) = (tag(FIRST), tag(SLOTS as u16 - 1));
    for database in 0..3 {
        for (node, key) in [(0, &left_open), (1, &moved)] {
            in_database(database).set(key, database).exec_async(&mut cluster[node].redis.connect().await?).await?;
        }
    }
    open_slot(&cluster[0].redis, &cluster[1].redis, FIRST).await?;

    cluster.start_agents_led_by(0).await?;
    cluster.shape_where("the slot to be closed", |shape| shape.with_open_slots().is_empty()).await?;
    assert_eq!(cluster.shape().await?.owner(FIRST)?.primary, 1);
    cluster.resize(1, 0).await?;

    for database in 0..3 {
        let mut connection = cluster[0].redis.connect().await?;
        let values: (u8, u8) = in_database(database).get(&left_open).get(&moved).query_async(&mut connection).await?;
        assert_eq!(values, (database, database));
    }
    cluster.finish()
}

#[tokio::test]
async fn a_key_over_the_targets_limit_is_named_and_the_other_slots_move() -> Result<()> {
    let run = async |(server, limit): (Server, &str)| {
        let mut cluster = cluster_of(server, "keys").await?;
        cluster.defaults.redis.extra.push(format!("{limit} 1mb"));
        cluster.resize(2, 0).await?;
        let slot = *cluster.shape().await?.shard_of(1)?.slots.first().unwrap();
        let (key, mut client, dataset) = (tag(slot), cluster.client(), cluster.load(40_000).await?);
        for _ in 0..300 {
            let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(10_000).collect();
            client.insist(key.as_bytes(), &Cmd::rpush(&key, noise)).await?;
        }

        cluster.set_spec(1, 0).await?;
        move_fails(&cluster, |why| why.message.contains(&format!("slot {slot} ")) && why.remedy.contains(limit))
            .await?;
        let is_alone = |shape: &Shape| shape.shard_of(1).is_ok_and(|shard| shard.slots.iter().eq([&slot]));
        cluster.shape_where("every other slot to have moved", is_alone).await?;
        cluster.attache(&["config", "set", limit, "512mb"]).await?.success()?;
        cluster.converged().await?;

        assert_eq!(client.call::<u64>(&["LLEN", &key]).await?, 300);
        dataset.verify(&mut client).await?;
        cluster.finish()
    };
    let cases = [(Server::Redis72, "proto-max-bulk-len"), (Server::Valkey9, "client-query-buffer-limit")];
    futures::future::try_join_all(cases.map(run)).await.map(drop)
}

#[tokio::test]
async fn a_target_that_fills_up_under_migrate_evicts_nothing_and_stops_the_move() -> Result<()> {
    full_target(Server::Redis72).await
}

#[tokio::test]
async fn a_target_too_small_for_an_atomic_move_evicts_nothing_and_stops_it() -> Result<()> {
    full_target(Server::Redis8).await
}

/// Waits for a move to fail for the expected cause. On a busy machine, one may time out before that.
async fn move_fails(cluster: &Cluster, is_expected: impl Fn(&Condition) -> bool) -> Result<()> {
    eventually("the move to fail", async || {
        let status = cluster.status().await?;
        ensure!(status.conditions().iter().any(|why| why.reason == "move-failed" && is_expected(why)), "{status}");
        Ok(())
    })
    .await
}

async fn full_target(server: Server) -> Result<()> {
    const KEYS: usize = 600;
    let mut cluster = cluster_of(server, "auto").await?;
    cluster.resize(1, 0).await?;
    // The leader measures these 79 MB in a slot that stays, so its plan looks sound. They then change places unseen.
    fill(&cluster, 16_383, KEYS, 130_000).await?;
    eventually("the slot to be measured", async || {
        let sizes = cluster.status().await?["sizes"].clone();
        ensure!(sizes["outdated"] == false && sizes["portions"][0]["keys"] == KEYS, "{sizes}");
        Ok(())
    })
    .await?;
    cluster[0].agent().pause();
    cluster[0].redis.run(&["FLUSHALL", "SYNC"]).await?;
    fill(&cluster, FIRST, KEYS, 130_000).await?;
    cluster[0].agent().resume();
    cluster.defaults.redis.extra.push("maxmemory 60mb\nmaxmemory-policy allkeys-lru".into());

    cluster.set_spec(2, 0).await?;
    cluster.add_nodes(1).await?;

    let names_slot = |message: &str| message.contains("slot 0 ") || message.contains("(0-");
    move_fails(&cluster, |why| names_slot(&why.message) && why.message.contains("maxmemory")).await?;
    cluster.configure("maxmemory", "0").await?;
    cluster.converged().await?;
    assert_eq!(keys_in(&cluster, 1, FIRST).await?, KEYS);
    cluster.finish()
}

#[tokio::test]
async fn a_timeout_in_migrate_brings_back_no_deleted_key() -> Result<()> {
    timeout_in_migrate(Server::Redis72).await
}

#[tokio::test]
async fn a_timeout_in_migrate_brings_back_no_deleted_key_on_valkey_9() -> Result<()> {
    timeout_in_migrate(Server::Valkey9).await
}

async fn timeout_in_migrate(server: Server) -> Result<()> {
    const KEYS: usize = 400;
    let mut cluster = cluster_of(server, "keys").await?;
    let source = cluster.resize(3, 3).await?.owner(FIRST)?.primary;
    fill(&cluster, FIRST, KEYS, 8).await?;
    let kept = cluster.load(100).await?;
    cluster.set_spec_with(4, 4, "max-keys-per-second: 20").await?;
    let added = cluster.add_nodes(2).await?;
    let target = eventually("the first keys to arrive", async || {
        for node in added.clone() {
            if keys_in(&cluster, node, FIRST).await? > 0 && cluster[node].redis.view().await?.myself().is("master") {
                return Ok(node);
            }
        }
        anyhow::bail!("none has")
    })
    .await?;

    // The deletes queue up behind a MIGRATE whose keys wait, unread, in the target's socket.
    let (keys, mut deletes) = ((1..=KEYS).map(|number| format!("{}{number}", tag(FIRST))), redis::pipe());
    let keys: Vec<_> = keys.collect();
    keys.iter().for_each(|key| _ = deletes.unlink(key));
    let mut connection = cluster[source].redis.connect().await?;
    let (source, target) = (&cluster[source].redis, &cluster[target].redis);
    let answers = async |redis: &lab::Redis| timeout(Duration::from_millis(300), redis.run(&["PING"])).await.is_ok();
    eventually("the source to be blocked", async || {
        target.pause();
        tokio::time::sleep(Duration::from_millis(400)).await;
        // A source that merely waits for a core is silent too, but not asleep. One that sleeps idly answers when asked.
        let is_blocked = !answers(source).await && source.is_asleep()? && !answers(source).await;
        if !is_blocked {
            target.resume();
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        ensure!(is_blocked, "the mover was between two batches");
        Ok(())
    })
    .await?;
    let (replies, resumed) = tokio::join!(connection.send_packed_commands(&deletes, 0, KEYS), async {
        let timed_out = eventually("MIGRATE to time out", async || {
            ensure!(source.info("errorstats").await?.contains_key("errorstat_IOERR"), "it has not");
            Ok(())
        });
        timed_out.await.map(|()| target.resume())
    });
    resumed?;
    let mut client = cluster.client();
    for (key, _) in keys.iter().zip(replies?).filter(|(_, reply)| *reply != Value::Int(1)) {
        assert_eq!(client.call::<u64>(&["UNLINK", key]).await?, 1, "{key} is lost");
    }
    let after = cluster.resize(4, 4).await?;

    for key in &keys {
        assert_eq!(
            client.call::<u64>(&["EXISTS", key]).await?,
            0,
            "{key} is back on {:?}",
            after.owner(FIRST)?.nodes()
        );
    }
    kept.verify(&mut client).await?;
    ensure_no_election(&cluster).await?;
    cluster.finish()
}
