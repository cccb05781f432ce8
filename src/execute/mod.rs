//! Carries out steps under a lease, and makes no choices.

pub mod mover;
