//! A deterministic simulator. A seed decides what happens to a model of Redis Cluster, Consul and the scheduler; the
//! real planner leads the cluster through it; and every plan is judged against the truth.
//! docs/testing.md has the method.

mod agent;
mod consul;
mod excuse;
mod execute;
mod failover;
mod faults;
mod fidelity;
mod handover;
mod health;
mod ledger;
mod mover;
mod neighbour;
mod observe;
mod operator;
mod redis;
mod rules;
mod sabotage;
mod scheduler;
mod silence;
mod skew;
mod tests;
mod trace;
mod truth;
mod world;
