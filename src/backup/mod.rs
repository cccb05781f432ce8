//! Takes backups and restores them. This is the work of commands, never of an agent.

mod archive;
mod catalog;
mod checklist;
mod cut;
mod fit;
mod foreign;
mod hold;
mod inspect;
mod location;
mod manifest;
mod owners;
mod restore;
mod resume;
mod retention;
mod s3;
mod source;
mod take;
mod topology;
mod unpack;
mod upload;

pub use archive::Archive;
pub use catalog::{Entry, list, named};
pub use inspect::verify;
pub use location::Location;
pub use manifest::Manifest;
pub use restore::{Restoration, Restored, Wanted};
pub use retention::{BackupSeries, Kept};
pub use source::Loader;
pub use take::{Skew, Taken, ensure_no_restore, record, take};
pub use topology::Access;
