//! Reads `CLUSTER NODES`, `CLUSTER INFO` and `INFO`, as Redis 6.2 to 8 and Valkey write them.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::signs::{Signs, part};
use crate::model::{Address, Flavor, Memory, NodeId, Peer, SlotSet, Timestamp, Version, View};

/// A node's reply to `CLUSTER NODES`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Nodes {
    pub id: NodeId,
    pub bus_port: u16,
    /// Its own row.
    pub own: Peer,
    pub migrating: BTreeMap<NodeId, SlotSet>,
    pub importing: BTreeMap<NodeId, SlotSet>,
    pub view: Arc<View>,
    /// `cluster-replica-no-failover` is set.
    pub no_failover: bool,
    /// For each peer that it has no link to or doubts, when it sent the first ping that got no answer, by its own clock.
    pub unanswered: BTreeMap<NodeId, Timestamp>,
}

impl FromStr for Nodes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut view = View::default();
        let (mut own, mut unanswered) = (None, BTreeMap::new());
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let row = Row::parse(line).ok_or_else(|| format!("CLUSTER NODES has the line {line:.200?}"))?;
            if !row.flags.contains(&"handshake") {
                view.peers.insert(row.id, row.peer.clone());
                unanswered.extend(row.ping_sent.filter(|_| !row.peer.is_heard()).map(|sent| (row.id, sent)));
            }
            if row.flags.contains(&"myself") {
                own = Some(row);
            }
        }
        let own = own.ok_or("CLUSTER NODES has no line for the node itself")?;
        let marks = |arrow| own.marks(arrow).ok_or("CLUSTER NODES has a mark that is not [slot->-id] or [slot-<-id]");
        let (migrating, importing) = (marks("->-")?, marks("-<-")?);
        let no_failover = own.flags.contains(&"nofailover");
        let Row { id, bus_port, peer: own, .. } = own;
        Ok(Self { id, bus_port, own, migrating, importing, view: view.into(), no_failover, unanswered })
    }
}

struct Row<'a> {
    id: NodeId,
    bus_port: u16,
    flags: SmallVec<[&'a str; 4]>,
    ping_sent: Option<Timestamp>,
    peer: Peer,
    marks: Vec<&'a str>,
}

impl<'a> Row<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let fields: SmallVec<[_; 12]> = line.split_ascii_whitespace().collect();
        let [id, location, flags, primary, ping, _pong, epoch, link, rest @ ..] = fields.as_slice() else {
            return None;
        };
        // After the ports, a comma starts the host name and further fields.
        let (address, bus_port) = location.split(',').next()?.rsplit_once('@')?;
        let (marks, slots): (Vec<&str>, Vec<&str>) = rest.iter().partition(|field| field.starts_with('['));
        let ping_sent = ping.parse().ok().filter(|sent| *sent > 0).map(Timestamp);
        let (flags, follows): (SmallVec<_>, _) = (flags.split(',').collect(), primary.parse().ok());
        let peer = Peer {
            address: address.parse().ok().filter(|_| !flags.contains(&"noaddr")),
            follows,
            slots: if slots.is_empty() { SlotSet::default() } else { slots.join(",").parse().ok()? },
            epoch: if follows.is_some() { 0 } else { epoch.parse().ok()? },
            failed: flags.contains(&"fail"),
            suspected: flags.contains(&"fail?"),
            connected: *link == "connected",
        };
        Some(Self { id: id.parse().ok()?, bus_port: bus_port.parse().ok()?, flags, ping_sent, peer, marks })
    }

    fn marks(&self, arrow: &str) -> Option<BTreeMap<NodeId, SlotSet>> {
        // A node can have a thousand marks, and most name the same peer.
        let mut slots = BTreeMap::<&str, Vec<u16>>::new();
        let parts = |mark: &&'a str| {
            let (slot, rest) = mark.split_at(mark.find('-')?);
            Some((slot.strip_prefix('[')?, rest.strip_prefix(arrow)?))
        };
        for (slot, peer) in self.marks.iter().filter_map(parts) {
            slots.entry(peer).or_default().push(slot.parse().ok()?);
        }
        slots
            .into_iter()
            .map(|(peer, slots)| Some((peer.trim_end_matches(']').parse().ok()?, slots.into_iter().collect())))
            .collect()
    }
}

/// What `CLUSTER INFO` and `INFO` say. Its size does not grow with the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Vitals {
    /// Differs for each start of the process.
    pub run_id: String,
    pub version: Version,
    pub state_ok: bool,
    pub current_epoch: u64,
    /// How many requests for a vote it has sent.
    pub votes_asked: u64,
    /// The server's own clock.
    pub now: Timestamp,
    /// How old its data may be for it to stand. Its settings are asked for only by a probe that finds its link down.
    pub valid_for: Option<Duration>,
    /// False only after a probe that finds it importing slots, though no move has sent it a key or a client.
    pub has_received: bool,
    /// How many keys `MIGRATE` has sent it, after such a probe.
    pub keys_received: u64,
    pub keys: u64,
    pub memory: Memory,
    pub replication: Replication,
    pub signs: Signs,
    /// The fields that change when the node's view of the cluster does, strung together.
    pub outline: String,
}

/// A node's place in its replication stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Replication {
    pub is_primary: bool,
    /// Names the stream. A replica takes on its primary's once it has all the data.
    pub id: String,
    pub offset: u64,
    pub parent: Option<(String, u64)>,
    /// A primary renames its stream when its first replica makes it start a backlog.
    pub has_backlog: bool,
    /// The least offset from which a replica can go on without a full sync.
    pub backlog_from: u64,
    /// The address that a replica dials.
    pub upstream: Option<Address>,
    /// How many replicas are connected.
    pub attached: usize,
    pub link_up: bool,
    /// The link is down, but has been up, and no full sync has begun since.
    pub link_lost: bool,
    /// For how long the link has been down, or silent if it is up.
    pub data_age: Duration,
}

