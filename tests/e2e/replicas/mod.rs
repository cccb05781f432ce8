//! Where replicas go, and how a missing one is replaced.

mod placement;
mod replacement;
