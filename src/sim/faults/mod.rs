//! The events of a run. Here is what the world keeps of those that are under way.

mod apply;
mod armed;
mod by_hand;
mod choose;
pub mod event;
mod neighbour;

use std::time::Duration;

use self::event::Event;
use super::agent::Agent;
use super::agent::connection::ConnectionKind;
use super::redis::{At, Id};
use crate::model::SlotSet;

/// A fault that waits for an agent's command.
#[derive(Clone, Copy, Debug)]
pub struct ArmedFault {
    /// The connections that it waits on.
    on: ConnectionKind,
    /// It begins to count at the first command that changes something.
    awaits_a_change: bool,
    /// How many exchanges it lets pass.
    left: u32,
    /// `None` breaks the connection.
    fault: Option<Event>,
}

/// Another cluster's agent.
pub struct Neighbour {
    agent: Agent,
    /// When the operator stops it.
    until: Duration,
}

/// `redis-cli --cluster reshard`, which sends one command in each tick.
pub struct Reshard {
    ends: [(At, Id); 2],
    left: SlotSet,
    /// How many of its first slot's commands it has sent.
    sent: u8,
    /// It is interrupted after so many more.
    commands_left: u32,
    began: Duration,
}
