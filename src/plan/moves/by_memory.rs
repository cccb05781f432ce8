//! Shares the data out evenly, moving the least of it.
//!
//! A slot goes only from a shard to one that is lighter by more than the slot holds, so the moves come to an end. They
//! start outside one band around the mean and aim inside a narrower one, so that a new measurement undoes none.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::model::{NodeId, Sizes, SlotSet};

/// As shares of the mean: the two bands, the slot that counts as a lump, and what a lump's move must gain.
const TOLERATED: f64 = 0.10;
const AIMED_AT: f64 = 0.07;
const LUMP: f64 = 0.01;
const LEAST_GAIN: f64 = 0.04;
/// What a slot counts for beside its data, so that a cluster with little data shares out its slots.
const EMPTY_SLOT: u64 = 16;

/// A shard's bytes, and the slots that hold them.
#[derive(Clone)]
pub struct ShardLoad {
    id: Option<NodeId>,
    is_draining: bool,
    load: u64,
    /// What it may give: its heavy slots first, the heaviest foremost.
    pieces: Vec<Piece>,
}

/// Slots that hold so much each.
#[derive(Clone)]
struct Piece {
    slots: SlotSet,
    each: u64,
}

/// The slots that go from one shard to another. `None` is a new shard.
pub type SlotTransfer = (NodeId, Option<NodeId>, SlotSet);

impl ShardLoad {
    /// A shard with these `slots`, of which those that are `pending` are on their way to it.
    pub fn new(shard: Option<NodeId>, slots: &SlotSet, is_draining: bool, pending: &SlotSet, sizes: &Sizes) -> Self {
        let (mut pieces, mut rest, mut load) = (Vec::new(), slots.clone(), 0_u64);
        let mut portions: Vec<_> = sizes.portions.iter().filter(|portion| portion.slots.overlaps(slots)).collect();
        portions.sort_by_key(|portion| Reverse(if portion.slots.len() == 1 { portion.bytes } else { 0 }));
        for portion in portions {
            let (own, each) = (portion.slots.intersect(&rest), portion.bytes / portion.slots.len() as u64);
            rest = rest.minus(&own);
            load = load.saturating_add(each.saturating_mul(own.len() as u64));
            // A slot that may prove impossible to move is moved only if it must be.
            if is_draining || !portion.blocks_migrate {
                pieces.push(Piece { slots: own.minus(pending), each: each.saturating_add(EMPTY_SLOT) });
            }
        }
        pieces.push(Piece { slots: rest.minus(pending), each: EMPTY_SLOT });
        Self { id: shard, is_draining, load: load.saturating_add(EMPTY_SLOT * slots.len() as u64), pieces }
    }
}

/// The moves that empty the draining shards, and bring the others as near to their mean as whole slots allow. No shard
/// both gives and takes.
pub fn transfers(mut shards: Vec<ShardLoad>) -> Vec<SlotTransfer> {
    loop {
        let Some(mut balancer) = MemoryBalancer::unless_even(shards.clone()) else { return Vec::new() };
        balancer.share_out();
        if !balancer.transfers.is_empty() || shards.iter().any(|shard| shard.is_draining) {
            let transfer =
                |((from, to), slots): ((usize, usize), SlotSet)| Some((shards[from].id?, shards[to].id, slots));
            return balancer.transfers.into_iter().filter_map(transfer).collect();
        }
        // The heaviest has nothing that it can give, and the others may still be evened among themselves.
        let Some(heaviest) = (0..shards.len()).max_by_key(|at| shards[*at].load) else { return Vec::new() };
        shards.remove(heaviest);
    }
}

struct MemoryBalancer {
    shards: Vec<ShardLoad>,
    mean: f64,
    /// What each should come to.
    quotas: Vec<u64>,
    takers: Vec<usize>,
    transfers: BTreeMap<(usize, usize), SlotSet>,
}

