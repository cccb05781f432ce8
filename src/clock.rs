//! The wall clock. The planner and the model cannot reach it.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::model::Timestamp;

/// The present moment.
pub fn now() -> Timestamp {
    #[cfg(test)]
    if let Some(process) = crate::environment::simulated::process() {
        return process.now();
    }
    Timestamp(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64)
}
