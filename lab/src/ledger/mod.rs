//! Clients that write throughout a scenario and keep a ledger of what was acknowledged, to be checked afterwards.

mod clients;
mod entry;
mod report;
mod workload;
mod writer;

pub use self::clients::Ledger;
pub use self::entry::Promise;
pub use self::report::{Loss, Report};
pub use self::workload::Workload;
