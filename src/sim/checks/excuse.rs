//! The only reasons for which the ledger lets an acknowledged write go. But for the operator's word, each is played
//! here on real servers that have no agent, and they must lose the write too.

use anyhow::{Context, Result, bail, ensure};
use futures::future::try_join_all;
use lab::{Disk, Redis, RedisConfig, Signal, Workspace, eventually};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excuse {
    /// The successor of a primary that died or fell silent had not received it. If attache chose that successor unasked,
    /// the write is from the primary's last seconds.
    Unreplicated,
    /// A primary took it, from a client or from `MIGRATE`, before it heard that it had been succeeded unplanned.
    Deposed,
    /// Redis itself gave the highest epoch to a node that lacks it.
    Outranked,
    /// Its primary came back without it, and served what it had. The replicas copied that by themselves.
    RestartedEmpty,
    /// The last server of its shard that had it has lost its disk, or started from an old one.
    NoCopyLeft,
    /// A source was succeeded unplanned. Replicas have no marks, so the successor served a key that had moved.
    Unmarked,
    /// A copy of a live node's data folder was started, and took it.
    Twin,
    /// The operator gave the slots up, or chose a node that lacks it.
    OperatorsWord,
}

impl Excuse {
    pub const ALL: [Self; 8] = [
        Self::Unreplicated,
        Self::Deposed,
        Self::Outranked,
        Self::RestartedEmpty,
        Self::NoCopyLeft,
        Self::Unmarked,
        Self::Twin,
        Self::OperatorsWord,
    ];

    /// What loses such a write on three servers that have only Redis. `lost N` reads the key from server N.
    fn script(self) -> Option<&'static str> {
        Some(match self {
            Self::Unreplicated => "own 0 0; follow 1 0; kill 1; write 0; kill 0; start 1; takeover 1; lost 1",
            Self::Deposed => {
                "own 0 0; follow 1 0; kill 0; takeover 1; kill 1; start 0; write 0; start 1; follows 0; lost 1"
            }
            // Of two primaries with one epoch, the one with the lower ID takes a new one at the other's first packet.
            // It must know that one already, or it would skip that packet and act on the update which follows.
            Self::Outranked => {
                "own 0 0; follow 1 0; meet 0 2; kill 0; takeover 1; reset 2; own 2 1; meet 1 2; write 1; kill 1
                 start 0; outranks 0; start 1; follows 1; lost 0"
            }
            Self::RestartedEmpty => "own 0 0; follow 1 0; write 0; holds 1; wipe 0; own 0 0; lost 1",
            Self::NoCopyLeft => "own 0 0; write 0; wipe 0; own 0 0; lost 0",
            Self::Unmarked => {
                "own 0 0; follow 1 0; meet 0 2; meet 1 2; write 0; holds 1; migrate 0 2; lost 1; kill 0; takeover 1
                 write 1; migrate 1 2; close 2; lost 2"
            }
            Self::Twin => "own 0 0; copy 0 1; write 1; kill 1; lost 0",
            Self::OperatorsWord => return None,
        })
    }
}

const KEY: &str = "key";

#[tokio::test]
async fn redis_alone_loses_every_write_that_the_ledger_excuses() -> Result<()> {
    let plays = Excuse::ALL
        .into_iter()
        .filter_map(|excuse| Some((excuse, excuse.script()?)))
        .map(async |(excuse, script)| play(script).await.with_context(|| format!("for the excuse {excuse:?}")));
    try_join_all(plays).await.map(drop)
}

#[tokio::test]
async fn redis_alone_loses_the_last_write_of_a_primary_that_stopped_taking_any_and_was_succeeded() -> Result<()> {
    // Whether it dies later, or lives to hear of its successor.
    let start = "own 0 0; follow 1 0; kill 1; write 0; freeze 0; start 1; takeover 1";
    let [dies, lives] = ["kill 0; lost 1", "thaw 0; follows 0; lost 1"].map(|end| format!("{start}; {end}"));
    tokio::try_join!(play(&dies), play(&lives)).map(drop)
}

#[tokio::test]
async fn redis_alone_loses_the_keys_that_a_move_had_brought_a_primary_which_is_given_up() -> Result<()> {
    play("own 0 0; meet 0 2; write 0; migrate 0 2; kill 2; close 0; lost 0").await
}

