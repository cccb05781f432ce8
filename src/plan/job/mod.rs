//! What the leader orders from Nomad.

pub mod steer;
pub mod volumes;
