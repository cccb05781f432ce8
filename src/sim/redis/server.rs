//! One server: its table of nodes, its marks and its keys.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::address::Port;
use super::clients::ClientId;
use super::settings::Settings;
use super::stream::{LinkState, Replication};
use crate::model::{NodeId, SLOT_COUNT, SlotSet, Version};

/// A few keys stand for all data. They come two to a slot, so that a slot can be half moved.
pub const KEY_COUNT: usize = 64;

/// Each key is a set, with a bit for each member; 0 if the key is absent.
pub type Keys = [u64; KEY_COUNT];

/// A restarted primary takes no writes for this long, in case it has been replaced.
const WRITABLE_AFTER: Duration = Duration::from_secs(2);

pub fn slot_of(key: usize) -> u16 {
    (key / 2 * (2 * SLOT_COUNT / KEY_COUNT) + 255) as u16
}

/// Whether a key belongs to one of `slots`.
pub fn holds(slots: &SlotSet, key: usize) -> bool {
    slots.contains(slot_of(key))
}

/// A node ID. IDs sort at random, as real ones do, and print in the order of their making.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id(u32);

impl Id {
    pub(super) fn new(rank: u8, serial: u16) -> Self {
        Self(u32::from(rank) << 24 | u32::from(serial))
    }
}

impl From<Id> for NodeId {
    fn from(id: Id) -> Self {
        let mut bytes = [0; 20];
        bytes[..4].copy_from_slice(&id.0.to_be_bytes());
        Self(bytes)
    }
}

impl From<NodeId> for Id {
    fn from(NodeId([a, b, c, d, ..]): NodeId) -> Self {
        Self(u32::from_be_bytes([a, b, c, d]))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0 as u16)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Running,
    Paused,
    Down,
}

/// What a server believes about one node.
#[derive(Clone, Debug, Default)]
pub struct Row {
    /// `None` once another node has answered there.
    pub port: Option<Port>,
    pub is_replica: bool,
    /// `None` also for a replica of a node that this server does not know.
    pub follows: Option<Id>,
    pub slots: SlotSet,
    pub epoch: u64,
    pub suspected: bool,
    pub failed_at: Option<Duration>,
    pub connected: bool,
    pub unanswered_since: Option<Duration>,
    /// The primaries that also miss it.
    pub(super) reporters: BTreeSet<Id>,
    /// When this server last voted for one of its replicas.
    pub(super) voted_at: Option<Duration>,
    /// Its revision and ours when we last heard from it. While both stand, its messages hold no news.
    pub(super) heard: (u64, u64),
}

impl Row {
    pub fn is_missed(&self) -> bool {
        self.suspected || self.failed_at.is_some()
    }
}

/// The forms of `CLUSTER FAILOVER`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Plain,
    Force,
    Takeover,
}

/// A replica's attempts to be elected.
#[derive(Clone, Debug, Default)]
pub struct Candidacy {
    pub election_called_at: Option<Duration>,
    /// With the time at which it lapses.
    pub order: Option<(Order, Duration)>,
    pub(super) due: Option<Duration>,
}

/// An atomic migration to this server.
#[derive(Clone, Debug)]
pub struct Import {
    pub slots: SlotSet,
    pub state: &'static str,
    pub began: Duration,
    pub retries: u64,
    pub(super) due: Duration,
    pub(super) by: ClientId,
}

/// What a server has last saved.
#[derive(Clone, Copy, Debug)]
pub(super) struct Dump {
    pub keys: Keys,
    /// The stream, and the offset in it.
    pub place: Option<(u32, u64)>,
}

impl Dump {
    pub const NONE: Self = Self { keys: [0; KEY_COUNT], place: None };

    pub fn of(server: &Server) -> Self {
        Self { keys: server.keys, place: Some((server.replication.stream, server.replication.offset)) }
    }
}

#[derive(Clone, Debug)]
pub struct Server {
    pub id: Id,
    pub port: Port,
    pub version: Version,
    pub life: Life,
    /// No other server reaches it, though clients and agents do.
    pub cut_off: bool,
    /// Its agent holds its writes, since it has lost most primaries.
    pub is_held: bool,
    /// When it last died, froze or was cut off, and so took its last write.
    pub stopped_at: Duration,
    /// Its primary refuses it, as with a wrong `masterauth`.
    pub locked_out: bool,
    /// `cluster-replica-no-failover`.
    pub no_failover: bool,
    /// Differs for each start of its process.
    pub run: u32,
    /// How many keys its `maxmemory` allows, if it has one.
    pub room: Option<usize>,
    /// The atomic migrations that it has driven.
    pub imports: Vec<Import>,
    pub(super) dump: Dump,
    /// Keys that `MIGRATE` has sent it while it was frozen.
    pub(super) unread: Vec<(usize, u64)>,
    /// Its own row included.
    pub rows: BTreeMap<Id, Row>,
    /// Grows with every change to `rows`.
    pub revision: u64,
    pub current_epoch: u64,
    pub migrating: BTreeMap<Id, SlotSet>,
    pub importing: BTreeMap<Id, SlotSet>,
    pub keys: Keys,
    /// What its files still have from before a reset, beneath what it has written since.
    pub left_on_disk: Keys,
    /// How many keys and clients moves have sent it, by its own statistics.
    pub received: u64,
    /// Whether it has loaded any keys, from its disk or from its primary.
    pub has_loaded: bool,
    pub replication: Replication,
    pub candidacy: Candidacy,
    pub(super) last_vote: u64,
    /// Slots whose owner in `rows` has stopped claiming them, so that any claim wins.
    pub(super) disowned: SlotSet,
    /// Forgotten nodes, and until when gossip may not bring them back.
    pub(super) bans: BTreeMap<Id, Duration>,
    /// Unfinished handshakes, and when each is given up.
    pub(super) greetings: BTreeMap<Port, Duration>,
    /// `CLIENT PAUSE`.
    pub holds_writes_until: Duration,
    /// A primary has `cluster_state:fail` until then, unless it was ok as a replica.
    pub(super) writable_at: Duration,
    pub started_at: Duration,
}