impl MemoryBalancer {
    fn unless_even(shards: Vec<ShardLoad>) -> Option<Self> {
        let staying = || shards.iter().filter(|shard| !shard.is_draining);
        let total = shards.iter().map(|shard| shard.load).fold(0, u64::saturating_add);
        let mean = total.checked_div(staying().count() as u64)? as f64;
        let is_even = |shard: &ShardLoad| match shard.is_draining {
            true => shard.load == 0,
            false => (shard.load as f64 - mean).abs() <= TOLERATED * mean,
        };
        if shards.iter().all(is_even) {
            return None;
        }
        let quotas = quotas(&shards, mean, total);
        // The shards that survive a shrink are those with the most slots, so they give none until it has ended.
        let is_shrinking = shards.iter().any(|shard| shard.is_draining);
        let takes = |at: &usize| !shards[*at].is_draining && (is_shrinking || shards[*at].load <= quotas[*at]);
        let takers = (0..shards.len()).filter(takes).collect();
        Some(Self { shards, mean, quotas, takers, transfers: BTreeMap::new() })
    }

    fn share_out(&mut self) {
        let mut givers: Vec<_> = (0..self.shards.len()).filter(|at| !self.takers.contains(at)).collect();
        givers.sort_by_key(|at| !self.shards[*at].is_draining);
        for &from in &givers {
            for piece in 0..self.shards[from].pieces.len() {
                while self.give_what_fits(from, piece).is_some() {}
            }
        }
        for from in givers {
            while self.give_a_lump(from).is_some() {}
        }
    }

    /// Gives as much of a piece as takes neither end past its quota. A shard that drains gives it all the same.
    fn give_what_fits(&mut self, from: usize, piece: usize) -> Option<()> {
        let lack = |at: usize| i128::from(self.quotas[at]) - i128::from(self.shards[at].load);
        let to = self.takers.iter().copied().max_by_key(|at| (lack(*at), Reverse(*at)))?;
        let Piece { slots, each } = &self.shards[from].pieces[piece];
        let fitting = usize::try_from(lack(to).min(-lack(from)) / i128::from(*each)).unwrap_or(0);
        let count = fitting.max(self.shards[from].is_draining.into()).min(slots.len());
        (count > 0).then(|| self.give(from, piece, to, count))
    }

    /// Gives the lightest shard the smallest lump that brings the two closer, if one of them is still outside the inner band.
    fn give_a_lump(&mut self, from: usize) -> Option<()> {
        let to = self.takers.iter().copied().min_by_key(|at| self.shards[*at].load)?;
        let (giver, taker) = (self.shards[from].load as f64, self.shards[to].load as f64);
        let is_off = (giver - self.mean).max(self.mean - taker) > AIMED_AT * self.mean;
        let helping = LUMP * self.mean..=giver - taker - LEAST_GAIN * self.mean;
        let pieces = self.shards[from].pieces.iter().enumerate();
        let lumps =
            pieces.filter(|(_, piece)| is_off && !piece.slots.is_empty() && helping.contains(&(piece.each as f64)));
        let (piece, _) = lumps.min_by_key(|(_, piece)| piece.each)?;
        self.give(from, piece, to, 1);
        Some(())
    }

    fn give(&mut self, from: usize, piece: usize, to: usize, count: usize) {
        let piece = &mut self.shards[from].pieces[piece];
        let (slots, bytes) = (piece.slots.take(count), piece.each.saturating_mul(count as u64));
        self.shards[from].load = self.shards[from].load.saturating_sub(bytes);
        self.shards[to].load = self.shards[to].load.saturating_add(bytes);
        let transfer = self.transfers.entry((from, to)).or_default();
        *transfer = transfer.union(&slots);
    }
}

/// Each load, brought into the band. What is then over fills up the lightest, and what is lacking comes off the heaviest.
fn quotas(shards: &[ShardLoad], mean: f64, total: u64) -> Vec<u64> {
    let (low, high) = ((mean * (1.0 - AIMED_AT)) as u64, (mean * (1.0 + AIMED_AT)).ceil() as u64);
    let within =
        |low, high| shards.iter().map(move |shard| if shard.is_draining { 0 } else { shard.load.clamp(low, high) });
    let sum = |(low, high)| within(low, high).fold(0, u64::saturating_add);
    let is_over = sum((low, high)) < total;
    let band = |level| if is_over { (level, high) } else { (low, level) };
    let (mut short, mut enough) = (low, high);
    while short < enough {
        let level = short.midpoint(enough);
        (short, enough) = if sum(band(level)) < total { (level + 1, enough) } else { (short, level) };
    }
    let (low, high) = band(enough);
    within(low, high).collect()
}
