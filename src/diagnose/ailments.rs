//! Names what keeps a node that answers from serving, with a remedy that fits.

use bytesize::ByteSize;

use crate::model::{Ailment, Condition, Node, Reason, Setting, SyncFault};
use crate::plan::facts::Cluster;

pub fn too_small(cluster: &Cluster, node: &Node) -> Condition {
    let shard = cluster.home(node.id).unwrap_or(node.id);
    let (limit, effect) = match node.is_primary() {
        true => (
            cluster.record.and_then(|record| record.memory_limit(node.id)?.bytes),
            if node.health.has_evicted { "it has evicted keys" } else { "it takes no more writes" },
        ),
        false => (cluster.nodes.get(&shard).and_then(|primary| primary.memory.max), "no planned handover promotes it"),
    };
    let limit = limit.map_or("no limit".to_owned(), |bytes| format!("a limit of {}", ByteSize(bytes)));
    Reason::MaxmemoryTooLow.blocks(
        format!(
            "{} has a maxmemory of {}, which is below what its shard has come to hold under {limit}, so {effect}",
            cluster.name(node.id),
            ByteSize(node.memory.max.unwrap_or_default())
        ),
        "Raise its maxmemory, which the job takes from redis_memory_mb; a rolling update stops at this node until then. \
         To make a cache smaller, put `when-full: evict` in the spec",
    )
}

pub fn condition(cluster: &Cluster, node: &Node, ailment: Ailment) -> Condition {
    const FREE_THE_DISK: &str = "Free space on its disk, or mend the disk; its log has the error";
    let (name, serves) = (cluster.name(node.id), !node.slots.is_empty());
    let refuses = |code| format!("{name} refuses writes with {code}");
    let policy = node.setup.settings.get(&Setting::MaxmemoryPolicy).map_or("unknown", String::as_str);
    match ailment {
        Ailment::CannotAppend if serves => Reason::CannotPersist.blocks(
            format!("{}, because it cannot write its append-only file", refuses("MISCONF")),
            format!("{FREE_THE_DISK}. A healthy replica takes over meanwhile, if there is one"),
        ),
        Ailment::CannotSnapshot if serves => Reason::CannotPersist.blocks(
            format!("{}, because it cannot save its snapshot", refuses("MISCONF")),
            format!(
                "{FREE_THE_DISK}. A healthy replica takes over meanwhile, if there is one. To go on without snapshots, \
                 set `stop-writes-on-bgsave-error no`"
            ),
        ),
        Ailment::CannotAppend => {
            Reason::CannotPersist.warns(format!("{name} cannot write its append-only file"), FREE_THE_DISK)
        }
        Ailment::CannotSnapshot | Ailment::SnapshotFailed => Reason::CannotPersist.warns(
            format!("the last snapshot of {name} failed"),
            format!("{FREE_THE_DISK}. If it could not fork, give it more memory. A `BGSAVE` that works clears this"),
        ),
        Ailment::RewriteFailed => Reason::CannotPersist
            .warns(format!("{name} cannot rewrite its append-only file, which goes on growing"), FREE_THE_DISK),
        Ailment::Full => Reason::MemoryFull.blocks(
            format!(
                "{}: it has reached its maxmemory of {}, and its maxmemory-policy {policy} finds nothing to evict",
                refuses("OOM"),
                ByteSize(node.memory.max.unwrap_or_default())
            ),
            "Raise maxmemory, delete keys or add primaries. For a cache, set a maxmemory-policy such as allkeys-lru",
        ),
        Ailment::TooFewReplicas { good } => Reason::MinReplicas.blocks(
            format!("{}: min-replicas-to-write asks for more than the {good} that keep up", refuses("NOREPLICAS")),
            "Get its replicas in sync, or lower min-replicas-to-write",
        ),
        Ailment::WritesPaused => Reason::WritesPaused.blocks(
            format!("{name} keeps its writers waiting, under CLIENT PAUSE"),
            "Unless step-failed or its agent's cut-off says that attache holds them, find who paused it, and end that with `CLIENT UNPAUSE`",
        ),
        Ailment::ClientLimit(limit) => Reason::ClientsRefused.blocks(
            format!("{name} turns new clients away: it has reached its maxclients of {limit}"),
            "Find idle or leaked connections with `CLIENT LIST`, or raise maxclients and the limit on open files",
        ),
        Ailment::ClientsTurnedAway => Reason::ClientsRefused.warns(
            format!("{name} has just turned clients away"),
            "Raise maxclients if they come in bursts. If they are on other hosts, check protected-mode",
        ),
        Ailment::ClientsEvicted => Reason::ClientsRefused.warns(
            format!("{name} has just closed clients whose buffers went over maxmemory-clients"),
            "Find the clients that read slowly with `CLIENT LIST`, or raise maxmemory-clients",
        ),
        Ailment::Sync(fault) => sync_failing(cluster, node, fault),
    }
}

fn sync_failing(cluster: &Cluster, replica: &Node, fault: SyncFault) -> Condition {
    let primary = replica.follows().and_then(|id| cluster.nodes.get(&id).copied()).unwrap_or(replica);
    let has = |is_it: fn(&Ailment) -> bool| primary.health.ailments.iter().any(is_it);
    let limit = replica_buffer(primary).map(|bytes| format!(", now {}", ByteSize(bytes))).unwrap_or_default();
    let (cause, remedy) = match fault {
        SyncFault::Looping | SyncFault::Unconnected | SyncFault::Denied
            if primary.health.cannot_persist() || has(|ailment| *ailment == Ailment::SnapshotFailed) =>
        {
            ("its primary cannot write to its disk", "Mend the primary first")
        }
        SyncFault::Unconnected if has(|ailment| matches!(ailment, Ailment::ClientLimit(_))) => {
            ("its primary takes no more connections", "Raise maxclients on the primary")
        }
        SyncFault::Looping => (
            "full syncs keep starting over",
            &*format!(
                "Most often the writes overflow the primary's `client-output-buffer-limit replica`{limit}: raise it. \
                 Otherwise the replica's log shows repl-timeout, a full disk, too little memory or a missing module"
            ),
        ),
        SyncFault::Denied => (
            "it is not connected, and the primary is refusing logins or commands",
            "Check masteruser and masterauth on the replica against the primary's ACL; `ACL LOG` there has the refusals",
        ),
        SyncFault::Unconnected => (
            "it gets no connection",
            "Check that it reaches the primary's client port, and tls-replication; its log has the error",
        ),
        SyncFault::Stalled => (
            "the transfer has stopped",
            "Check the network between the two and the primary's child process. Redis starts over after repl-timeout",
        ),
    };
    let [replica, primary] = [replica.id, primary.id].map(|node| cluster.name(node));
    Reason::SyncFailing.blocks(format!("{replica} does not get in sync with {primary}: {cause}"), remedy)
}

/// The hard limit of `client-output-buffer-limit replica`, if it is known and set.
pub fn replica_buffer(node: &Node) -> Option<u64> {
    let words = node.setup.settings.get(&Setting::ClientOutputBufferLimit)?.split(' ');
    words.skip_while(|word| !["slave", "replica"].contains(word)).nth(1)?.parse().ok().filter(|bytes| *bytes > 0)
}
