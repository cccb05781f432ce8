//! Finds the cluster that the members already make up, or forms one from empty nodes.

use std::collections::BTreeSet;

use super::cluster::{Cluster, list};
use super::draft::Draft;
use super::location::{Locations, pick_primaries};
use super::placement::Placement;
use super::{consent, guard, loss, membership, old_disks, pause, record};
use crate::model::{
    Absence, Answer, Founder, NodeId, Phase, Purpose, Reason, Record, Recorded, SLOT_COUNT, SlotSet, Snapshot, Step,
    StoredRecord,
};

/// The record to plan by. Redis is the truth: without a record, or with one of which no node is left, a whole
/// cluster among the members is adopted as it is.
pub fn identify(snapshot: &Snapshot) -> Option<Record> {
    let stored = snapshot.record.get();
    let is_gone = |id: &NodeId| {
        !snapshot.nodes.contains_key(id) && snapshot.absent.get(id).is_none_or(|absent| snapshot.is_overdue(absent))
    };
    let outdated = !matches!(snapshot.record, StoredRecord::Unreadable)
        && stored.is_none_or(|record| record.nodes.keys().all(is_gone));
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
        let nodes = membership::connected(snapshot, [id]);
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

/// Plans for a cluster that is not running: not formed yet, half formed, or gone. Gives the record as it should be.
pub fn plan(cluster: &Cluster, placement: &Placement, draft: &mut Draft) -> Option<Record> {
    let next = match cluster.record {
        None if matches!(cluster.snapshot.record, StoredRecord::Unreadable) => None,
        None => begin(cluster, placement, Purpose::Form, draft),
        Some(record) => match &record.phase {
            Phase::Forming(founders) => Some(finish(cluster, placement, record, founders, draft)),
            Phase::Formed => Some(begin_again(cluster, placement, draft).unwrap_or_else(|| record.clone())),
        },
    };
    let dropped = draft.steps.len();
    pause::obey(cluster, draft);
    if draft.steps.len() < dropped { cluster.record.cloned() } else { next }
}

fn begin(cluster: &Cluster, placement: &Placement, purpose: Purpose, draft: &mut Draft) -> Option<Record> {
    let spec = placement.spec?;
    if let Err(waiting) = guard::may_form(cluster) {
        draft.note(waiting.condition(cluster));
        return None;
    }
    if let Some(stranger) = cluster.strangers.iter().find(|node| node.slots == SlotSet::all()) {
        if let Err(waiting) = guard::may_adopt([*stranger]) {
            draft.note(waiting.condition(cluster));
            return None;
        }
        let message = format!("no cluster is formed, because {} is a cluster by itself", cluster.name(stranger.id));
        draft.note(
            Reason::SeveralClusters
                .blocks(message, "Stop the agents of all such clusters but one, which is then adopted"),
        );
        return None;
    }
    if placement.short > 0 || placement.kept.iter().filter(|id| old_disks::wipe(cluster, **id, draft)).count() > 0 {
        return None;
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
    let identity = founders.first()?.node;
    Some(found(cluster, Record::new(identity, Phase::Formed), founders, purpose, draft))
}

/// Gives the founders their slots. The record names them first, so that another leader can go on from here.
fn found(cluster: &Cluster, mut next: Record, founders: Vec<Founder>, purpose: Purpose, draft: &mut Draft) -> Record {
    let mut done = true;
    for (epoch, Founder { node, slots }) in (1..).zip(&founders) {
        match cluster.snapshot.nodes.get(node) {
            Some(live) if !live.is_alone() || slots.minus(&live.slots).is_empty() => continue,
            Some(live) if !live.slots.is_empty() => {
                draft.take(Step::Assign { node: *node, slots: slots.minus(&live.slots) }, purpose);
            }
            Some(_) => draft.take(Step::Found { node: *node, slots: slots.clone(), epoch }, purpose),
            None => draft.note(Reason::NodeMissing.blocks(
                format!("{}, one of the first primaries, does not answer", cluster.name(*node)),
                "Start it again; after the grace period an empty node takes its place",
            )),
        }
        done = false;
    }
    next.nodes = founders.iter().map(|founder| (founder.node, record::entry(cluster, founder.node))).collect();
    next.spec = cluster.spec();
    next.phase = if done { Phase::Formed } else { Phase::Forming(founders) };
    next
}

fn finish(
    cluster: &Cluster,
    placement: &Placement,
    record: &Record,
    founders: &[Founder],
    draft: &mut Draft,
) -> Record {
    // Founders that know other nodes have been serving: this record is from a restore of Consul.
    if cluster.nodes.values().any(|node| !node.is_alone()) {
        return Record { phase: Phase::Formed, ..record.clone() };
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
    found(cluster, record.clone(), founders, Purpose::Form, draft)
}

/// No node of the record answers. Empty nodes in their place form a new cluster only on the operator's word.
fn begin_again(cluster: &Cluster, placement: &Placement, draft: &mut Draft) -> Option<Record> {
    let holders = || cluster.missing.values().map(|missing| missing.absent);
    let overdue = holders().all(|absent| cluster.snapshot.is_overdue(absent));
    let addresses = list(holders().filter_map(|absent| absent.address.as_ref()).collect(), ToString::to_string);
    let holders = format!(", the whole cluster, last held by {addresses}");
    let purpose = loss::give_up(cluster, placement, &SlotSet::all(), &holders, overdue, draft)?;
    let next = begin(cluster, placement, purpose, draft)?;
    draft.answer = (purpose == Purpose::Request).then_some(Answer::Done);
    Some(next)
}