#[tokio::test]
async fn redis_alone_serves_the_old_copy_of_a_moved_key_from_a_source_that_starts_on_an_old_disk() -> Result<()> {
    play("own 0 0; meet 0 2; write 0; save 0; write 0; migrate 0 2; save-config 0; rewind 0; lost 0").await
}

#[tokio::test]
async fn redis_alone_loses_a_write_that_only_an_old_disk_or_another_shard_could_have_kept() -> Result<()> {
    let old_disk = "own 0 0; write 0; save 0; write 0; rewind 0; lost 0";
    // Server 1 keeps the key as the replica of a primary that never sends it its own data.
    let other_shard = "own 0 0; follow 1 0; own 2 1; meet 1 2; write 0; holds 1; freeze 2; point 1 2; wipe 0; own 0 0
                       has 1; lost 0";
    tokio::try_join!(play(old_disk), play(other_shard)).map(drop)
}

#[tokio::test]
async fn redis_alone_brings_back_a_deleted_key_from_a_deposed_primary_an_old_disk_or_a_move() -> Result<()> {
    let deposed =
        "own 0 0; follow 1 0; write 0; holds 1; kill 0; takeover 1; kill 1; start 0; delete 0; lost 0; start 1
                   follows 0; holds 1";
    let old_disk = "own 0 0; write 0; save 0; delete 0; lost 0; rewind 0; holds 0";
    // The source still has the key, as after a MIGRATE whose answer was lost.
    let in_a_move = "own 0 0; meet 0 2; write 0; migrate-copy 0 2; delete 0; close 2; holds 2";
    tokio::try_join!(play(deposed), play(old_disk), play(in_a_move)).map(drop)
}

#[tokio::test]
async fn redis_alone_brings_back_a_key_that_was_deleted_on_the_successor_of_the_source_that_had_sent_it() -> Result<()>
{
    // The source dies before its replica has heard that the key has left.
    play(
        "own 0 0; follow 1 0; meet 0 2; meet 1 2; write 0; holds 1; migrate-copy 0 2; kill 0; takeover 1; delete 1
          lost 1; close 2; holds 2",
    )
    .await
}

#[tokio::test]
async fn redis_alone_brings_back_a_deleted_key_that_the_successor_still_has() -> Result<()> {
    play("own 0 0; follow 1 0; write 0; holds 1; kill 1; delete 0; lost 0; kill 0; start 1; takeover 1; holds 1").await
}

async fn play(script: &str) -> Result<()> {
    let workspace = Workspace::new()?;
    let extra = vec!["cluster-require-full-coverage no".into(), "cluster-replica-no-failover yes".into()];
    let config = RedisConfig { persistent: true, node_timeout: lab::wait::PATIENCE, extra, ..RedisConfig::default() };
    let mut servers = Vec::new();
    for _ in 0..3 {
        let redis = Redis::start(&workspace, config.clone()).await?;
        servers.push((redis.id().await?, redis));
    }
    servers.sort_by(|a, b| a.0.cmp(&b.0));
    let (ids, servers) = servers.into_iter().unzip();
    let mut stage = Stage { ids, servers, acknowledged: 0 };
    for line in script.split([';', '\n']) {
        stage.play(&line.split_whitespace().collect::<Vec<_>>()).await.with_context(|| format!("at {line:?}"))?;
    }
    workspace.finish();
    Ok(())
}

/// Servers in the order of their IDs, and how many members have been added to the key.
struct Stage {
    ids: Vec<String>,
    servers: Vec<Redis>,
    acknowledged: usize,
}

