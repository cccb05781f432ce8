//! One client library at work: it writes new keys one at a time, and repeats each write until it is acknowledged.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use redis::cluster::ClusterClient;
use serde::Deserialize;
use tokio::task::JoinSet;

use crate::addr::Addr;
use crate::process;
use crate::process::Process;
use crate::redis::Login;
use crate::servers::{Tool, checkout};
use crate::workspace::Workspace;

/// How long a writer rests after each attempt.
const PAUSE: Duration = Duration::from_millis(20);

/// A cluster client that users have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    RedisPy,
    ValkeyGlide,
    RedisCrate,
}

impl Library {
    pub const ALL: [Self; 3] = [Self::RedisPy, Self::ValkeyGlide, Self::RedisCrate];
}

/// How a library is set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settings {
    Defaults,
    /// Those of docs/clients.md.
    Advised,
}

/// An acknowledged write.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Write {
    /// From its first attempt.
    pub seconds: f64,
    /// What the library raised for the attempts that failed.
    pub errors: Vec<String>,
}

enum Running {
    Python(Process),
    Rust { writes: Arc<Mutex<Vec<Write>>>, _task: JoinSet<()> },
}

/// Dropping it stops it.
pub(super) struct Writer {
    pub library: Library,
    pub settings: Settings,
    /// Write N sets the key of this prefix and N to N.
    pub prefix: String,
    running: Running,
}

impl Writer {
    pub async fn start(
        workspace: &Workspace,
        library: Library,
        settings: Settings,
        seeds: &[Addr],
        login: &Login,
    ) -> Result<Self> {
        let name = workspace.next_name("library");
        let prefix = format!("{name}:");
        let running = if library == Library::RedisCrate {
            start_crate(settings, prefix.clone(), seeds, login).await?
        } else {
            let mut command = process::command(Tool::Clients.path()?);
            command.arg(checkout().join("lab/src/libraries/writer.py"));
            command.args([library.to_string(), settings.to_string(), prefix.clone(), PAUSE.as_millis().to_string()]);
            command.args(seeds.iter().map(Addr::to_string));
            command.env("REDIS_USER", &login.user).env("REDIS_PASSWORD", &login.password);
            Running::Python(Process::spawn(workspace, &name, command)?)
        };
        Ok(Self { library, settings, prefix, running })
    }

    /// All acknowledged writes so far, in order.
    pub fn writes(&self) -> Result<Vec<Write>> {
        match &self.running {
            Running::Rust { writes, .. } => Ok(writes.lock().unwrap().clone()),
            Running::Python(process) => {
                process.ensure_alive()?;
                // The log also holds the libraries' warnings, and may end in half a line.
                Ok(process.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
            }
        }
    }
}

async fn start_crate(settings: Settings, prefix: String, seeds: &[Addr], login: &Login) -> Result<Running> {
    let mut builder = ClusterClient::builder(seeds.iter().map(|seed| format!("redis://{seed}")))
        .username(&login.user)
        .password(&login.password);
    if settings == Settings::Advised {
        builder = builder.min_retry_wait(20).max_retry_wait(100).response_timeout(Duration::from_secs(2));
    }
    let mut connection = builder.build()?.get_async_connection().await?;
    let (writes, mut task) = (Arc::<Mutex<Vec<Write>>>::default(), JoinSet::new());
    let shared = writes.clone();
    task.spawn(async move {
        for number in 0_u64.. {
            let (start, mut errors) = (Instant::now(), Vec::new());
            let set = redis::Cmd::set(format!("{prefix}{number}"), number);
            while let Err(error) = set.exec_async(&mut connection).await {
                errors.push(if error.is_timeout() { "Timeout".into() } else { format!("{:?}", error.kind()) });
                tokio::time::sleep(PAUSE).await;
            }
            shared.lock().unwrap().push(Write { seconds: start.elapsed().as_secs_f64(), errors });
            tokio::time::sleep(PAUSE).await;
        }
    });
    Ok(Running::Rust { writes, _task: task })
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RedisPy => "redis-py",
            Self::ValkeyGlide => "valkey-glide",
            Self::RedisCrate => "redis crate",
        })
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Advised { "advised" } else { "defaults" })
    }
}
