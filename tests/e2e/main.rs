//! End-to-end tests: the built binaries beside real Consul, Redis and Nomad on loopback. They are one program, so that
//! they link once and wait side by side. They start in the order of their names, so a long one should not sort last.

mod backup;
mod bad_input;
mod chaos;
mod cli;
mod coverage;
mod crash;
mod deploy;
mod diagnosis;
mod disks;
mod dropin;
mod everyday;
mod form;
mod grow;
mod handover;
mod harm;
mod http;
mod job_file;
mod leaders;
mod life_cycle;
mod loss;
mod monitoring;
mod moves;
mod nomad;
mod opentofu;
mod outage;
mod page;
mod repair;
mod replace;
mod scale;
mod secure;
mod shrink;
mod steering;
mod stop;
mod stored;
mod versions;
mod view;
mod workshop;

/// The binary under test.
const ATTACHE: &str = env!("CARGO_BIN_EXE_attache");
