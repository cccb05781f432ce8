//! Tells Redis's parent that an agent runs. A restart signals both at once, and Redis must outlive the handover.

use std::path::Path;

use anyhow::{Context, Result};

/// The file exists until this is dropped. It is empty until the agent is told to stop.
pub struct Presence(tempfile::TempPath);

impl Presence {
    pub fn announce(path: &Path) -> Result<Self> {
        let file = std::fs::write(path, "").and_then(|()| tempfile::TempPath::try_from_path(path));
        file.map(Self).with_context(|| format!("cannot write {}; choose another --presence-file", path.display()))
    }

    pub fn ask_for_time(&self) {
        if let Err(error) = std::fs::write(&self.0, "handing over\n") {
            tracing::warn!(
                "Redis may be stopped before the handover, since {} cannot be written: {error}",
                self.0.display()
            );
        }
    }
}
