//! Runs the same scripts on the model and on each real server. Each command must be taken or refused by both, and at each
//! `settle` the real servers must come to be just as the model's are: roles, slots, marks, keys and views.
//!
//! The model is Redis 7.2. Where another server is known to differ, the script says how, and leaves it out.
//!
//! When a real replica stands by itself depends on the machine's pace, so none may until its script says `may-stand`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::future::join_all;
use lab::Server::{Redis8, Redis62, Redis72, Valkey9};
use lab::{Redis, RedisConfig, Server, Workspace, eventually, throughout};

use super::nomad::OLD;
use super::redis::{At, CLIENT_PORT, Disk, Id, Life, Network, Settings, address, slot_of};
use super::trace::Trace;
use crate::model::{NodeId, Peer, SlotSet};
use crate::redis::{Nodes, Vitals};

/// Three shards, with the replicas 3, 4 and 5. Keys 0 and 1 share a slot of node 0, and key 30 is node 1's.
const FORM: &str = "
    epoch 0; epoch 1; epoch 2; found 0 0-5460; found 1 5461-10922; found 2 10923-16383
    meet 0 1; meet 0 2; meet 0 3; meet 0 4; meet 0 5; settle
    replicate 3 0; replicate 4 1; replicate 5 2; settle
    set 0 0; set 0 1; set 0 2; set 1 30; settle";

#[tokio::test]
async fn a_dead_primary_is_succeeded_and_returns_as_a_replica() -> Result<()> {
    agree(
        "may-stand 3; kill 0; settle; set 3 0; restart 0; settle
         failover 4; settle; failover 4; replicate 2 3; replicate 5 0",
    )
    .await
}

#[tokio::test]
async fn without_a_quorum_only_a_takeover_promotes() -> Result<()> {
    agree("kill 0; kill 1; settle; force 3; stays 2; takeover 3; may-stand 4; settle").await
}

#[tokio::test]
async fn a_node_that_was_reset_loses_its_address_and_is_never_marked_failed() -> Result<()> {
    // Valkey does mark it failed.
    agree_where(&[Redis62, Redis72, Redis8], "reset 0; forget 3 0; reset 4; settle; stays 8; forget 0 4; settle").await
}

#[tokio::test]
async fn a_target_ignores_the_successor_of_its_source_until_its_mark_is_cleared() -> Result<()> {
    // Valkey replicates the marks. A replica of Redis 8 does not count the keys of a slot that its primary imports.
    agree_where(
        &[Redis62, Redis72],
        "migrate 0 1 0; migrating 1 0 2; importing 1 0 0; migrating 0 0 1; migrate 0 1 0; owner 0 0 1; settle
         kill 0; takeover 3; settle; stable 1 0; settle
         importing 1 0 3; migrating 3 0 1; migrate 3 1 1; owner 1 0 1; owner 3 0 1; settle",
    )
    .await
}

#[tokio::test]
async fn a_source_drops_the_keys_of_a_slot_that_is_closed_too_early() -> Result<()> {
    // Valkey keeps other marks, and Redis 6.2 leaves the keys on the source's replica.
    agree_where(&[Redis72, Redis8], "importing 1 0 0; migrating 0 0 1; migrate 0 1 0; owner 1 0 1; settle").await
}

#[tokio::test]
async fn a_primary_that_restarts_empty_wipes_its_replica_even_under_a_new_id() -> Result<()> {
    // Valkey also marks the old ID failed.
    agree_where(&[Redis62, Redis72, Redis8], "restart 0; settle; wipe 1; settle").await
}

#[tokio::test]
async fn nodes_on_new_addresses_find_each_other_only_when_introduced() -> Result<()> {
    agree(
        "kill 3; kill 4; kill 5; kill 0; kill 1; kill 2; move 3; move 4; move 5; move 0; move 1; move 2; settle
         meet 3 0; meet 4 1; meet 5 2; settle; meet 0 1; meet 0 2; settle",
    )
    .await
}

#[tokio::test]
async fn a_replica_that_learns_its_primarys_address_by_gossip_goes_on_dialling_the_old_one() -> Result<()> {
    // Valkey dials the new one.
    agree_where(&[Redis62, Redis72, Redis8], "kill 4; kill 1; move 4; may-stand 4; settle; stays 11; failover 4; move 1; settle; stays 2; replicate 4 1; settle").await
}

/// The same servers twice. A script names a node by its server's first ID, however often that was reset since.
struct Twins {
    model: Network,
    real: Vec<Redis>,
    /// Every ID there has been, in the order of their making.
    ids: Vec<(Id, String)>,
}

async fn agree(script: &str) -> Result<()> {
    agree_where(&[Redis62, Redis72, Redis8, Valkey9], script).await
}

