//! Gives each slot to one claim, by the best evidence that there is for it.

use super::claims::Claim;
use super::lineage::Lineages;
use crate::model::{Holding, SlotSet};
use crate::plan::facts::agreement::Agreement;

/// What one claim comes to.
#[derive(Clone, Default)]
pub struct Share {
    pub slots: SlotSet,
    /// Slots whose keys the claimant has, and which it does not claim.
    pub inherited: SlotSet,
}

/// One share for each claim, in their order. Some slots may be in none.
pub fn share(claims: &[Claim], lineages: &Lineages, agreement: &Agreement) -> Vec<Share> {
    let mut latest = vec![None; lineages.all.len()];
    claims.iter().filter(|claim| claim.is_latest).for_each(|claim| latest[claim.home] = Some(claim));
    let evidence = Evidence { claims, lineages, agreement, latest };
    let (mut shares, mut free) = (vec![Share::default(); claims.len()], SlotSet::all());
    for (kind, rule) in RULES {
        for (claim, share) in claims.iter().zip(&mut shares) {
            let Some(due) = (!free.is_empty()).then(|| rule(&evidence, claim)).flatten() else { continue };
            let due = due.intersect(&free);
            free = free.minus(&due);
            let part = if kind == Kind::Inherited { &mut share.inherited } else { &mut share.slots };
            *part = part.union(&due);
        }
    }
    shares
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Owned,
    Inherited,
}

type Rule = fn(&Evidence, &Claim) -> Option<SlotSet>;

/// The best evidence first. Within one rule the higher epoch wins.
const RULES: [(Kind, Rule); 8] = [
    (Kind::Owned, served),
    (Kind::Owned, moved_to_a_silent_primary),
    (Kind::Owned, recorded_for_a_silent_primary),
    (Kind::Owned, kept_by_a_predecessor),
    (Kind::Inherited, inherited),
    (Kind::Owned, left_with_a_silent_predecessor),
    (Kind::Owned, owner_in_view),
    (Kind::Inherited, deleted_by_hand),
];

struct Evidence<'e> {
    claims: &'e [Claim<'e>],
    lineages: &'e Lineages,
    agreement: &'e Agreement<'e>,
    /// Each lineage's latest claim.
    latest: Vec<Option<&'e Claim<'e>>>,
}

/// What a shard's primary claims, unless a view and the record agree that a silent one has taken it since.
fn served(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    claim.node.filter(|_| claim.is_latest)?;
    let stronger = evidence.claims.iter().take_while(|other| other.epoch > claim.epoch);
    let silent = stronger.filter(|other| other.node.is_none() && other.is_latest && other.slots.overlaps(&claim.slots));
    Some(silent.fold(claim.slots.clone(), |slots, other| {
        let lineage = &evidence.lineages.all[other.home];
        slots.minus(&other.slots.intersect(&lineage.range()).minus(&lineage.outbound))
    }))
}

fn moved_to_a_silent_primary(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    (claim.node.is_none() && claim.is_latest).then(|| evidence.arrived(claim.home))
}

fn recorded_for_a_silent_primary(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    let lineage = &evidence.lineages.all[claim.home];
    let is_due = claim.node.is_none() && claim.is_latest;
    is_due.then(|| if lineage.is_blank() { claim.slots.clone() } else { lineage.slots.clone() })
}

/// A primary that comes back keeps the slots that its successor never heard of, and is then a shard of its own.
fn kept_by_a_predecessor(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    claim.node.filter(|_| !claim.is_latest)?;
    Some(claim.slots.intersect(&evidence.lineages.all[claim.home].range()))
}

/// A primary may have the keys of slots that it does not claim: it has succeeded one that had not told it of them, or
/// their move was closed on the source alone.
fn inherited(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    let (node, lineage) = (claim.node.filter(|_| claim.is_latest)?, &evidence.lineages.all[claim.home]);
    let closed_by_hand = node.importing.iter().filter_map(|(source, marked)| {
        let source = evidence.claims.iter().find(|other| other.id == *source)?.node?;
        Some(source.view.peers.get(&node.id)?.slots.intersect(marked))
    });
    let closed_by_hand: Vec<_> = closed_by_hand.collect();
    let remembered = match evidence.lineages.holding(claim.id) {
        _ if lineage.primary == claim.id => lineage.inherited.clone(),
        Holding::Copy => lineage.slots.clone(),
        _ => return Some(closed_by_hand.iter().collect()),
    };
    let given_away = evidence.let_go(claim.home).intersect(&lineage.outbound);
    let due = remembered.minus(&given_away).union(&evidence.arrived(claim.home));
    // The record may be outdated, and the slots may since have gone on to a primary that does not answer.
    let is_source = |home| lineage.inbound.iter().any(|(source, _)| *source == home);
    let is_later = |other: &&Claim| other.epoch > if is_source(other.home) { claim.epoch } else { lineage.epoch };
    let silent = evidence.claims.iter().filter(|other| other.node.is_none() && other.home != claim.home);
    let due = due.minus(&silent.filter(is_later).map(|other| &other.slots).collect());
    Some(closed_by_hand.iter().chain([&due]).collect())
}

/// A successor that was not in sync gets only what it claims. The rest waits for the node that has its keys.
fn left_with_a_silent_predecessor(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    let lineage = &evidence.lineages.all[claim.home];
    (claim.node.is_none() && lineage.primary == claim.id).then(|| lineage.slots.union(&evidence.arrived(claim.home)))
}

/// A move that was made by hand, or that an outdated record lacks, shows only in the views.
fn owner_in_view(_: &Evidence, claim: &Claim) -> Option<SlotSet> {
    claim.node.is_none().then(|| claim.slots.clone())
}

/// `CLUSTER DELSLOTS` takes a slot from a primary, and leaves it the keys. No other primary can have them while all answer.
fn deleted_by_hand(evidence: &Evidence, claim: &Claim) -> Option<SlotSet> {
    let (node, lineage) = (claim.node.filter(|_| claim.is_latest)?, &evidence.lineages.all[claim.home]);
    let owned: SlotSet = node.view.peers.values().map(|row| &row.slots).collect();
    let is_sure = lineage.primary == claim.id && evidence.claims.iter().all(|other| other.node.is_some());
    is_sure.then(|| lineage.slots.minus(&lineage.outbound).minus(&owned))
}

impl Evidence<'_> {
    /// The slots of recorded moves to a shard that their source has let go of, or that a view gives to the shard.
    fn arrived(&self, home: usize) -> SlotSet {
        let moves = self.lineages.all[home].inbound.iter();
        let arrived = moves.map(|(source, slots)| {
            let rows = self.agreement.views().flat_map(|view| &view.peers);
            let ours = rows.filter(|(id, _)| self.lineages.homes.get(id) == Some(&home));
            slots.intersect(&ours.map(|(_, row)| &row.slots).chain([&self.let_go(*source)]).collect())
        });
        arrived.collect::<Vec<_>>().iter().collect()
    }

    /// The slots that a shard's primary gives to no member of its shard. None, if it does not answer.
    fn let_go(&self, home: usize) -> SlotSet {
        let Some(primary) = self.latest[home].and_then(|claim| claim.node) else { return SlotSet::default() };
        let is_member = |id| id == &primary.id || self.lineages.homes.get(id) == Some(&home);
        let kept = primary.view.peers.iter().filter(|(id, _)| is_member(id)).map(|(_, row)| &row.slots);
        SlotSet::all().minus(&kept.chain([&primary.slots]).collect())
    }
}
