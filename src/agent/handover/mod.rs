//! Gets a primary's role to a replica when this agent is told to stop, or its node dies.

mod crash;
mod stop;

pub use crash::after_crash;
pub use stop::before_stop;
