//! A primary has died: which replica succeeds it, and when none may.

mod crashes;
mod double_faults;
mod firewalls;
mod rival_copies;
mod unfit_replicas;
