//! The cluster as the Redis nodes themselves describe it: a check that owes nothing to attache.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use crate::addr::Addr;
use crate::redis::{Access, Row, SLOTS, View};

/// What each of some nodes believes. Nodes are named by the numbers that the caller gave them.
#[derive(Clone, Debug)]
pub struct Shape {
    /// In the order of their lowest slots.
    pub shards: Vec<Shard>,
    /// The nodes that own no slots and replicate none that does: spares, newcomers and strangers.
    pub outsiders: Vec<usize>,
    nodes: Vec<Seen>,
}

/// A primary that owns slots, and its replicas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    pub primary: usize,
    pub replicas: Vec<usize>,
    pub slots: BTreeSet<u16>,
}

#[derive(Clone, Debug)]
struct Seen {
    number: usize,
    view: View,
    state_ok: bool,
    link_up: bool,
}

impl Shard {
    /// The primary, then the replicas.
    pub fn nodes(&self) -> Vec<usize> {
        std::iter::once(self.primary).chain(self.replicas.iter().copied()).collect()
    }
}

impl Shape {
    /// Asks every one of these nodes.
    pub async fn observe(nodes: impl IntoIterator<Item = (usize, &Addr, &Access)>) -> Result<Self> {
        let nodes = try_join_all(nodes.into_iter().map(|(number, addr, access)| ask(number, addr, access))).await?;
        let shard = |primary: &Seen| {
            let row = primary.view.myself();
            let replicas = nodes.iter().filter(|node| node.view.myself().primary.as_ref() == Some(&row.id));
            let slots = row.slots.iter().cloned().flatten().collect();
            Shard { primary: primary.number, replicas: replicas.map(|node| node.number).collect(), slots }
        };
        let mut shards: Vec<_> = nodes.iter().filter(|node| node.view.myself().slot_count() > 0).map(shard).collect();
        shards.sort_by_key(|shard| shard.slots.first().copied());
        let members: Vec<_> = shards.iter().flat_map(Shard::nodes).collect();
        let outsiders = nodes.iter().map(|node| node.number).filter(|number| !members.contains(number)).collect();
        Ok(Self { shards, outsiders, nodes })
    }

    /// The primaries, in the order of the shards.
    pub fn primaries(&self) -> Vec<usize> {
        self.shards.iter().map(|shard| shard.primary).collect()
    }

    /// The replicas, in the order of the shards.
    pub fn replicas(&self) -> Vec<usize> {
        self.shards.iter().flat_map(|shard| shard.replicas.clone()).collect()
    }

