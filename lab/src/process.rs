//! Child processes that log to a file, take signals, and never outlive the process that started them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::wait::PATIENCE;
use crate::workspace::{Workspace, tail};

/// Leads the process group of all our children, and kills the group when its standard input closes. That happens
/// however this process ends, SIGKILL included, which no destructor or signal handler could cover.
static REAPER: LazyLock<Child> = LazyLock::new(|| {
    Command::new("sh")
        .args(["-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"])
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("sh is on PATH")
});

/// A command whose process dies with this one, and which sees none of the user's own settings for attache, Consul,
/// Nomad, Vault, S3 or a proxy.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.process_group(REAPER.id().cast_signed()).stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let ours = ["ATTACHE_", "CONSUL_", "NOMAD_", "VAULT_", "REDISCLI_", "AWS_", "MINIO_"]
            .iter()
            .any(|prefix| upper.starts_with(prefix));
        if ours || upper.ends_with("_PROXY") {
            command.env_remove(name);
        }
    }
    command
}

/// What a command that ran to its end left behind.
#[derive(Clone, Debug)]
pub struct Output {
    /// The exit status, or `None` if a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output of a command that succeeded; all its output as an error otherwise.
    pub fn success(self) -> Result<String> {
        ensure!(self.code == Some(0), "the command exited with {:?}:\n{}", self.code, self.text());
        Ok(self.stdout)
    }

    /// Standard output, then standard error.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

/// Runs a [`command`] to its end. Dropping the future kills it.
pub async fn run(command: Command) -> Result<Output> {
    let program = command.get_program().to_owned();
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
    let output = output.with_context(|| format!("running {}", program.display()))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) })
}

/// A process in the background. Dropping it kills it.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Mutex<Child>,
    paused: AtomicBool,
    log: PathBuf,
    _workspace: Workspace,
}

impl Process {
    /// Starts a [`command`], and appends its output to `<name>.log` in the workspace.
    pub fn spawn(workspace: &Workspace, name: &str, mut command: Command) -> Result<Self> {
        let log = workspace.path().join(format!("{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        let child = command.stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("starting {}", command.get_program().display()))?;
        Ok(Self { name: name.into(), child: child.into(), paused: false.into(), log, _workspace: workspace.clone() })
    }

    /// The process ID.
    pub fn pid(&self) -> u32 {
        self.child.lock().unwrap().id()
    }

    /// How the process ended, if it has.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().ok().flatten()
    }

    /// Whether the process has neither ended nor been paused.
    pub fn is_running(&self) -> bool {
        self.exit_status().is_none() && !self.paused.load(Ordering::Relaxed)
    }

    /// Fails, with the end of the log, if the process has ended.
    pub fn ensure_alive(&self) -> Result<()> {
        match self.exit_status() {
            Some(status) => bail!("{} ended ({status}):\n{}", self.name, tail(&self.log, 10)),
            None => Ok(()),
        }
    }

    /// Sends a signal, unless the process has ended and its ID may be another's.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().unwrap();
        if let Ok(None) = child.try_wait() {
            let _ = nix::sys::signal::kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
        if matches!(signal, Signal::SIGSTOP | Signal::SIGCONT) {
            self.paused.store(signal == Signal::SIGSTOP, Ordering::Relaxed);
        }
    }

    /// Freezes the process, with its connections open.
    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    /// Lets a paused process go on.
    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    /// `kill -9`. The process is gone when this returns.
    pub fn kill(&self) {
        let mut child = self.child.lock().unwrap();
        let _ = child.kill();
        let _ = child.wait();
    }

    /// Sends SIGTERM, and waits for the process to end.
    pub async fn stop(&self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM);
        self.exited().await
    }

    /// Waits for the process to end.
    pub async fn exited(&self) -> Result<ExitStatus> {
        let ended = async {
            loop {
                match self.exit_status() {
                    Some(status) => return status,
                    None => tokio::time::sleep(Duration::from_millis(5)).await,
                }
            }
        };
        tokio::time::timeout(PATIENCE, ended).await.with_context(|| format!("waiting for {} to exit", self.name))
    }

    /// All that this process, and earlier ones of the same name, have printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