async fn agree_where(servers: &[Server], script: &str) -> Result<()> {
    let plays =
        servers.iter().map(async |&server| agree_on(server, script).await.with_context(|| format!("on {server:?}")));
    let failures: Vec<_> =
        join_all(plays).await.into_iter().filter_map(Result::err).map(|error| format!("{error:#}")).collect();
    ensure!(failures.is_empty(), "{}", failures.join("\n\n"));
    Ok(())
}

async fn agree_on(server: Server, script: &str) -> Result<()> {
    let workspace = Workspace::new()?;
    let settings = Settings { full_coverage: true, gossips_bans: server != Redis62, ..Settings::default() };
    let model = Network::new(settings, 0.0, fastrand::Rng::with_seed(0), Trace::default());
    let mut twins = Twins { model, real: Vec::new(), ids: Vec::new() };
    for at in 0..6 {
        twins.model.start(OLD);
        twins.model[at].no_failover = true;
        let config =
            RedisConfig { server, extra: vec!["cluster-replica-no-failover yes".into()], ..RedisConfig::default() };
        twins.real.push(Redis::start(&workspace, config).await?);
        twins.learn_id(at).await?;
    }
    for line in [FORM, script].iter().flat_map(|text| text.split([';', '\n'])).filter(|line| !line.trim().is_empty()) {
        twins.play(&line.split_whitespace().collect::<Vec<_>>()).await.with_context(|| format!("at {line:?}"))?;
    }
    workspace.finish();
    Ok(())
}

/// The name of a real key that lies in the same slot as the model's.
fn key_name(key: usize) -> String {
    let names = (0..).map(|tag| format!("{{{tag}}}{key}"));
    names.into_iter().find(|name| lab::redis::slot_of(name.as_bytes()) == slot_of(key)).unwrap()
}

impl Twins {
    async fn play(&mut self, words: &[&str]) -> Result<()> {
        let number = |position: usize| words.get(position).and_then(|word| word.parse().ok()).unwrap_or(0);
        let at = number(1);
        match words[0] {
            "settle" => {
                (0..150).for_each(|_| self.model.advance(Duration::from_millis(200)));
                return eventually("the real servers to be as the model's", async || self.compare().await).await;
            }
            "stays" => {
                (0..5 * at).for_each(|_| self.model.advance(Duration::from_millis(200)));
                return throughout(Duration::from_secs(at as u64), "they stay so", async || self.compare().await).await;
            }
            "kill" => {
                self.model.kill(at);
                self.real[at].kill();
            }
            "restart" => {
                self.model.restart(at, Disk::Kept);
                self.real[at].restart(lab::Disk::Kept).await?;
            }
            "wipe" => {
                self.model.restart(at, Disk::Wiped);
                self.real[at].restart(lab::Disk::Wiped).await?;
            }
            "move" => {
                self.model.relocate(at);
                self.model.restart(at, Disk::Kept);
                self.real[at].restart_elsewhere(lab::Disk::Kept).await?;
            }
            "may-stand" => {
                self.model[at].no_failover = false;
                self.real[at].run(&["CONFIG", "SET", "cluster-replica-no-failover", "no"]).await?;
            }
            "meet" => {
                self.model.meet(at, self.model[number(2)].port);
                self.real[at].meet(&self.real[number(2)]).await?;
            }
            "set" => {
                self.model[at].set(number(2), 1);
                self.real[at].run(&["SET", &key_name(number(2)), "1"]).await?;
            }
            _ => self.command(words, at, number(2), number(3)).await?,
        }
        if self.model[at].life == Life::Running { self.learn_id(at).await } else { Ok(()) }
    }

