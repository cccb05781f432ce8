//! What the status says of each fault: its place, its cause and its remedy.

mod bad_input;
mod connections;
mod failed_nodes;
mod partial_coverage;
mod refused_writes;
