//! Shares the slots out: by their number, with the fewest moves, or by their size.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::by_memory::{self, ShardLoad};
use crate::model::{Balance, NodeId, SlotSet, Transfer, Weight, WhenFull};
use crate::plan::facts::Cluster;

/// What each shard will have once the moves under way have ended, and what it should have.
pub struct Allocation {
    holdings: Vec<Holding>,
    pending: SlotSet,
    /// The moves that `balance: memory` asks for. A quota then says only whether its shard stays.
    by_size: Option<Vec<Share>>,
}

struct Holding {
    /// `None` is a new shard whose primary is not free yet. Its share waits for it, so that no slot moves twice.
    shard: Option<NodeId>,
    slots: SlotSet,
    quota: usize,
}

/// Slots that should change hands.
#[derive(Clone)]
pub struct Share {
    pub from: NodeId,
    pub to: Option<NodeId>,
    pub slots: SlotSet,
}

impl Allocation {
    /// All slots, shared among `staying` and `unborn` more shards.
    pub fn towards(cluster: &Cluster, staying: &[NodeId], unborn: usize, repairs: &[Transfer]) -> Self {
        let mut sorted = staying.to_vec();
        sorted.sort();
        let draining = cluster.serving().map(|shard| shard.id).filter(|id| sorted.binary_search(id).is_err());
        let mut allocation = Self::among(cluster, staying, unborn, &draining.collect::<Vec<_>>(), repairs);
        if cluster.spec().is_some_and(|spec| spec.balance == Balance::Memory) {
            let (pending, sizes) = (&allocation.pending, &cluster.snapshot.sizes);
            let shard = |one: &Holding| ShardLoad::new(one.shard, &one.slots, one.quota == 0, pending, sizes);
            let transfers = by_memory::transfers(allocation.holdings.iter().map(shard).collect());
            allocation.by_size =
                Some(transfers.into_iter().map(|(from, to, slots)| Share { from, to, slots }).collect());
        }
        allocation
    }

    /// The slots of `staying` and `draining`, shared among `staying` and `unborn` more shards.
    pub fn among(
        cluster: &Cluster,
        staying: &[NodeId],
        unborn: usize,
        draining: &[NodeId],
        repairs: &[Transfer],
    ) -> Self {
        let pending = || cluster.snapshot.moving.iter().chain(repairs);
        let holding = |shard: Option<NodeId>| {
            let mut slots =
                shard.and_then(|id| cluster.shards.get(&id)).map(|shard| shard.slots.clone()).unwrap_or_default();
            for transfer in pending().filter(|transfer| transfer.direction.is_forward()) {
                slots = if Some(transfer.to) == shard {
                    slots.union(&transfer.slots)
                } else {
                    slots.minus(&transfer.slots)
                };
            }
            Holding { shard, slots, quota: 0 }
        };
        let mut holdings: Vec<_> =
            staying.iter().copied().map(Some).chain((0..unborn).map(|_| None)).map(holding).collect();
        // The odd slots go to those that have the most, which spares a move each.
        holdings.sort_by_cached_key(|holding| (Reverse(holding.slots.len()), holding.shard.is_none(), holding.shard));
        let takers = holdings.len();
        holdings.extend(draining.iter().copied().map(Some).map(holding));
        let total: usize = holdings.iter().map(|holding| holding.slots.len()).sum();
        for (position, holding) in holdings.iter_mut().take(takers).enumerate() {
            holding.quota = total / takers + usize::from(position < total % takers);
        }
        // Pair givers and takers in an order that does not change as slots move.
        holdings.sort_by_key(|holding| (holding.shard.is_none(), holding.shard));
        Self { holdings, pending: pending().map(|transfer| &transfer.slots).collect(), by_size: None }
    }

    /// The move takes no more from its source, and gives no more to its target, than evens them.
    pub fn wants(&self, transfer: &Transfer) -> bool {
        let find = |id| self.holdings.iter().find(|holding| holding.shard == Some(id));
        find(transfer.from).zip(find(transfer.to)).is_some_and(|(from, to)| match self.by_size {
            Some(_) => to.quota > 0 && (from.quota == 0 || !from.slots.is_empty()),
            None => from.slots.len() >= from.quota && to.slots.len() <= to.quota,
        })
    }

