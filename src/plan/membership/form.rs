//! Finds the cluster that the members already make up, or forms one from empty nodes.

use std::collections::BTreeSet;

use super::{loss, old_disks};
use crate::model::{
    Absence, Founder, Holding, NodeId, Phase, Purpose, Record, Recorded, SLOT_COUNT, SlotSet, Snapshot, Step,
    StoredRecord,
};
use crate::plan::facts::location::{Locations, pick_primaries};
use crate::plan::facts::{Cluster, Placement, consent, nodes};
use crate::plan::proposal::{Proposal, RecordChange, Reply};
use crate::plan::record;
use crate::plan::safety::{Extent, Waiting, guard};

/// The record to plan by. Redis is the truth: without a record, or with one of which no node is left, a whole
/// cluster among the members is adopted as it is.
pub fn identify(snapshot: &Snapshot) -> Option<Record> {
    stored_or_adopted(snapshot).map(|record| old_disks::migrate(record, snapshot))
}

fn stored_or_adopted(snapshot: &Snapshot) -> Option<Record> {
    let stored = snapshot.record.get();
    let is_gone = |(id, recorded): (&NodeId, &Recorded)| {
        let is_overdue = || snapshot.absent.get(id).is_none_or(|absent| snapshot.is_overdue(absent));
        recorded.holding == Holding::GivenUp || (!snapshot.nodes.contains_key(id) && is_overdue())
    };
    let outdated = !matches!(snapshot.record, StoredRecord::Unreadable)
        && stored.is_none_or(|record| record.nodes.iter().all(is_gone));
    let Some(adopted) = outdated.then(|| adopt(snapshot)).flatten() else { return stored.cloned() };
    let Some(stored) = stored else { return Some(adopted) };
    // Nodes that have not reached the record's epochs may be ones that it has left behind, with older data.
    let reached = adopted.nodes.keys().filter_map(|id| snapshot.nodes.get(id)).map(|node| node.epoch).max();
    let is_older = stored.shards.values().any(|shard| Some(shard.epoch) >= reached);
    if is_older && consent::to_losing(snapshot, Some(stored), &SlotSet::all()).is_none() {
        return Some(stored.clone());
    }
    Some(Record { identity: stored.identity, generation: stored.generation, spec: stored.spec, ..adopted })
}

fn adopt(snapshot: &Snapshot) -> Option<Record> {
    let vouched = snapshot.members.iter().filter_map(|member| member.node).chain(snapshot.seeds.iter().copied());
    let mut seen = BTreeSet::new();
    let mut whole: Vec<BTreeSet<NodeId>> = Vec::new();
    for id in vouched {
        if seen.contains(&id) {
            continue;
        }
        let nodes = nodes::connected(snapshot, [id]);
        seen.extend(nodes.keys().copied());
        let covered: SlotSet = nodes
            .values()
            .flat_map(|node| node.view.peers.values().map(|peer| &peer.slots).filter(|slots| !slots.is_empty()))
            .collect();
        let knows =
            |other: &BTreeSet<NodeId>| nodes.values().any(|node| node.view.peers.keys().any(|id| other.contains(id)));
        // A node that was forgotten knows the cluster without being known by it, and is no second cluster.
        if covered == SlotSet::all() && !whole.iter().any(knows) {
            let known_by = |id: &NodeId| {
                snapshot.nodes.get(id).is_some_and(|node| node.view.peers.keys().any(|peer| nodes.contains_key(peer)))
            };
            whole.retain(|other| !other.iter().any(known_by));
            whole.push(nodes.into_keys().collect());
        }
    }
    let [nodes] = whole.as_slice() else { return None };
    guard::may_adopt(nodes.iter().filter_map(|id| snapshot.nodes.get(id))).ok()?;
    let mut record = Record::new(*nodes.first()?, Phase::Formed);
    record.nodes = nodes.iter().map(|&id| (id, Recorded::unknown(id))).collect();
    Some(record)
}

/// For a cluster that is not running: not formed yet, half formed, or gone.
pub fn propose(cluster: &Cluster, placement: &Placement) -> Vec<Proposal> {
    match cluster.record {
        None if matches!(cluster.snapshot.record, StoredRecord::Unreadable) => Vec::new(),
        None => begin(cluster, placement, Purpose::Form),
        Some(record) => match &record.phase {
            Phase::Forming(founders) => finish(cluster, placement, record, founders),
            Phase::Formed => begin_again(cluster, placement),
        },
    }
}

