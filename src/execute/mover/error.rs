//! Why a move stopped, in words that name the slots, the cause and the remedy.

use std::time::Duration;

use bytesize::ByteSize;

use super::job::Job;
use crate::model::{Address, Condition, Reason, SlotSet, Version};
use crate::redis::{self, Fault};

const RETRIED: &str = "The move is tried again by itself; if it keeps failing, read both servers' logs";
const MORE_MEMORY: &str = "Raise maxmemory on the target, or delete keys; the move then goes on by itself. A cache \
                           can set `when-full: evict` in the spec";

/// A move that stopped. It may have left slots open, which clients can still use and a repair finishes.
#[derive(Debug, thiserror::Error)]
#[error("moving {} from {from} to {to} stopped: {cause}", slots.describe())]
pub struct MoveError {
    slots: SlotSet,
    from: Address,
    to: Address,
    cause: Box<Cause>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error(transparent)]
    Redis(#[from] redis::Error),
    /// Narrows another cause down to one slot.
    #[error("{1}")]
    InSlot(u16, Box<Cause>),
    #[error("the node at {0} is no longer the one that the move was planned for, or not in the same role")]
    Changed(Address),
    #[error("the slots' owner or marks changed under the move")]
    Reassigned,
    #[error("the two nodes take over a second to answer, in which either could be failed over unseen")]
    Slow,
    #[error("the target's replica at {0} does not catch up")]
    ReplicaBehind(Address),
    #[error("the target would run out of memory: the keys do not fit its maxmemory of {}", ByteSize(*.0))]
    NoRoom(u64),
    #[error("neither end has room under its maxmemory for the keys that the other has")]
    BothFull,
    #[error("MIGRATE succeeds, and yet the keys stay on the source")]
    KeysStay,
    #[error("atomic migration made no progress for {} s in the state {state:?}, and was cancelled", .after.as_secs())]
    Stalled { state: String, after: Duration, goes_on_by_key: bool },
    #[error("it holds a key of {}, and MIGRATE would block both nodes for long enough to risk a failover", ByteSize(*.bytes))]
    KeyTooLarge { bytes: u64, needs: Duration },
    #[error("MIGRATE timed out or lost its connection ({}); the source keeps the keys", .0.fault)]
    Interrupted(redis::Error),
    #[error("the target closes the connection when it is sent a key of {}", ByteSize(*.0))]
    KeyTurnedAway(u64),
    #[error("MIGRATE timed out or lost its connection, and the target may keep copies of some keys ({0})")]
    CopiesLeft(redis::Error),
    #[error("the target cannot take the rest of the keys, and those outside database 0 cannot be taken back")]
    OtherDatabases,
    #[error("atomic migration was called off, because a replica of the target lagged")]
    CalledOff,
    #[error("atomic migration failed: {0}")]
    Atomic(String),
    #[error("{from} and {to} have no atomic migration in common that the agent's user may run")]
    NoAtomic { from: Version, to: Version },
    #[error("the agent's mover panicked")]
    Panicked,
}

impl Cause {
    pub fn in_slot(self, slot: u16) -> Self {
        Self::InSlot(slot, Box::new(self))
    }

    fn is_lack_of_room(&self) -> bool {
        match self {
            Self::InSlot(_, cause) => cause.is_lack_of_room(),
            Self::Redis(redis::Error { fault: Fault::Reply { detail, .. }, .. }) => detail.contains("OOM"),
            cause => matches!(cause, Self::NoRoom(_)),
        }
    }

    /// The target does not take one key, and would take others.
    pub fn is_about_a_key(&self) -> bool {
        match self {
            Self::Redis(redis::Error { fault: Fault::Reply { detail, .. }, .. }) => {
                ["Bad data format", "DUMP payload"].iter().any(|words| detail.contains(words))
            }
            cause => matches!(cause, Self::KeyTurnedAway(_)),
        }
    }

