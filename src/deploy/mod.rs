//! The work of `attache up`, `down`, `users`, `credentials` and `cli`. No agent runs it.

mod certificate;
mod change;
mod checks;
mod choice;
mod door;
mod down;
mod files;
mod login;
mod progress;
mod rollout;
mod schedule;
mod secret_store;
mod secrets;
mod site;
pub mod spread;
mod storage;
pub mod users;
mod variables;

pub use change::Change;
pub use choice::{Mode, UpRequest};
pub use down::{check_deletion, delete, stop, stop_job};
pub use login::{ClientLogin, ClientTls};
pub use progress::Progress;
pub use rollout::Rollout;
pub use secret_store::{Edit, SecretStore};
pub use site::Site;
pub use variables::Variables;