fn begin(cluster: &Cluster, placement: &Placement, purpose: Purpose) -> Vec<Proposal> {
    let Some(spec) = placement.spec else { return Vec::new() };
    if let Err(waiting) = guard::may_form(cluster) {
        return vec![Proposal::wait(waiting)];
    } else if let Some(stranger) = cluster.strangers.iter().find(|node| node.slots == SlotSet::all()) {
        return vec![Proposal::wait(guard::may_adopt([*stranger]).err().unwrap_or(Waiting::ClusterOfOne(stranger.id)))];
    } else if placement.short > 0 {
        return Vec::new();
    }
    let wipes: Vec<_> = placement.kept.iter().filter_map(|id| old_disks::wipe(cluster, *id)).collect();
    if !wipes.is_empty() {
        return wipes;
    }
    let locations = Locations::new(cluster);
    let mut idle: Vec<_> = placement.kept.iter().map(|id| locations.of(*id)).collect();
    idle.sort_by_cached_key(|location| (cluster.index(location.id), location.id));
    let mut free = SlotSet::all();
    let founders = pick_primaries(&mut idle, std::iter::empty(), spec.primaries).into_iter().enumerate().map(
        |(position, location)| {
            let share = SLOT_COUNT / spec.primaries + usize::from(position < SLOT_COUNT % spec.primaries);
            Founder { node: location.id, slots: free.take(share) }
        },
    );
    let founders: Vec<_> = founders.collect();
    let Some(identity) = founders.first().map(|founder| founder.node) else { return Vec::new() };
    found(cluster, Record::new(identity, Phase::Formed), founders, purpose)
}

/// Gives the founders their slots. The record names them first, so that another leader can go on from here.
fn found(cluster: &Cluster, mut next: Record, founders: Vec<Founder>, purpose: Purpose) -> Vec<Proposal> {
    let (mut steps, mut proposals) = (Vec::new(), Vec::new());
    for (epoch, Founder { node, slots }) in (1..).zip(&founders) {
        match cluster.snapshot.nodes.get(node) {
            Some(live) if !live.is_alone() || slots.minus(&live.slots).is_empty() => {}
            Some(live) if !live.slots.is_empty() => {
                steps.push(Step::Assign { node: *node, slots: slots.minus(&live.slots) })
            }
            Some(_) => steps.push(Step::Found { node: *node, slots: slots.clone(), epoch }),
            None => proposals.push(Proposal::wait(Waiting::FounderSilent(*node))),
        }
    }
    next.nodes = founders.iter().map(|founder| (founder.node, record::entry(cluster, founder.node))).collect();
    next.spec = cluster.spec();
    next.phase = if steps.is_empty() && proposals.is_empty() { Phase::Formed } else { Phase::Forming(founders) };
    let reply = (purpose == Purpose::Request).then_some(Reply::Done);
    proposals.push(Proposal { reply, ..Proposal::steps(steps, purpose).recording(RecordChange::Found(next.into())) });
    proposals
}

fn finish(cluster: &Cluster, placement: &Placement, record: &Record, founders: &[Founder]) -> Vec<Proposal> {
    // Founders that know other nodes have been serving: this record is from a restore of Consul.
    if cluster.nodes.values().any(|node| !node.is_alone()) {
        return vec![Proposal::record(RecordChange::Found(Record { phase: Phase::Formed, ..record.clone() }.into()))];
    }
    let mut substitutes: Vec<_> = cluster.newcomers.keys().copied().filter(|id| cluster.is_managed(*id)).collect();
    substitutes.sort_by_key(|id| std::cmp::Reverse(cluster.index(*id)));
    let mut founders = founders.to_vec();
    let may_form = guard::may_form(cluster).is_ok();
    let is_gone = |founder: &Founder| {
        let absent = cluster.missing.get(&founder.node).map(|missing| missing.absent);
        may_form && absent.is_some_and(|absent| absent.why == Absence::Replaced || cluster.snapshot.is_overdue(absent))
    };
    for founder in founders.iter_mut().filter(|founder| is_gone(founder)) {
        founder.node = substitutes.pop().unwrap_or(founder.node);
    }
    // If the spec has been lowered meanwhile, no substitute will come.
    let heir = founders.iter().position(|founder| cluster.nodes.contains_key(&founder.node));
    if let Some(heir) = heir.filter(|_| placement.spec.is_some() && placement.short == 0) {
        let left = founders.iter().filter(|founder| is_gone(founder)).chain([&founders[heir]]);
        founders[heir].slots = left.map(|founder| &founder.slots).collect();
        founders.retain(|founder| !is_gone(founder));
    }
    found(cluster, record.clone(), founders, Purpose::Form)
}

/// No node of the record answers. Empty nodes in their place form a new cluster only on the operator's word.
fn begin_again(cluster: &Cluster, placement: &Placement) -> Vec<Proposal> {
    let is_overdue = cluster.missing.values().all(|missing| cluster.snapshot.is_overdue(missing.absent));
    let recover = |purpose| begin(cluster, placement, purpose);
    loss::outage(cluster, placement, &SlotSet::all(), Extent::Cluster, is_overdue, recover)
}
