//! The work of `attache up`, `down`, `credentials` and `cli`. No agent runs it.

mod certificate;
mod change;
mod checks;
mod choice;
mod down;
mod files;
mod rollout;
mod schedule;
mod secrets;
mod site;
mod storage;
mod variables;

pub use change::Change;
pub use choice::{Mode, UpRequest};
pub use down::{check_deletion, delete, stop, stop_job};
pub use rollout::{Progress, Rollout};
pub use secrets::{ClientLogin, ClientTls};
pub use site::Site;
pub use variables::Variables;
