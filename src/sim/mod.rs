//! A deterministic simulator. A seed decides what happens to models of Redis Cluster, Consul, Nomad and the network; the
//! agents that ship lead the cluster through it, on a paused clock; and all that they do is judged against the truth.
//! docs/testing.md has the method.

mod agent;
mod checks;
mod consul;
mod faults;
mod fidelity;
mod nomad;
mod operator;
mod redis;
mod run;
mod sabotage;
mod scenarios;
mod scripts;
mod tests;
mod trace;
mod world;
