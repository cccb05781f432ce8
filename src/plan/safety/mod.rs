//! What keeps a step back: its guard, or a hold on the whole cluster. `waiting` has the reasons.

pub mod guard;
pub mod holds;
pub mod troubles;
mod waiting;

pub use waiting::{Extent, LiveTrouble, NomadWait, Outage, Succession, Tried, Trouble, Unfit, Until, Waiting};
