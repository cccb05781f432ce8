//! Figures and nodes as people read them.

use std::time::Duration;

use bytesize::ByteSize;

use crate::model::{
    Census, Count, Fall, LastBackup, Load, NodeId, NodeName, NodeStatus, Progress, ShardState, Standing, Status,
    Timestamp,
};

/// `1,234,567`.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `1.5 MiB`.
pub fn bytes(number: u64) -> String {
    ByteSize(number).to_string()
}

/// The two largest units: `2s 340ms`, `3h 5m`.
pub fn duration(span: Duration) -> String {
    let whole = if span.as_secs() < 10 { span.subsec_millis() } else { 0 };
    let span = Duration::new(span.as_secs(), whole * 1_000_000);
    humantime::format_duration(span).to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// How long ago something was, in whole seconds.
pub fn age(then: Timestamp, now: Timestamp) -> String {
    duration(Duration::from_secs(now.since(then).as_secs()))
}

/// `cache-20261229T030000.125Z in s3://backups, 3h 5m old`.
pub fn backup(last: &LastBackup, now: Timestamp) -> String {
    let flaw = if last.one_instant { "" } else { ", not of one instant" };
    format!("{} in {}, {} old{flaw}", last.id, last.location, age(last.taken_at, now))
}

/// `from 30,000 to 12`, or `from 10,000 to 0 in shard B`.
pub fn fall(Fall { shard, from, to }: &Fall) -> String {
    let place = shard.as_ref().map(|shard| format!(" in shard {shard}")).unwrap_or_default();
    format!("from {} to {}{place}", count(*from), count(*to))
}

/// The backup since which the cluster's keys have fallen steeply, and a sentence on that.
pub fn fall_since_backup(status: &Status) -> Option<(&str, String)> {
    let primaries = status.shards.iter().map(|shard| {
        let row = status.nodes.iter().find(|node| node.id == Some(shard.primary));
        let keys = row.filter(|_| shard.state == ShardState::Serving)?.keys;
        Some((shard.name.to_string(), Count { slots: shard.slots.len(), keys, volatile_keys: 0 }))
    });
    // The keys of a shard that does not answer are not known to be gone.
    let now = primaries.collect::<Option<Census>>().filter(|_| !status.shards.is_empty())?;
    let (id, steep) = status.last_backup.as_ref()?.fall_to(&now)?;
    Some((id, format!("the keys have fallen {} since the backup {id}", fall(&steep))))
}

/// `3 of 4 primaries, 3 of 4 replicas`.
pub fn counts(status: &Status) -> String {
    let Status { primaries, replicas, .. } = status;
    let left = status.halted.or(status.progress).map(|moves| moves.slots_total.saturating_sub(moves.slots_done));
    let left = left.map(|left| format!(", {} slots still to move", count(left))).unwrap_or_default();
    match status.spec {
        Some(spec) => {
            format!("{primaries} of {} primaries, {replicas} of {} replicas{left}", spec.primaries, spec.replicas)
        }
        None => format!("{primaries} primaries, {replicas} replicas, no spec"),
    }
}

/// `the loss of the host "a" would stop it`, if there is such a host.
pub fn exposure(status: &Status) -> Option<String> {
    match &status.fatal_hosts[..] {
        [] => None,
        [host] => Some(format!("the loss of the host {host:?} would stop it")),
        [host, others @ ..] => {
            Some(format!("the loss of any one of {} hosts, such as {host:?}, would stop it", others.len() + 1))
        }
    }
}

/// `1,024 of 4,096 slots, 250 of about 1,000 keys, 50 keys/s, 15s left`.
pub fn progress(progress: &Progress) -> String {
    let left = progress.seconds_left.map(|left| format!(", {} left", duration(Duration::from_secs(left))));
    format!(
        "{} of {} slots, {} of about {} keys, {} keys/s{}",
        count(progress.slots_done),
        count(progress.slots_total),
        count(progress.keys_done),
        count(progress.keys_total),
        count(progress.keys_per_second as u64),
        left.unwrap_or_default(),
    )
}

/// `1,024 of 4,096 slots; none is moving now`.
pub fn halted(progress: &Progress) -> String {
    format!("{} of {} slots; none is moving now", count(progress.slots_done), count(progress.slots_total))
}

/// Commands a second, processor share, clients, evictions a second, and bytes in and out a second.
pub fn load(load: &Load) -> [String; 6] {
    [
        count(load.operations_per_second),
        format!("{}%", load.cpu_percent),
        count(load.clients),
        count(load.evictions_per_second),
        bytes(load.input_bytes_per_second),
        bytes(load.output_bytes_per_second),
    ]
}

/// How a message names a node.
pub fn name(node: &NodeStatus) -> String {
    let (host, address, allocation) = (node.host.as_deref(), node.address.as_ref(), node.allocation.as_ref());
    NodeName { id: node.id, shard: node.shard, index: node.index, host, address, allocation }.to_string()
}

/// The share of `maxmemory` that is in use, if there is a limit.
pub fn fullness(node: &NodeStatus) -> Option<f64> {
    node.memory.max.filter(|max| *max > 0).map(|max| node.memory.used as f64 / max as f64)
}

/// `1.5 GiB (75%)`; nothing for a node that does not answer.
pub fn memory(node: &NodeStatus) -> String {
    match fullness(node) {
        _ if node.role == Standing::Missing => String::new(),
        Some(share) => format!("{} ({:.0}%)", bytes(node.memory.used), share * 100.0),
        None => bytes(node.memory.used),
    }
}

/// How far a replica is behind; nothing for other nodes.
pub fn lag(node: &NodeStatus) -> String {
    match node.role {
        Standing::Replica if node.in_sync => node.lag_bytes.map(bytes).unwrap_or_default(),
        Standing::Replica => "not in sync".to_owned(),
        _ => String::new(),
    }
}

/// What else sets a node apart: `leader, leaving`.
pub fn notes(node: &NodeStatus, status: &Status) -> String {
    let leads = node.agent && node.address.as_ref() == Some(&status.leader.address);
    let notes = [(leads, "leader"), (node.leaving, "leaving"), (!node.agent, "no agent")];
    let notes = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned());
    let behind = node.behind.iter().map(|change| format!("behind on {change}"));
    notes.chain(node.troubles.iter().map(ToString::to_string)).chain(behind).collect::<Vec<_>>().join(", ")
}

/// The [`name`] of the node with this ID.
pub fn name_of(id: NodeId, status: &Status) -> String {
    status.nodes.iter().find(|node| node.id == Some(id)).map_or_else(|| id.short(), name)
}