    /// The further moves that even the shards. No shard both gives and takes.
    pub fn shares(&self) -> Vec<Share> {
        if let Some(shares) = &self.by_size {
            return shares.clone();
        }
        let lacking = |holding: &Holding| (holding.shard, holding.quota.saturating_sub(holding.slots.len()));
        let mut takers = self.holdings.iter().map(lacking).filter(|(_, lack)| *lack > 0).peekable();
        let mut shares = Vec::new();
        // Those that drain go first: when only they may give, the takers' room must be theirs.
        let (draining, staying): (Vec<_>, Vec<_>) = self.holdings.iter().partition(|holding| holding.quota == 0);
        for holding in draining.into_iter().chain(staying) {
            let Some(from) = holding.shard else { continue };
            let mut surplus =
                holding.slots.minus(&self.pending).take(holding.slots.len().saturating_sub(holding.quota));
            while let Some((to, lack)) = takers.peek_mut().filter(|_| !surplus.is_empty()) {
                let slots = surplus.take(*lack);
                *lack -= slots.len();
                shares.push(Share { from, to: *to, slots });
                takers.next_if(|(_, lack)| *lack == 0);
            }
        }
        shares
    }

    /// Whether every taker, and each of its replicas, has room for what it is to get, or may make room.
    pub fn fits(&self, cluster: &Cluster, when_full: WhenFull) -> Result<(), Overflow> {
        self.overflows(cluster).into_iter().find(|overflow| !overflow.is_allowed(when_full)).map_or(Ok(()), Err)
    }

    /// About what the takers will evict.
    pub fn evicted(&self, cluster: &Cluster) -> Weight {
        let overflows = self.overflows(cluster).into_iter().filter(|overflow| overflow.evicts);
        overflows.map(|overflow| overflow.excess()).sum()
    }

    /// The takers that lack room.
    pub fn overflows(&self, cluster: &Cluster) -> Vec<Overflow> {
        let running = cluster.snapshot.moving.iter().filter(|transfer| self.wants(transfer));
        let running =
            running.map(|transfer| Share { from: transfer.from, to: Some(transfer.to), slots: transfer.slots.clone() });
        let mut incoming = BTreeMap::<NodeId, Weight>::new();
        for share in self.shares().into_iter().chain(running) {
            if let Some(sum) = share.to.map(|to| incoming.entry(to).or_default()) {
                *sum = [*sum, share.weight(cluster)].into_iter().sum();
            }
        }
        let overflow = |(id, coming): (NodeId, Weight)| {
            let shard = cluster.shards.get(&id)?;
            let primary = shard.primary()?;
            let needed = primary.memory.used.saturating_add(coming.bytes);
            let (node, max) =
                shard.nodes().find_map(|node| Some((node, node.memory.max.filter(|max| needed > *max)?)))?;
            Some(Overflow {
                shard: id,
                node: node.id,
                max,
                used: primary.memory.used,
                coming,
                evicts: node.memory.evicts,
            })
        };
        incoming.into_iter().filter_map(overflow).collect()
    }
}

/// A shard that is to get more than one of its nodes has room for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overflow {
    pub shard: NodeId,
    pub node: NodeId,
    pub max: u64,
    pub used: u64,
    pub coming: Weight,
    pub evicts: bool,
}

impl Overflow {
    pub fn is_allowed(&self, when_full: WhenFull) -> bool {
        self.evicts && when_full == WhenFull::Evict
    }

    pub fn excess(&self) -> Weight {
        let bytes = self.used.saturating_add(self.coming.bytes).saturating_sub(self.max);
        Weight { bytes, keys: (self.coming.keys as f64 * bytes as f64 / self.coming.bytes.max(1) as f64) as u64 }
    }
}

impl Share {
    /// What is still on the source.
    pub fn weight(&self, cluster: &Cluster) -> Weight {
        cluster.nodes.get(&self.from).map(|source| cluster.snapshot.sizes.on(source, &self.slots)).unwrap_or_default()
    }
}
