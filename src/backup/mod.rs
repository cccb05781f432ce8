//! Takes backups and restores them. This is the work of commands, never of an agent.

mod archive;
mod catalog;
mod cut;
mod hold;
mod inspect;
mod manifest;
mod pour;
mod restore;
mod s3;
mod source;
mod take;
mod topology;

pub use archive::{Archive, Location};
pub use catalog::{list, prune};
pub use inspect::verify;
pub use manifest::Manifest;
pub use restore::{Poured, Restoration, Wanted};
pub use take::{ensure_no_restore, take};
pub use topology::Access;
