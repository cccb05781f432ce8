//! What will turn a planned change or a busy day into an outage, though all is well now.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;

use super::ailments::replica_buffer;
use crate::model::{CLOSED_PORT, HostTimeout, Node, Right, Risk, RiskName, Setting, list};
use crate::plan::facts::Cluster;
use crate::plan::membership::old_disks;

const DISK_NEARLY_FULL: u8 = 85;
/// A busy primary writes this much in the second that even a small sync takes.
const SMALL_BUFFER: u64 = 32 << 20;

pub fn find(cluster: &Cluster) -> Vec<Risk> {
    let mut risks = Vec::new();
    let mut check = |name: RiskName, has: &dyn Fn(&Node) -> bool, message: &str, remedy: &str| {
        let nodes: Vec<_> = cluster.nodes.values().filter(|node| has(node)).map(|node| node.id).collect();
        if !nodes.is_empty() {
            risks.push(name.because(format!("{message}: {}", cluster.names(nodes)), remedy));
        }
    };
    let replicas = cluster.spec().map_or(u64::MAX, |spec| spec.copies() as u64 - 1);
    check(
        RiskName::RiskySetting,
        &|node| node.setup.needs_replicas && node.setup.number(Setting::MinReplicasToWrite).unwrap_or(1) >= replicas,
        "min-replicas-to-write leaves no replica to spare, so a shard refuses writes whenever one of its nodes is replaced",
        "Give each shard one replica more than that setting asks for, or lower it",
    );
    check(
        RiskName::RiskySetting,
        &|node| replica_buffer(node).is_some_and(|bytes| bytes < SMALL_BUFFER),
        &format!(
            "`client-output-buffer-limit replica` is under {}, so a new replica may never get in sync under load",
            ByteSize(SMALL_BUFFER)
        ),
        "Raise it to what the primary writes during a full sync; Redis's default is 256mb",
    );
    check(
        RiskName::RiskySetting,
        &|node| {
            let times = node.setup.number(Setting::ReplTimeout).zip(node.setup.number(Setting::ReplPingReplicaPeriod));
            times.is_some_and(|(timeout, ping)| timeout <= ping)
        },
        "repl-timeout is not above repl-ping-replica-period, so replicas lose their links whenever writes stop",
        "Raise repl-timeout; Redis's default is 60",
    );
    check(
        RiskName::RiskySetting,
        &|node| {
            let shard = cluster.shards.get(&node.id).filter(|shard| !shard.replicas.is_empty());
            shard.is_some_and(|shard| shard.replicas.iter().all(|replica| replica.candidacy.forbidden))
        },
        "every replica of these primaries has cluster-replica-no-failover, so none takes over after a crash",
        "Turn it off on one replica of each",
    );
    check(
        RiskName::Connections,
        &|node| node.health.max_connections > 0 && node.health.connections >= node.health.max_connections / 10 * 9,
        "connections are near maxclients, and a handover needs new ones",
        "Raise maxclients and the limit on open files, or close idle clients",
    );
    let space = |node: &Node| cluster.member(node.id)?.disk_space;
    check(
        RiskName::Disk,
        &|node| {
            space(node).is_some_and(|space| space.percent_used >= DISK_NEARLY_FULL || space.free() < node.memory.data)
        },
        &format!("the data folder's disk is {DISK_NEARLY_FULL}% full, or has no room for a second copy of the data"),
        "Free or add space. A sync and a rewrite of the append-only file each write the data once more",
    );
    risks.extend(unwiped(cluster));
    risks.extend(host_timeout(cluster));
    risks
}

fn unwiped(cluster: &Cluster) -> Option<Risk> {
    let is_left = |node: &&&Node| old_disks::cannot_be_wiped(node) && old_disks::is_unwiped(cluster, node);
    let nodes: Vec<_> = cluster.newcomers.values().filter(is_left).map(|node| node.id).collect();
    let names = (!nodes.is_empty()).then(|| cluster.names(nodes))?;
    Some(RiskName::Disk.because(
        format!(
            "these nodes were reset and still have their old keys on disk, which a restart would bring back: {names}"
        ),
        "Grant +bgsave, +bgrewriteaof and +flushall to the agent's user, and do not rename those commands",
    ))
}

/// Why `host-timeout` would not do what it was set for.
fn host_timeout(cluster: &Cluster) -> Option<Risk> {
    let spec = cluster.spec().filter(|spec| spec.host_timeout.is_some())?;
    if spec.primaries < HostTimeout::LEAST_PRIMARIES {
        let message = "host-timeout does nothing with fewer than three primaries";
        return Some(RiskName::RiskySetting.because(message, "Raise primary-count to 3, or take the setting out"));
    }
    let hosts: BTreeSet<_> = cluster.snapshot.members.iter().flat_map(|member| &member.unwatched).collect();
    let names = (!hosts.is_empty()).then(|| list(hosts.into_iter().collect(), String::clone))?;
    Some(RiskName::RiskySetting.because(
        format!(
            "host-timeout cannot judge the silence of {names}: some agent gets no answer from the closed port \
             {CLOSED_PORT} there"
        ),
        format!(
            "If the hosts are up, let TCP port {CLOSED_PORT} through the firewalls between them. Nothing need listen on it"
        ),
    ))
}

/// The optional rights that the agent's user lacks on some node.
pub fn missing_rights(cluster: &Cluster) -> Vec<Right> {
    let nodes = cluster.nodes.values().chain(cluster.newcomers.values());
    let mut rights = super::live::missing_rights(cluster);
    rights.extend(nodes.flat_map(|node| &node.setup.denied));
    Vec::from_iter(rights)
}

/// The hosts that have every copy of a shard, or so many primaries that the rest could elect no replica.
pub fn fatal_hosts(cluster: &Cluster) -> Vec<String> {
    let mut hosts = BTreeMap::<&str, (usize, bool)>::new();
    for shard in cluster.serving().filter(|shard| shard.primary().is_some()) {
        let Some(host) = cluster.host(shard.id) else { continue };
        let (primaries, has_whole_shard) = hosts.entry(host).or_default();
        *primaries += 1;
        *has_whole_shard |= shard.nodes().all(|node| !shard.is_copy(node) || cluster.host(node.id) == Some(host));
    }
    let voters = cluster.serving().count();
    hosts.retain(|_, (primaries, has_whole_shard)| *has_whole_shard || 2 * *primaries >= voters);
    hosts.into_keys().map(str::to_owned).collect()
}