impl Replication {
    /// Whether this replica has all that its primary had when that said `goal`.
    pub fn has_reached(&self, goal: &Self) -> bool {
        self.id == goal.id && self.offset >= goal.offset
    }
}

impl FromStr for Vitals {
    type Err = String;

    /// Takes the two replies one after the other.
    fn from_str(text: &str) -> Result<Self, String> {
        let fields: HashMap<_, _> = text.lines().filter_map(|line| line.trim_end().split_once(':')).collect();
        let signs = Signs::read(text, &fields);
        let text = |name: &str| fields.get(name).copied().unwrap_or_default();
        let number = |name: &str| text(name).parse::<u64>().ok();
        let required = |name: &str| number(name).ok_or_else(|| format!("INFO has no number {name}"));
        // Valkey allows a cluster more databases than `db0`.
        let databases = fields.iter().filter(|(name, _)| name.starts_with("db"));
        let counts = databases.filter_map(|(_, line)| line.split(',').next()?.strip_prefix("keys=")?.parse().ok());
        let keys = counts.reduce(u64::saturating_add);
        let used = required("used_memory")?.saturating_sub(number("mem_not_counted_for_evict").unwrap_or(0));
        // The tables that index the keys move with them; the buffers and the start-up size do not.
        let fixed = ["used_memory_startup", "mem_replication_backlog", "mem_clients_normal"].map(number);
        let data = fixed.into_iter().flatten().fold(used, u64::saturating_sub);
        let outline = [
            "run_id",
            "role",
            "master_host",
            "master_port",
            "master_link_status",
            "master_replid",
            "connected_slaves",
            "cluster_state",
            "cluster_slots_assigned",
            "cluster_slots_ok",
            "cluster_known_nodes",
            "cluster_size",
            "cluster_current_epoch",
            "cluster_my_epoch",
            "cluster_stats_messages_fail_received",
            "cluster_stats_messages_fail_sent",
        ];
        Ok(Self {
            run_id: text("run_id").to_owned(),
            version: server_version(text).ok_or("INFO has no server version")?,
            state_ok: text("cluster_state") == "ok",
            current_epoch: required("cluster_current_epoch")?,
            votes_asked: number("cluster_stats_messages_auth-req_sent").unwrap_or(0),
            now: Timestamp(number("server_time_usec").unwrap_or(0) / 1_000),
            valid_for: None,
            has_received: true,
            keys_received: 0,
            keys: keys.unwrap_or(0),
            memory: Memory {
                used,
                data: if keys.is_some() { data } else { 0 },
                max: number("maxmemory").filter(|max| *max > 0),
                evicts: signs.evicts(keys.unwrap_or(0)),
            },
            replication: Replication {
                is_primary: text("role") == "master",
                id: text("master_replid").to_owned(),
                offset: number("slave_repl_offset").map_or_else(|| required("master_repl_offset"), Ok)?,
                // It names the first offset that is not the parent's, and is -1 without one.
                parent: number("second_repl_offset")
                    .map(|next| (text("master_replid2").to_owned(), next.saturating_sub(1))),
                backlog_from: number("repl_backlog_first_byte_offset")
                    .map_or(u64::MAX, |first| first.saturating_sub(1)),
                has_backlog: number("repl_backlog_active") == Some(1),
                upstream: format!("{}:{}", text("master_host"), text("master_port")).parse().ok(),
                attached: text("connected_slaves").parse().unwrap_or(0),
                link_up: text("master_link_status") == "up",
                // It is -1 until the link has been up once.
                link_lost: number("master_link_down_since_seconds").is_some()
                    && number("master_sync_in_progress") == Some(0),
                data_age: Duration::from_secs(
                    number("master_link_down_since_seconds").or(number("master_last_io_seconds_ago")).unwrap_or(0),
                ),
            },
            signs,
            outline: outline.map(text).join(" "),
        })
    }
}

/// How many keys `INFO commandstats` shows to have come by `MIGRATE`, and whether any has or a client has followed `ASK`.
pub(super) fn received(stats: &str) -> (u64, bool) {
    let count = |command: &str, field: &str| {
        let line =
            stats.lines().find_map(|line| line.strip_prefix("cmdstat_")?.strip_prefix(command)?.strip_prefix(':'));
        line.and_then(|line| part(line, field)?.parse::<u64>().ok()).unwrap_or(0)
    };
    // The agent itself says `ASKING` before each `UNLINK` of a copy.
    let unlinks = count("unlink", "calls=").saturating_add(count("unlink", "rejected_calls="));
    let keys = count("restore-asking", "calls=").saturating_sub(count("restore-asking", "failed_calls="));
    (keys, keys > 0 || count("asking", "calls=") > unlinks)
}

/// The release that the fields of `INFO` name.
pub(super) fn server_version<'a>(field: impl Fn(&str) -> &'a str) -> Option<Version> {
    let (flavor, text) = match field("valkey_version") {
        "" => (Flavor::Redis, field("redis_version")),
        valkey => (Flavor::Valkey, valkey),
    };
    let mut parts = text.split(['.', '-']).map(|part| part.parse().ok());
    Some(Version { flavor, major: parts.next()??, minor: parts.next()??, patch: parts.next()?? })
}

#[cfg(test)]
mod tests;