    /// The primaries and replicas, lowest number first.
    pub fn members(&self) -> Vec<usize> {
        self.shards.iter().flat_map(Shard::nodes).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The shard that a node belongs to.
    pub fn shard_of(&self, node: usize) -> Result<&Shard> {
        let shard = self.shards.iter().find(|shard| shard.nodes().contains(&node));
        shard.with_context(|| format!("node {node} is in no shard"))
    }

    /// The shard that owns a slot.
    pub fn owner(&self, slot: u16) -> Result<&Shard> {
        let shard = self.shards.iter().find(|shard| shard.slots.contains(&slot));
        shard.with_context(|| format!("no running node owns slot {slot}"))
    }

    /// What a node believed.
    pub fn view(&self, node: usize) -> Result<&View> {
        Ok(&self.seen(node)?.view)
    }

    /// How many slots have another primary than they had `before`.
    pub fn slots_moved_since(&self, before: &Self) -> usize {
        let moved = |shard: &Shard| match before.shards.iter().find(|old| old.primary == shard.primary) {
            Some(old) => shard.slots.difference(&old.slots).count(),
            None => shard.slots.len(),
        };
        self.shards.iter().map(moved).sum()
    }

    /// The primaries that mark slots as migrating or importing.
    pub fn with_open_slots(&self) -> Vec<usize> {
        let open = |&node: &usize| self.view(node).is_ok_and(|view| !view.myself().open_slots.is_empty());
        self.primaries().into_iter().filter(open).collect()
    }

    /// Each shard's slots, whoever holds them. Failovers leave this as it is.
    pub fn slot_layout(&self) -> Vec<&BTreeSet<u16>> {
        self.shards.iter().map(|shard| &shard.slots).collect()
    }

    /// Fails unless the cluster has these counts, even slots, evenly shared replicas that are all in sync and no open
    /// slot; its members agree and know no other node; and no other node knows of them.
    pub fn check(&self, primaries: usize, replicas: usize) -> Result<()> {
        let counts = (self.shards.len(), self.replicas().len());
        ensure!(
            counts == (primaries, replicas),
            "the nodes form {}+{}, not {primaries}+{replicas}",
            counts.0,
            counts.1
        );
        let owned: usize = self.shards.iter().map(|shard| shard.slots.len()).sum();
        ensure!(owned == SLOTS, "the primaries claim {owned} slots");
        let even = |share: usize, total: usize| (total / primaries..=total.div_ceil(primaries)).contains(&share);
        for Shard { primary, replicas: own, slots } in &self.shards {
            ensure!(even(slots.len(), SLOTS), "node {primary} has {} slots", slots.len());
            ensure!(even(own.len(), replicas), "node {primary} has {} replicas", own.len());
            let open = &self.view(*primary)?.myself().open_slots;
            ensure!(open.is_empty(), "node {primary} has {} open slots, as {}", open.len(), open[0]);
        }
        for replica in self.replicas() {
            ensure!(self.seen(replica)?.link_up, "node {replica} is not in sync");
        }
        self.check_agreement()
    }

    fn check_agreement(&self) -> Result<()> {
        let members = self.members().into_iter().map(|node| self.seen(node)).collect::<Result<Vec<_>>>()?;
        for Seen { number, view, state_ok, .. } in &members {
            ensure!(state_ok, "the cluster_state of node {number} is not ok");
            ensure!(view.known() == members.len(), "node {number} knows {} nodes", view.known());
            for other in &members {
                let own = other.view.myself();
                let same =
                    |row: &Row| (&row.slots, &row.primary, row.addr.port) == (&own.slots, &own.primary, own.addr.port);
                let agrees = view.row(&own.id).is_some_and(|row| same(row) && !row.is("fail"));
                ensure!(agrees, "node {number} disagrees with node {} about the latter", other.number);
            }
        }
        for &outsider in &self.outsiders {
            let view = self.view(outsider)?;
            let knows_members = members.iter().any(|member| view.row(&member.view.myself().id).is_some());
            ensure!(!knows_members, "node {outsider} is in no shard, but knows the cluster");
        }
        Ok(())
    }

    fn seen(&self, node: usize) -> Result<&Seen> {
        self.nodes.iter().find(|seen| seen.number == node).with_context(|| format!("node {node} is not running"))
    }
}

async fn ask(number: usize, addr: &Addr, access: &Access) -> Result<Seen> {
    let mut questions = redis::pipe();
    questions.cmd("CLUSTER").arg("NODES").cmd("CLUSTER").arg("INFO").cmd("INFO").arg("replication");
    let answers = questions.query_async(&mut access.connect(addr).await?).await;
    let (nodes, info, replication): (String, String, String) = answers.with_context(|| format!("asking {addr}"))?;
    let (state_ok, link_up) = (info.contains("cluster_state:ok"), replication.contains("master_link_status:up"));
    Ok(Seen { number, view: nodes.parse()?, state_ok, link_up })
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Seen { number, view, link_up, .. } in &self.nodes {
            let row = view.myself();
            write!(f, "node {number}: {:.8} {}, knows {}, ", row.id, row.addr, view.rows.len())?;
            match &row.primary {
                Some(primary) => writeln!(f, "replica of {primary:.8}, link {}", if *link_up { "up" } else { "down" })?,
                None => writeln!(f, "{} slots, {} open", row.slot_count(), row.open_slots.len())?,
            }
        }
        Ok(())
    }
}
