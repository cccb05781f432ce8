//! Builds a snapshot from words such as `0:primary 3:replica-of-0,host=a 6:empty`, and prints plans the same way.

use std::sync::Arc;
use std::time::Duration;

use crate::diagnose::imagined::snapshot_of;
use crate::diagnose::plan_and_explain as plan;
use crate::model::{
    Absence, Action, Condition, Direction, Flavor, Link, Memory, MoveIntent, Node, NodeId, NodeStatus, OnDataLoss,
    Plan, ProcessId, Reason, Record, RecordedShard, Request, Role, SLOT_COUNT, ShardId, SlotSet, Snapshot, Spec,
    Standing, Step, StoredRecord, Timestamp, Transfer, TransferKind, Version, View,
};
use crate::plan::promotion::local::{self, Decision};

pub fn node(index: u16) -> NodeId {
    let mut id = [1; 20];
    id[..2].copy_from_slice(&index.to_be_bytes());
    NodeId(id)
}

fn index(node: NodeId) -> u16 {
    u16::from_be_bytes([node.0[0], node.0[1]])
}

/// Roles: `primary` (the slots are shared evenly), `slotless`, `replica-of-N`, `empty`, `spare`.
/// After commas: `leaving`, `syncing`, `missing`, `agentless`, `host=NAME`, `v=MAJOR`, `index=N`.
pub fn rows(text: &str) -> Vec<NodeStatus> {
    let primaries = text.matches(":primary").count().max(1);
    let (mut free, mut odd) = (SlotSet::all(), SLOT_COUNT % primaries);
    let row = |word: &str| {
        let (number, rest) = word.split_once(':').unwrap();
        let number: u16 = number.parse().unwrap();
        let words: Vec<_> = rest.split(',').collect();
        let value = |name| words.iter().find_map(|word| word.strip_prefix(name));
        let primary = value("replica-of-").map(|primary| node(primary.parse().unwrap()));
        let mut slots = SlotSet::default();
        if words[0] == "primary" {
            slots = free.take(SLOT_COUNT / primaries + odd.min(1));
            odd = odd.saturating_sub(1);
        }
        NodeStatus {
            id: Some(node(number)),
            address: Some(format!("n{number}:7000").parse().unwrap()),
            index: Some(value("index=").map_or(number.into(), |index| index.parse().unwrap())),
            allocation: None,
            host: Some(value("host=").map_or(format!("n{number}"), str::to_owned)),
            zone: None,
            role: match words[0] {
                _ if words.contains(&"missing") => Standing::Missing,
                "primary" | "slotless" => Standing::Primary,
                "empty" => Standing::Newcomer,
                "spare" => Standing::Spare,
                _ => Standing::Replica,
            },
            shard: None,
            primary,
            in_sync: primary.is_some() && !words.contains(&"syncing"),
            lag_bytes: None,
            keys: slots.len() as u64,
            slots,
            memory: Memory::default(),
            version: Some(Version {
                flavor: Flavor::Redis,
                major: value("v=").map_or(7, |major| major.parse().unwrap()),
                minor: 2,
                patch: 0,
            }),
            agent: !words.contains(&"missing") && !words.contains(&"agentless"),
            leaving: words.contains(&"leaving"),
            certificate_expiry: None,
            troubles: Vec::new(),
            behind: Vec::new(),
            load: None,
            page: None,
        }
    };
    text.split_whitespace().map(row).collect()
}

/// A cluster with this spec. It has a record unless all its nodes are empty.
pub fn cluster(text: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = snapshot_of(&rows(text), text.contains(":primary").then(|| node(0)));
    snapshot.spec.good = Some(Spec::new(primaries, replicas).unwrap());
    snapshot
}

/// The plan's steps, such as `move 1365 0>6`.
pub fn steps(snapshot: &Snapshot) -> Vec<String> {
    plan(snapshot).steps.into_iter().map(|planned| word(planned.step)).collect()
}

pub fn word(step: Step) -> String {
    match step {
        Step::Found { node, slots, .. } | Step::Assign { node, slots } => {
            format!("assign {} {}", slots.len(), index(node))
        }
        Step::Meet { to, .. } => format!("meet {}", index(to)),
        Step::Replicate { node, primary } => format!("{} follows {}", index(node), index(primary)),
        Step::Move(transfer) => {
            let verb = if transfer.direction.is_forward() { "move" } else { "take back" };
            format!("{verb} {} {}>{}", transfer.slots.len(), index(transfer.from), index(transfer.to))
        }
        Step::Halt { from, to } => format!("halt {}>{}", index(from), index(to)),
        Step::Mark { from, to, .. } => format!("mark {}>{}", index(from), index(to)),
        Step::Wake { node, beside } => format!("wake {}>{}", index(node), index(beside)),
        Step::Clear { node, .. } => format!("clear {}", index(node)),
        Step::Discard { node, slots, .. } => format!("discard {} {}", slots.len(), index(node)),
        Step::Promote { from, to, proof, .. } => format!("{proof} {}>{}", index(from), index(to)),
        Step::Forget { node, .. } => format!("forget {}", index(node)),
        Step::Reset { node } => format!("reset {}", index(node)),
        Step::Flush { node } => format!("flush {}", index(node)),
        Step::Wipe { node } => format!("wipe {}", index(node)),
    }
}

