//! Keeps this agent's own node as the documents say: its settings, its users and its certificate.

mod admin;
mod certificate;
mod lockout;
mod password;
mod settings;
mod task;
mod users;

pub use task::run;
