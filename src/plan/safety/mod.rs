//! What keeps a step back: its guard, or a hold on the whole cluster. `waiting` has the reasons.

pub mod guard;
pub mod holds;
pub mod troubles;
pub mod waiting;