pub fn has(plan: &Plan, reason: Reason) -> bool {
    plan.conditions.iter().any(|condition| condition.reason == reason)
}

pub const NOTHING: [&str; 0] = [];

pub fn moves(snapshot: &Snapshot) -> Vec<String> {
    steps(snapshot).into_iter().filter(|step| step.starts_with("move")).collect()
}

pub fn resets(snapshot: &Snapshot) -> Vec<String> {
    steps(snapshot).into_iter().filter(|step| step.starts_with("reset")).collect()
}

pub fn ask_for_failover(snapshot: &mut Snapshot, from: u16, to: u16) {
    let action = Action::FailOver { from: node(from), to: node(to) };
    snapshot.request = Some(Request { identity: node(0), made_at: Timestamp(0), action, answer: None });
}

/// Changes what `viewer` believes.
pub fn mislead(snapshot: &mut Snapshot, viewer: u16, change: impl FnOnce(&mut View)) {
    change(Arc::make_mut(&mut snapshot.nodes.get_mut(&node(viewer)).unwrap().view));
}

pub fn record_of(snapshot: &mut Snapshot) -> &mut Record {
    let StoredRecord::Present(record) = &mut snapshot.record else { panic!("there is no record") };
    record
}

pub fn record_move(snapshot: &mut Snapshot, from: u16, to: u16, slots: &str) {
    let (slots, kind) = (slots.parse().unwrap(), TransferKind::Fresh);
    let transfer = Transfer { from: node(from), to: node(to), slots, kind, direction: Direction::Forward };
    let record = record_of(snapshot);
    // A leader names a target's shard before its first slot.
    if let Some(target) = record.nodes.get_mut(&node(to)).filter(|target| target.member_of.is_none()) {
        let name = ShardId(record.shards.len() as u32);
        target.member_of = Some(name);
        record.shards.insert(name, RecordedShard::of(node(to)));
    }
    record.moves.push(MoveIntent { from_shard: None, to_shard: None, transfer });
}

/// Every missing node has been away for longer than the grace period.
pub fn outwait(snapshot: &mut Snapshot) {
    snapshot.absent.values_mut().for_each(|absent| absent.since = 2 * snapshot.grace);
}

/// The grace period has passed, and the spec gives lost slots up.
pub fn accept_losses(snapshot: &mut Snapshot) {
    snapshot.spec.good.as_mut().unwrap().on_data_loss = OnDataLoss::Recreate;
    outwait(snapshot);
}

/// The cluster `now`, under the record that a leader wrote when it was as `before`.
pub fn after(before: &str, now: &str, primaries: usize, replicas: usize) -> Snapshot {
    let mut snapshot = cluster(now, primaries, replicas);
    *record_of(&mut snapshot) = plan(&cluster(before, primaries, replicas)).record.unwrap();
    snapshot
}

/// Stores the record that the plan gives.
pub fn store(snapshot: &mut Snapshot) {
    if let Some(record) = plan(snapshot).record {
        snapshot.record = StoredRecord::Present(record);
    }
}

/// Has a primary claim these slots under this epoch, and every node know it.
pub fn claim(snapshot: &mut Snapshot, index: u16, slots: &str, epoch: u64) {
    let slots: SlotSet = slots.parse().unwrap();
    for viewer in snapshot.nodes.values_mut() {
        if viewer.id == node(index) {
            (viewer.slots, viewer.epoch) = (slots.clone(), epoch);
        }
        for (id, row) in &mut Arc::make_mut(&mut viewer.view).peers {
            row.slots = row.slots.minus(&slots);
            if *id == node(index) {
                (row.slots, row.epoch) = (slots.clone(), epoch);
            }
        }
    }
}

/// The process of a missing primary has just died, and its replicas were in sync until then.
pub fn kill(snapshot: &mut Snapshot, index: u16) {
    let absent = snapshot.absent.get_mut(&node(index)).unwrap();
    (absent.why, absent.since, absent.quiet_for) = (Absence::Refused, Duration::from_secs(1), Duration::from_secs(1));
    for replica in snapshot.nodes.values_mut().filter(|replica| replica.follows() == Some(node(index))) {
        (replica.role, replica.keys) = (Role::Replica { of: node(index), link: Link::Broken }, 5);
    }
}

/// What the agent of a dead node does, as `steps` would print it.
pub fn crashed(snapshot: &Snapshot, index: u16) -> Option<String> {
    match local::crashed(snapshot, node(index), &View::default()) {
        Decision::Take(step) => Some(word(step)),
        _ => None,
    }
}

pub fn condition(snapshot: &Snapshot, reason: Reason) -> Condition {
    let conditions = plan(snapshot).conditions;
    conditions.iter().find(|one| one.reason == reason).unwrap_or_else(|| panic!("{conditions:?}")).clone()
}

pub fn live(snapshot: &mut Snapshot, index: u16) -> &mut Node {
    snapshot.nodes.get_mut(&node(index)).unwrap()
}

/// The record knows an earlier process of this node.
pub fn restart(snapshot: &mut Snapshot, index: u16) {
    let process = ProcessId::of(live(snapshot, index));
    record_of(snapshot).nodes.get_mut(&node(index)).unwrap().process = Some(process);
    live(snapshot, index).health.run_id.insert(0, 'f');
}