    /// A command that may be refused.
    async fn command(&mut self, words: &[&str], at: At, second: usize, third: usize) -> Result<()> {
        let mark = |word: &str| format!("CLUSTER SETSLOT {} {word}", slot_of(second));
        let command = match words[0] {
            "importing" => mark("IMPORTING <third>"),
            "migrating" => mark("MIGRATING <third>"),
            "owner" => mark("NODE <third>"),
            "stable" => mark("STABLE"),
            "replicate" => "CLUSTER REPLICATE <second>".into(),
            "forget" => "CLUSTER FORGET <second>".into(),
            "reset" => "CLUSTER RESET HARD".into(),
            "failover" => "CLUSTER FAILOVER".into(),
            "force" => "CLUSTER FAILOVER FORCE".into(),
            "takeover" => "CLUSTER FAILOVER TAKEOVER".into(),
            "migrate" => "MIGRATE <host> <port>  0 5000 REPLACE KEYS <key>".into(),
            "epoch" => format!("CLUSTER SET-CONFIG-EPOCH {}", at + 1),
            "found" => {
                let slots: SlotSet = words[2].parse().map_err(anyhow::Error::msg)?;
                slots.iter().fold("CLUSTER ADDSLOTS".to_owned(), |command, slot| command + " " + &slot.to_string())
            }
            other => bail!("{other} is not a command"),
        };
        // What stands in angle brackets differs between the two.
        let both = |word: &str| match word {
            "<second>" | "<third>" => {
                let (modelled, real) = &self.ids[if word == "<second>" { second } else { third }];
                (NodeId::from(*modelled).to_string(), real.clone())
            }
            "<host>" => (address(self.model[second].port).host, self.real[second].addr().host.clone()),
            "<port>" => (CLIENT_PORT.to_string(), self.real[second].addr().port.to_string()),
            "<key>" => (third.to_string(), key_name(third)),
            _ => (word.to_owned(), word.to_owned()),
        };
        let (modelled, real): (Vec<_>, Vec<_>) = command.split(' ').map(both).unzip();
        let modelled = self.ask_the_model(at, &modelled.iter().map(String::as_str).collect::<Vec<_>>());
        let real = self.real[at].run(&real.iter().map(String::as_str).collect::<Vec<_>>()).await;
        ensure!(modelled.is_ok() == real.is_ok(), "the model answers {modelled:?}, and Redis {real:?}");
        Ok(())
    }

    /// By RESP, as an agent would.
    fn ask_the_model(&mut self, at: At, words: &[&str]) -> Result<String> {
        let ((client, _), mut reply) = (self.model.accept(at), String::new());
        self.model.run(client, words, &mut reply);
        Ok(redis::from_redis_value(redis::parse_redis_value(reply.as_bytes())?.extract_error()?)?)
    }

    async fn learn_id(&mut self, at: At) -> Result<()> {
        let pair = (self.model[at].id, self.real[at].id().await?);
        if !self.ids.contains(&pair) {
            self.ids.push(pair);
        }
        Ok(())
    }

    async fn compare(&mut self) -> Result<()> {
        for at in (0..self.real.len()).filter(|&at| self.model[at].life == Life::Running).collect::<Vec<_>>() {
            let (modelled, real) = (self.modelled(at)?, self.observed(at).await?);
            ensure!(modelled == real, "server {at} is\n{real:?}\nbut in the model\n{modelled:?}");
        }
        Ok(())
    }

    /// As an agent reads it from the model's replies.
    fn modelled(&mut self, at: At) -> Result<Portrait> {
        let info = self.ask_the_model(at, &["CLUSTER", "INFO"])? + &self.ask_the_model(at, &["INFO"])?;
        let vitals: Vitals = info.parse().map_err(anyhow::Error::msg)?;
        let nodes: Nodes = self.ask_the_model(at, &["CLUSTER", "NODES"])?.parse().map_err(anyhow::Error::msg)?;
        let seen = |row: &Peer| Seen {
            follows: row.follows.map(Id::from),
            slots: row.slots.clone(),
            has_address: row.address.is_some(),
            missed: row.suspected || row.failed,
            failed: row.failed,
        };
        Ok(Portrait {
            state_ok: vitals.state_ok,
            in_sync: vitals.replication.link_up,
            keys: vitals.keys as usize,
            marks: nodes.migrating.values().chain(nodes.importing.values()).map(SlotSet::len).sum(),
            view: nodes.view.peers.iter().map(|(id, row)| (Id::from(*id), seen(row))).collect(),
        })
    }

    async fn observed(&self, at: At) -> Result<Portrait> {
        let (redis, view) = (&self.real[at], self.real[at].view().await?);
        let id = |real: &String| self.ids.iter().find(|(_, known)| known == real).map(|(id, _)| *id);
        let seen = |row: &lab::redis::Row| Seen {
            follows: row.primary.as_ref().and_then(id),
            slots: row.slots.iter().cloned().collect(),
            has_address: !row.is("noaddr"),
            missed: row.is("fail") || row.is("fail?"),
            failed: row.is("fail"),
        };
        Ok(Portrait {
            state_ok: redis.cluster_info("cluster_state").await? == "ok",
            in_sync: redis.is_in_sync().await?,
            keys: redis.key_count().await?,
            marks: view.myself().open_slots.len(),
            view: view.rows.iter().filter_map(|row| Some((id(&row.id)?, seen(row)))).collect(),
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
struct Portrait {
    state_ok: bool,
    in_sync: bool,
    keys: usize,
    marks: usize,
    view: BTreeMap<Id, Seen>,
}

#[derive(Debug, PartialEq, Eq)]
struct Seen {
    follows: Option<Id>,
    slots: SlotSet,
    has_address: bool,
    missed: bool,
    failed: bool,
}
