//! The ways in which a node that answers fails to serve.

use super::Load;

/// What is wrong with a node that answers. The list follows the servers' `processCommand` and `acceptCommonHandler`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ailment {
    /// It cannot write its append-only file, and answers writes with `MISCONF`.
    CannotAppend,
    /// Its last snapshot failed, and it answers writes with `MISCONF`.
    CannotSnapshot,
    /// Its last snapshot failed, and it is not known to refuse writes for that.
    SnapshotFailed,
    /// It cannot rewrite its append-only file, which goes on growing.
    RewriteFailed,
    /// It is at `maxmemory` and can evict nothing, so as a primary it answers writes with `OOM`.
    Full,
    /// It answers writes with `NOREPLICAS`, since only so many replicas are close enough behind it.
    TooFewReplicas { good: u64 },
    /// Its clients' writes have been waiting for seconds.
    WritesPaused,
    /// It has as many connections as this `maxclients` allows.
    ClientLimit(u64),
    /// It has turned clients away though it had room for them.
    ClientsTurnedAway,
    /// It has closed clients to stay under `maxmemory-clients`.
    ClientsEvicted,
    /// It is a replica that will not get in sync by waiting.
    Sync(SyncFault),
}

/// Why a sync does not end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncFault {
    /// Full syncs start again and again.
    Looping,
    /// The primary refuses its login, or its commands.
    Denied,
    /// It does not get a connection to the primary.
    Unconnected,
    /// The transfer has begun, and no byte arrives.
    Stalled,
}

impl Ailment {
    pub fn is_of_the_disk(self) -> bool {
        matches!(self, Self::CannotAppend | Self::CannotSnapshot | Self::SnapshotFailed | Self::RewriteFailed)
    }
}

/// How well a node that answers is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub ailments: Vec<Ailment>,
    /// Its disk has failed it in the last minutes. A restart clears the server's own signs of that, but not the disk.
    pub had_disk_trouble: bool,
    /// Its connections, those of the cluster bus included, and the most that it takes.
    pub connections: u64,
    pub max_connections: u64,
    /// Known from the second look on.
    pub load: Option<Load>,
    /// Differs for each start of its process.
    pub run_id: String,
    /// That process has dropped keys to stay under `maxmemory`.
    pub has_evicted: bool,
    /// It started with no more keys than this.
    pub most_keys_at_start: u64,
    /// It keeps an append-only file, and starts from that.
    pub is_appending: bool,
    /// It may be within the two seconds after its start, in which a primary keeps `cluster_state:fail`.
    pub is_starting: bool,
    /// It has just given up its slots, and may have clients that have not heard of that.
    pub is_redirecting: bool,
}

impl Health {
    /// It refuses every write because of its disk.
    pub fn cannot_persist(&self) -> bool {
        self.ailments.iter().any(|ailment| matches!(ailment, Ailment::CannotAppend | Ailment::CannotSnapshot))
    }

    pub fn cannot_sync(&self) -> bool {
        self.ailments.iter().any(|ailment| matches!(ailment, Ailment::Sync(_)))
    }

    /// What speaks against making it a primary, if anything does.
    pub fn flaw(&self) -> Option<Flaw> {
        self.flaws().next()
    }

    /// The gravest first.
    pub fn flaws(&self) -> impl Iterator<Item = Flaw> {
        let is_crowded = self.ailments.iter().any(|ailment| matches!(ailment, Ailment::ClientLimit(_)));
        let flaws = [
            (self.had_disk_trouble || self.cannot_persist(), Flaw::Disk),
            (self.ailments.contains(&Ailment::Full), Flaw::Memory),
            (is_crowded, Flaw::Clients),
        ];
        flaws.into_iter().filter_map(|(has, flaw)| has.then_some(flaw))
    }
}

/// Why a node would make a bad primary. The worse sort last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Flaw {
    #[error("takes no more clients")]
    Clients,
    #[error("is at its maxmemory")]
    Memory,
    #[error("has failed to write to its disk in the last five minutes")]
    Disk,
}
