//! Which node follows which primary.

pub mod assignment;
pub mod attach;
pub mod trade;
