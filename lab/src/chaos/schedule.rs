//! What a seed decides: episodes of faults that overlap.

use std::time::Duration;

use fastrand::Rng;

use crate::ledger::Promise;

/// One thing that is done to the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    /// Asks for another number of shards.
    Scale,
    /// Stops a node as the scheduler does, and starts an empty one in its place.
    Replace,
    KillAgent,
    KillLeader,
    PauseAgent,
    PauseLeader,
    KillConsul,
    PauseConsul,
    /// Restarts Consul without its data.
    WipeConsul,
    /// Closes the leader's connections to Consul, and each new one.
    CutOffLeader,
    /// Holds back all that the leader and Consul say to each other, and delivers it late.
    DelayLeader,
    /// Closes the connections that agents and clients have to a primary.
    CutClients,
    /// Closes a primary's links to its replicas.
    CutReplication,
    KillPrimary,
    KillReplica,
    PausePrimary,
    /// Kills a primary with its agent, and starts an empty node in its place.
    LoseHost,
}

use Fault::*;

const CONTROL: [Fault; 10] = [
    KillAgent,
    KillLeader,
    PauseAgent,
    PauseLeader,
    KillConsul,
    PauseConsul,
    WipeConsul,
    CutOffLeader,
    DelayLeader,
    CutClients,
];
const CRASHES: [Fault; 7] =
    [KillPrimary, KillPrimary, KillPrimary, KillReplica, PausePrimary, LoseHost, CutReplication];

/// A command that runs among the faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BackupCommand {
    Backup,
    Restore,
}

/// Faults that strike one after the other, and are then undone together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Episode {
    pub strikes: Vec<Strike>,
    /// How long the faults last after the last has struck.
    pub hold: Duration,
    /// It starts just before the strike at this position.
    pub backup: (BackupCommand, usize),
}

impl Episode {
    /// Only a primary that dies or stalls can take unreplicated writes with it. Losing a replica excuses nothing.
    pub fn promise(&self) -> Promise {
        let fails_primary = |strike: &Strike| matches!(strike.fault, KillPrimary | PausePrimary | LoseHost);
        if self.strikes.iter().any(fails_primary) { Promise::Confirmed } else { Promise::Acknowledged }
    }
}

/// A fault, its moment and its victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Strike {
    pub fault: Fault,
    pub after: Duration,
    /// Chooses among the nodes, or the sizes, that the fault could have.
    pub choice: usize,
}

/// The episodes of a seed, planned and crashing ones in turn. None strikes Redis twice, which could take both copies of
/// a shard.
pub fn episodes(seed: u64) -> impl Iterator<Item = Episode> {
    let (mut dice, mut backup_dice) = (Rng::with_seed(seed), Rng::with_seed(!seed));
    let backups = [BackupCommand::Backup, BackupCommand::Restore, BackupCommand::Restore, BackupCommand::Backup]
        .into_iter()
        .cycle();
    [false, true].into_iter().cycle().zip(backups).map(move |(crashes, backup)| {
        let moment = backup_dice.usize(..);
        let mut faults: Vec<_> = (0..dice.usize(1..=10)).map(|_| CONTROL[dice.usize(..CONTROL.len())]).collect();
        if crashes {
            faults.push(CRASHES[dice.usize(..CRASHES.len())]);
        } else if dice.u8(..3) > 0 {
            faults.push(Replace);
        }
        dice.shuffle(&mut faults);
        if dice.u8(..3) > 0 {
            faults.insert(0, Scale);
        }
        let strike =
            |fault| Strike { fault, after: Duration::from_millis(dice.u64(..900)), choice: dice.u16(..).into() };
        let backup = (backup, moment % faults.len());
        let strikes = faults.into_iter().map(strike).collect();
        // One in four outlasts a session and a node timeout.
        let hold = Duration::from_millis(if dice.u8(..4) == 0 { dice.u64(12_000..22_000) } else { dice.u64(..3_000) });
        Episode { strikes, hold, backup }
    })
}
