//! Changes made straight on the Redis nodes, as a person or another tool would make them behind attache's back.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::scheduler::Cluster;
use super::shape::Shape;
use crate::redis::SLOTS;
use crate::tap::Tap;
use crate::wait::eventually;

impl Cluster {
    /// Starts nodes without agents and makes a whole cluster of them, the primaries first.
    pub async fn form_by_hand(&mut self, primaries: usize, replicas: usize) -> Result<Shape> {
        let nodes: Vec<_> = self.add_servers(primaries + replicas).await?.collect();
        let shard = |shard: usize| nodes.iter().copied().skip(shard).step_by(primaries).collect();
        self.join_by_hand(&(0..primaries).map(shard).collect::<Vec<_>>()).await?;
        eventually("the cluster made by hand to be whole", async || {
            let shape = self.shape().await?;
            shape.check(primaries, replicas)?;
            Ok(shape)
        })
        .await
    }

    /// Makes a cluster with even slots of empty nodes. Each shard is given as its primary and then its replicas.
    pub async fn join_by_hand(&self, shards: &[Vec<usize>]) -> Result<()> {
        self.join_by_hand_with(shards, |shard| SLOTS * shard / shards.len()..SLOTS * (shard + 1) / shards.len()).await
    }

    /// The same, with the slots that `slots_of` gives for each shard's position.
    pub async fn join_by_hand_with(
        &self,
        shards: &[Vec<usize>],
        slots_of: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        let nodes = shards.concat();
        for (position, shard) in shards.iter().enumerate() {
            let slots: Vec<_> = slots_of(position).collect();
            let mut commands = redis::pipe();
            commands.cmd("CLUSTER").arg("SET-CONFIG-EPOCH").arg(position + 1).cmd("CLUSTER").arg("ADDSLOTS").arg(slots);
            commands.exec_async(&mut self[shard[0]].redis.connect().await?).await?;
        }
        for (position, &node) in nodes.iter().enumerate() {
            for &other in &nodes[..position] {
                self[node].redis.meet(&self[other].redis).await?;
            }
        }
        for shard in shards {
            for &replica in &shard[1..] {
                self.replicate_by_hand(replica, shard[0]).await?;
            }
        }
        Ok(())
    }

    /// Makes one node the replica of another that it has met, and waits until it is in sync.
    pub async fn replicate_by_hand(&self, replica: usize, primary: usize) -> Result<()> {
        let (id, replica) = (self[primary].redis.id().await?, &self[replica].redis);
        eventually("the replica to know its primary", async || replica.run(&["CLUSTER", "REPLICATE", &id]).await)
            .await?;
        eventually("the replica to be in sync", async || {
            ensure!(replica.is_in_sync().await?, "its link is down");
            Ok(())
        })
        .await
    }

    /// Has a node announce a tap in front of itself, which every other agent then goes through. Its own agent must be
    /// started afterwards.
    pub async fn tap(&mut self, node: usize) -> Result<Tap> {
        let tap = Tap::start(self[node].redis.addr().clone()).await?;
        self[node].redis.run(&["CONFIG", "SET", "cluster-announce-port", &tap.addr().port.to_string()]).await?;
        self[node].flags.set("--advertise-addr", tap.addr().to_string());
        Ok(tap)
    }

    /// Gives a primary and its replica one epoch, the highest, and returns it. An `other` node takes the one before.
    pub async fn share_highest_epoch(&self, primary: usize, replica: usize, other: usize) -> Result<u64> {
        let bump = async |node: usize| self[node].redis.call::<String>(&["CLUSTER", "BUMPEPOCH"]).await;
        let epoch = async |node: usize| self[node].redis.cluster_info("cluster_current_epoch").await;
        // Two nodes that take a new epoch before they hear of each other's take the same one.
        eventually("the primary and a replica to share an epoch", async || {
            bump(other).await?;
            let last = epoch(other).await?;
            ensure!(epoch(primary).await? == last && epoch(replica).await? == last, "the news has not spread");
            let (first, second) = tokio::try_join!(bump(primary), bump(replica))?;
            ensure!(first == second, "{first} and {second}");
            Ok(first.rsplit(' ').next().unwrap_or_default().parse()?)
        })
        .await
    }

    /// Has a replica trade roles with its primary, and waits until every member has heard of it.
    pub async fn fail_over_by_hand(&self, replica: usize) -> Result<Shape> {
        let id = self[replica].redis.id().await?;
        let old = self.shape().await?.shard_of(replica)?.primary;
        self[replica].redis.run(&["CLUSTER", "FAILOVER"]).await?;
        self.shape_where("the failover to be known everywhere", |shape| {
            let knows = |&node: &usize| {
                shape.view(node).is_ok_and(|view| view.row(&id).is_some_and(|row| row.slot_count() > 0))
            };
            shape.shard_of(old).is_ok_and(|shard| shard.primary == replica) && shape.members().iter().all(knows)
        })
        .await
    }
}
