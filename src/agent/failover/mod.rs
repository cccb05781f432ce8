//! What an agent does without the leader when a primary stops, dies or falls silent.

pub mod crash;
pub mod local;
pub mod silence;
pub mod stop;
