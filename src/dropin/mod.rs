//! `attache-control` and `attache-check`, for jobs that were written for the Go tool, letsencrypt/attache.

mod check;
mod control;
mod flags;

pub use check::check_main;
pub use control::control_main;
