//! Finds the programs that the lab runs: a suitable one on PATH, or else the build that `make servers` installed.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result};

/// A release line of Redis or Valkey.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Server {
    #[value(name = "redis-6.2")]
    Redis62,
    #[default]
    #[value(name = "redis-7.2")]
    Redis72,
    #[value(name = "redis-8")]
    Redis8,
    #[value(name = "valkey-9")]
    Valkey9,
}

impl Server {
    /// Every supported line, oldest first.
    pub const ALL: [Self; 4] = [Self::Redis62, Self::Redis72, Self::Redis8, Self::Valkey9];

    /// The server's executable.
    pub fn path(self) -> Result<PathBuf> {
        locate(self.name())
    }

    /// The command-line client that came with the server.
    pub fn cli(self) -> Result<PathBuf> {
        Ok(self.path()?.with_file_name(if self == Self::Valkey9 { "valkey-cli" } else { "redis-cli" }))
    }

    /// Before Redis 7 the bus always listens 10,000 above the client port.
    pub fn has_free_bus_port(self) -> bool {
        self != Self::Redis62
    }

    fn name(self) -> &'static str {
        match self {
            Self::Redis62 => "redis-6.2",
            Self::Redis72 => "redis-7.2",
            Self::Redis8 => "redis-8",
            Self::Valkey9 => "valkey-9",
        }
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A program other than Redis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Consul,
    Nomad,
    Vault,
    Tofu,
    Prometheus,
    Promtool,
    Chromium,
    /// An S3 server.
    Minio,
    /// A Python that has the client libraries.
    Clients,
}

impl Tool {
    /// The tool's executable.
    pub fn path(self) -> Result<PathBuf> {
        match self {
            Self::Consul => locate("consul"),
            Self::Nomad => locate("nomad"),
            Self::Vault => locate("vault"),
            Self::Tofu => locate("tofu"),
            Self::Prometheus => locate("prometheus"),
            Self::Promtool => locate("promtool"),
            Self::Chromium => locate("chromium"),
            Self::Minio => locate("minio"),
            Self::Clients => locate("clients"),
        }
    }
}

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    let lab = Path::new(env!("CARGO_MANIFEST_DIR"));
    lab.parent().unwrap_or(lab)
}

/// Asks the script that also installs the servers, so that "suitable" is defined in one place.
fn locate(name: &'static str) -> Result<PathBuf> {
    static FOUND: LazyLock<Mutex<HashMap<&str, PathBuf>>> = LazyLock::new(Mutex::default);
    let mut found = FOUND.lock().unwrap();
    if let Some(path) = found.get(name) {
        return Ok(path.clone());
    }
    let script = checkout().join("scripts/servers");
    let output =
        Command::new(&script).args(["path", name]).output().with_context(|| format!("running {}", script.display()))?;
    anyhow::ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    let path = PathBuf::from(String::from_utf8(output.stdout)?.trim_end());
    found.insert(name, path.clone());
    Ok(path)
}