impl Server {
    pub(super) fn new(id: Id, port: Port, version: Version, stream: u32) -> Self {
        Self {
            id,
            port,
            version,
            life: Life::Running,
            cut_off: false,
            is_held: false,
            stopped_at: Duration::ZERO,
            locked_out: false,
            no_failover: false,
            run: stream,
            room: None,
            imports: Vec::new(),
            dump: Dump::NONE,
            unread: Vec::new(),
            rows: [(id, Row { port: Some(port), connected: true, ..Row::default() })].into(),
            revision: 1,
            current_epoch: 0,
            migrating: BTreeMap::new(),
            importing: BTreeMap::new(),
            keys: [0; KEY_COUNT],
            left_on_disk: [0; KEY_COUNT],
            received: 0,
            has_loaded: false,
            replication: Replication::new(stream),
            candidacy: Candidacy::default(),
            last_vote: 0,
            disowned: SlotSet::default(),
            bans: BTreeMap::new(),
            greetings: BTreeMap::new(),
            holds_writes_until: Duration::ZERO,
            writable_at: Duration::ZERO,
            started_at: Duration::ZERO,
        }
    }

    pub(super) fn start_clock(&mut self, now: Duration) {
        (self.started_at, self.writable_at) = (now, now + WRITABLE_AFTER);
    }

    /// Drops all that nodes.conf does not hold, and squares the rest with the keys.
    pub(super) fn boot(&mut self, now: Duration, stream: u32) {
        self.life = Life::Running;
        self.start_clock(now);
        (self.replication, self.candidacy) =
            (Replication::loaded(stream, self.dump.place, self.is_primary()), Candidacy::default());
        (self.run, self.has_loaded) = (stream, self.key_count() > 0);
        self.replication.point_at(self.follows().and_then(|primary| self.rows[&primary].port));
        (self.disowned, self.bans, self.greetings, self.holds_writes_until, self.received, self.imports, self.unread) =
            Default::default();
        self.revision += 1;
        for (id, row) in &mut self.rows {
            (row.unanswered_since, row.reporters, row.voted_at) = Default::default();
            (row.connected, row.failed_at) = (*id == self.id, row.failed_at.map(|_| now));
        }
        for key in 0..KEY_COUNT {
            if self.is_primary() && self.keys[key] > 0 && !self.serves(key) {
                let slot = [slot_of(key)].into_iter().collect();
                match self.rows.iter().find(|(_, row)| holds(&row.slots, key)) {
                    Some((&owner, _)) => set_mark(&mut self.importing, &slot, Some(owner)),
                    None => self.give(&slot, self.id),
                }
            }
        }
    }

    pub fn own(&self) -> &Row {
        &self.rows[&self.id]
    }

    pub fn slots(&self) -> &SlotSet {
        &self.own().slots
    }

    pub fn is_primary(&self) -> bool {
        !self.own().is_replica
    }

    pub fn follows(&self) -> Option<Id> {
        self.own().follows
    }

    /// The keys that it has of these slots.
    pub fn keys_in<'a>(&'a self, slots: &'a SlotSet) -> impl Iterator<Item = usize> + 'a {
        const WIDTH: usize = 2 * SLOT_COUNT / KEY_COUNT;
        let near = slots
            .ranges()
            .flat_map(|range| usize::from(*range.start()) / WIDTH * 2..usize::from(*range.end()) / WIDTH * 2 + 2);
        near.filter(|&key| self.keys[key] > 0 && holds(slots, key))
    }

    pub fn key_count(&self) -> usize {
        self.keys.iter().filter(|value| **value > 0).count()
    }

    /// Whether it owns or imports a key's slot.
    pub fn serves(&self, key: usize) -> bool {
        holds(self.slots(), key) || self.importing.values().any(|slots| holds(slots, key))
    }

