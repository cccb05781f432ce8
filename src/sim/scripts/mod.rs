//! Fixed scenarios that mostly wait: for a lease, a session, a grace period or the end of an outage.

mod absences;
mod leaders;
mod outages;
mod replacement;
mod stage;
