//! Planner cases: a cluster written as text, and the steps or conditions that must follow.

mod cases;
mod losses;
mod races;
mod repairs;
mod scenario;
mod stops;
mod succession;
