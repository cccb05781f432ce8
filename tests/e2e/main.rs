//! End-to-end tests: the built binaries beside real Consul, Redis and Nomad on loopback. They are one program, so that
//! they link once and wait side by side. One that takes minutes belongs in the Makefile's `LONG_TESTS`.

mod backup;
mod cli;
mod consul;
mod deploy;
mod diagnose;
mod disks;
mod handover;
mod http;
mod lab_instruments;
mod live;
mod membership;
mod moves;
mod promotion;
mod replicas;
mod safety;
mod scenario;
mod security;
mod versions;

/// The binary under test.
const ATTACHE: &str = env!("CARGO_BIN_EXE_attache");
