//! How far a step of a command has come.

pub enum Progress {
    Done,
    /// With what it waits for.
    Waiting(String),
}
