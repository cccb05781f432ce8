//! Planner cases: a cluster written as text, and the steps or conditions that must follow.

mod admission;
mod ailments;
mod balance;
mod cases;
mod disks;
mod freshness;
mod hosts;
mod losses;
mod memory;
mod neighbours;
mod ownership;
mod promotions;
mod races;
mod repairs;
mod scenario;
mod silence;
mod steering;
mod stops;
mod volumes;