    /// Whether it serves the key, or follows a primary that does.
    pub fn has_stake_in(&self, key: usize) -> bool {
        self.serves(key) || holds(&self.announced().slots, key)
    }

    pub(super) fn save(&mut self) {
        self.dump = Dump::of(self);
    }

    pub fn is_migrating(&self, key: usize) -> bool {
        self.migrating.values().any(|slots| holds(slots, key))
    }

    pub fn has_marks(&self) -> bool {
        !(self.migrating.is_empty() && self.importing.is_empty())
    }

    /// It has finished a sync with its present primary, and the link is up.
    pub fn in_sync(&self) -> bool {
        self.life != Life::Down && !self.is_primary() && self.replication.link == LinkState::Up
    }

    /// `cluster_state`.
    pub fn state_ok(&self, settings: Settings, now: Duration) -> bool {
        let served = self.owners().filter(|row| row.failed_at.is_none()).map(|row| row.slots.len());
        (!settings.full_coverage || served.sum::<usize>() == SLOT_COUNT)
            && self.owners().filter(|row| !row.is_missed()).count() >= self.quorum()
            && (now >= self.writable_at || !self.is_primary())
    }

    /// Writes or deletes a key.
    pub fn set(&mut self, key: usize, value: u64) {
        (self.keys[key], self.left_on_disk[key]) = (value, 0);
        self.replication.offset += 1;
    }

    fn owners(&self) -> impl Iterator<Item = &Row> {
        self.rows.values().filter(|row| !row.slots.is_empty())
    }

    pub(super) fn quorum(&self) -> usize {
        self.owners().count() / 2 + 1
    }

    /// The row whose slots and epoch this server announces: its own, or its primary's.
    pub(super) fn announced(&self) -> &Row {
        self.follows().and_then(|primary| self.rows.get(&primary)).unwrap_or(self.own())
    }

    pub(super) fn edit(&mut self, id: Id) -> &mut Row {
        self.revision += 1;
        self.rows.entry(id).or_default()
    }

    /// Takes slots from whoever has them in this server's table.
    pub(super) fn unassign(&mut self, slots: &SlotSet) {
        self.revision += 1;
        self.rows.values_mut().for_each(|row| row.slots = row.slots.minus(slots));
        self.disowned = self.disowned.minus(slots);
    }

    pub(super) fn give(&mut self, slots: &SlotSet, owner: Id) {
        self.unassign(slots);
        let row = self.edit(owner);
        row.slots = row.slots.union(slots);
    }

    pub(super) fn follow(&mut self, primary: Id) {
        (self.migrating, self.importing, self.candidacy.order) = Default::default();
        let own = self.edit(self.id);
        (own.is_replica, own.follows) = (true, Some(primary));
        self.replication.point_at(self.rows[&primary].port);
    }

    pub(super) fn remove(&mut self, id: Id) {
        self.revision += 1;
        self.rows.remove(&id);
        self.migrating.remove(&id);
        self.importing.remove(&id);
        for row in self.rows.values_mut() {
            row.reporters.remove(&id);
            row.follows.take_if(|primary| *primary == id);
        }
    }

    /// Takes a new highest epoch without asking anyone, unless it believes that it has the highest.
    pub fn bump_epoch(&mut self) {
        let highest = self.rows.values().map(|row| row.epoch).fold(self.current_epoch, u64::max);
        if self.own().epoch == 0 || self.own().epoch != highest {
            self.current_epoch += 1;
            self.edit(self.id).epoch = self.current_epoch;
        }
    }
}

/// Marks slots with `peer`, or with nobody.
pub(super) fn set_mark(marks: &mut BTreeMap<Id, SlotSet>, slots: &SlotSet, peer: Option<Id>) {
    marks.values_mut().for_each(|marked| *marked = marked.minus(slots));
    if let Some(peer) = peer {
        let marked = marks.entry(peer).or_default();
        *marked = marked.union(slots);
    }
    marks.retain(|_, marked| !marked.is_empty());
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} port {} v{} {:?}, ", self.id, self.port, self.version.major, self.life)?;
        match self.follows() {
            Some(primary) => write!(f, "replica of {primary:?} ({:?})", self.replication.link)?,
            None => write!(f, "primary of {:?} in epoch {}", self.slots(), self.own().epoch)?,
        }
        write!(f, ", {} keys", self.key_count())?;
        if self.has_marks() {
            write!(f, ", migrating {:?}, importing {:?}", self.migrating, self.importing)?;
        }
        write!(f, "; sees")?;
        for (id, row) in self.rows.iter().filter(|(id, _)| **id != self.id) {
            write!(f, " {id:?}")?;
            match row.follows {
                Some(primary) => write!(f, ">{primary:?}")?,
                None => write!(f, "#{}", row.slots.len())?,
            }
            let flags = [(row.port.is_none(), "@"), (row.suspected, "?"), (row.failed_at.is_some(), "!")];
            flags.iter().filter(|(set, _)| *set).try_for_each(|(_, flag)| f.write_str(flag))?;
        }
        Ok(())
    }
}
