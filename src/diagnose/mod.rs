//! Words what the planner has found and decided, for an operator. Nothing here changes a decision: it may add a
//! warning, but only the planner says what blocks.

mod ailments;
mod backup;
mod differences;
mod explain;
pub mod imagined;
mod job;
mod live;
mod names;
mod outages;
mod preview;
mod refusals;
mod risks;
mod rows;
mod troubles;
mod waiting;
mod warnings;

pub use explain::{plan_and_explain, why};
pub use job::volume_awaited;
pub use live::GRANT_RIGHTS;
pub use preview::{Preview, PreviewMove, preview};