    /// Only an atomic migration can move these slots.
    pub fn rules_out_keys(&self) -> bool {
        match self {
            Self::InSlot(_, cause) => cause.rules_out_keys(),
            cause => matches!(cause, Self::KeyTooLarge { .. }),
        }
    }

    fn remedy(&self) -> String {
        match self {
            Self::InSlot(_, cause) => return cause.remedy(),
            Self::Redis(error) => match &error.fault {
                Fault::Reply { detail, .. } if detail.contains("OOM") => MORE_MEMORY,
                Fault::Reply { detail, .. } if detail.contains("NOPERM") || detail.contains("WRONGPASS") => {
                    "Let the agent's user log in to the target and run SELECT and RESTORE-ASKING there"
                }
                Fault::Reply { detail, .. } if detail.contains("DB index") => {
                    "Give every node the same cluster-databases"
                }
                _ if self.is_about_a_key() => "Give the target the source's release and modules, or delete the key",
                Fault::Reply { .. } | Fault::LeaseEnded => RETRIED,
                _ => return error.condition().remedy,
            },
            Self::Changed(_) | Self::Reassigned | Self::Slow => RETRIED,
            Self::ReplicaBehind(_) | Self::CalledOff => {
                "Check the replica's link and load; the move goes on once it keeps up or is gone"
            }
            Self::NoRoom(_) | Self::BothFull => MORE_MEMORY,
            Self::KeysStay => RETRIED,
            Self::Stalled { goes_on_by_key: true, .. } => {
                "The move goes on with MIGRATE. Both servers' logs may say more"
            }
            Self::Stalled { .. } => "It is tried again. Run the agents with --migration auto to go on with MIGRATE",
            Self::KeyTooLarge { needs, .. } => {
                return format!(
                    "Raise cluster-node-timeout on every node to {} for the move, and let the agent's user run \
                     CONFIG GET; or find the key with `redis-cli --memkeys`, and split or delete it",
                    needs.as_millis()
                );
            }
            Self::Interrupted(_) | Self::CopiesLeft(_) => {
                "Check that the target runs and that the source can reach its client port; the move is tried again"
            }
            Self::OtherDatabases => "Make room on the target, or finish its upgrade; the move then goes on by itself",
            Self::KeyTurnedAway(bytes) => {
                return format!(
                    "Raise its limits above that, as by `attache config set proto-max-bulk-len {0}mb \
                     client-query-buffer-limit {0}mb`; or find the key with `redis-cli --memkeys`, and split it",
                    (2 * (bytes >> 20) + 2).max(512)
                );
            }
            Self::Atomic(_) => "Read both servers' logs, or run the agents with --migration auto",
            Self::NoAtomic { .. } => {
                "Run the agents with --migration auto, or use Redis 8.4+ or Valkey 9+ and allow the commands in the ACL"
            }
            Self::Panicked => "This is a bug: report it with the leader's standard error. The move is tried again",
        }
        .to_owned()
    }
}

impl MoveError {
    pub(super) fn new(job: &Job, left: SlotSet, cause: Cause) -> Self {
        let (slots, cause) = match cause {
            Cause::InSlot(slot, cause) => (SlotSet::from_iter([slot]), cause),
            cause => (left, Box::new(cause)),
        };
        Self { slots, from: job.source.address.clone(), to: job.target.address.clone(), cause }
    }

    pub fn is_target_full(&self) -> bool {
        self.cause.is_lack_of_room()
    }

    pub fn condition(&self) -> Condition {
        let (message, remedy) = (self.to_string().trim_end_matches('.').to_owned(), self.cause.remedy());
        match *self.cause {
            Cause::Stalled { goes_on_by_key: true, .. } => Reason::Stalled.warns(message, remedy),
            Cause::Stalled { .. } | Cause::KeysStay => Reason::Stalled.blocks(message, remedy),
            _ => Reason::MoveFailed.blocks(message, remedy),
        }
    }
}
