//! What the agent that holds the lock does. `rounds` is its loop.

pub mod go_tool;
pub mod publisher;
pub mod rounds;
pub mod steering;