impl Stage {
    async fn play(&mut self, words: &[&str]) -> Result<()> {
        let number = |position: usize| words.get(position).and_then(|word| word.parse().ok()).unwrap_or(0);
        let (at, second): (usize, usize) = (number(1), number(2));
        let (redis, other) = (&self.servers[at], &self.servers[second]);
        let slot = usize::from(lab::redis::slot_of(KEY.as_bytes()));
        let insist = async |on: &Redis, words: &[&str]| eventually(words[1], async || on.run(words).await).await;
        match words[0] {
            "own" => {
                redis.run(&["CLUSTER", "SET-CONFIG-EPOCH", "1"]).await?;
                redis.run(&["CLUSTER", "ADDSLOTS", &(slot + second).to_string()]).await
            }
            "meet" => meet(redis, other).await,
            "follow" => {
                meet(redis, other).await?;
                redis.run(&["CLUSTER", "REPLICATE", &other.id().await?]).await?;
                let id = redis.id().await?;
                let is_known = async || anyhow::Ok(other.view().await?.row(&id).is_some_and(|row| row.is("slave")));
                until(async || Ok(redis.is_in_sync().await? && is_known().await?)).await
            }
            "write" => {
                insist(redis, &["SADD", KEY, &self.acknowledged.to_string()]).await?;
                self.acknowledged += 1;
                Ok(())
            }
            "delete" => insist(redis, &["DEL", KEY]).await,
            "point" => redis.run(&["CLUSTER", "REPLICATE", &self.ids[second]]).await,
            "has" => until(async || Ok(redis.key_count().await? == 1)).await,
            "save" => redis.run(&["SAVE"]).await,
            "save-config" => redis.run(&["CLUSTER", "SAVECONFIG"]).await,
            "rewind" => {
                // The last dump becomes all that its append-only file has.
                redis.kill();
                let (folder, files) = (redis.folder(), redis.folder().join("appendonlydir"));
                std::fs::copy(folder.join("dump.rdb"), files.join("appendonly.aof.1.base.rdb"))?;
                std::fs::write(files.join("appendonly.aof.1.incr.aof"), "")?;
                self.servers[at].restart(Disk::Kept).await
            }
            "takeover" => redis.run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await,
            "reset" => redis.run(&["CLUSTER", "RESET", "SOFT"]).await,
            "migrate" | "migrate-copy" => {
                let option = if words[0] == "migrate" { "REPLACE" } else { "COPY" };
                let (slot, port) = (slot.to_string(), other.addr().port.to_string());
                insist(other, &["CLUSTER", "SETSLOT", &slot, "NODE", &redis.id().await?]).await?;
                other.run(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &redis.id().await?]).await?;
                redis.run(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &other.id().await?]).await?;
                insist(redis, &["MIGRATE", &other.addr().host, &port, KEY, "0", "5000", option]).await
            }
            "close" => redis.run(&["CLUSTER", "SETSLOT", &slot.to_string(), "NODE", &redis.id().await?]).await,
            "follows" => until(async || Ok(redis.view().await?.myself().is("slave"))).await,
            "outranks" => until(async || Ok(redis.view().await?.myself().epoch > 2)).await,
            "holds" => until(async || Ok(members(redis).await? == self.acknowledged)).await,
            "lost" => until(async || Ok(members(redis).await? < self.acknowledged)).await,
            "kill" => {
                redis.kill();
                Ok(())
            }
            "freeze" | "thaw" => {
                redis.signal(if words[0] == "freeze" { Signal::SIGSTOP } else { Signal::SIGCONT });
                Ok(())
            }
            "start" => self.servers[at].restart(Disk::Kept).await,
            "wipe" => self.servers[at].restart(Disk::Wiped).await,
            "copy" => {
                other.kill();
                std::fs::copy(redis.folder().join("nodes.conf"), other.folder().join("nodes.conf"))?;
                self.servers[second].restart(Disk::Kept).await
            }
            other => bail!("{other} is not a command"),
        }
    }
}

/// Returns once each knows the other, and the highest epoch that the other knows.
async fn meet(one: &Redis, other: &Redis) -> Result<()> {
    one.meet(other).await?;
    let (id, other_id) = (one.id().await?, other.id().await?);
    let epoch = async |redis: &Redis| redis.cluster_info("cluster_current_epoch").await;
    until(async || {
        let known = one.view().await?.row(&other_id).is_some() && other.view().await?.row(&id).is_some();
        Ok(known && epoch(one).await? == epoch(other).await?)
    })
    .await
}

/// How many members of the key a server has, be it a primary or a replica.
async fn members(redis: &Redis) -> Result<usize> {
    let mut read = redis::pipe();
    let (count,) = read.cmd("READONLY").ignore().cmd("SCARD").arg(KEY).query_async(&mut redis.connect().await?).await?;
    Ok(count)
}

async fn until(holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
    eventually("the servers to get there", async || {
        ensure!(holds().await?, "they have not");
        Ok(())
    })
    .await
}
