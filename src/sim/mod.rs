//! A deterministic simulator. A seed decides what happens to models of Redis Cluster, Consul, Nomad and the network; the
//! agents that ship lead the cluster through it, on a paused clock; and all that they do is judged against the truth.
//! docs/testing.md has the method.

mod agent;
mod ambush;
mod by_hand;
mod consul;
mod excuse;
mod faults;
mod fidelity;
mod health;
mod judge;
mod ledger;
mod neighbour;
mod operator;
mod redis;
mod rules;
mod run;
mod sabotage;
mod scheduler;
mod silence;
mod skew;
mod tests;
mod trace;
mod truth;
mod wire;
mod world;
