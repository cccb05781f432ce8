//! How nodes come to the cluster and leave it, and what becomes of slots that no node has.

pub mod form;
pub mod join;
pub mod loss;
pub mod old_disks;
pub mod readiness;
pub mod recreate;
pub mod retire;
