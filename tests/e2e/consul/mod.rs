//! The leader's lock, the values that Consul stores, and Consul's own failures.

mod leaders;
mod outages;
mod stored_values;
