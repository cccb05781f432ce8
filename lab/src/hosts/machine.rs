//! One machine: a container with an address and a disk of its own, whose agents can be frozen or lose power.

use std::fs;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;

use crate::docker::{Engine, docker};
use crate::nomad::{open_folder, unprivileged};
use crate::process::{self, Process, Signal};
use crate::wait::eventually;
use crate::workspace::Workspace;

/// What all machines of a lab are made from.
pub(super) struct Template<'a> {
    pub engine: &'a Engine,
    pub workspace: &'a Workspace,
    pub image: &'a str,
    pub network: &'a str,
    /// Holds `bin` and `lib`, which every machine sees, and a folder for each machine, which only that one sees.
    pub folder: &'a Path,
}

/// Which of a machine's packets a cut drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// It hears nothing, and is heard.
    In,
    /// It hears, and is not heard.
    Out,
    Both,
}

/// A second path to a machine's folder, short enough for the sockets of Nomad's Task API.
const SHORT_FOLDER: &str = "/machine";

/// A machine. The container itself stays up throughout, so that the address does: root runs only its first process and
/// its network, and everything else is an unprivileged user's.
#[derive(Debug)]
pub struct Machine {
    /// What Consul and Nomad call it.
    pub name: String,
    pub ip: String,
    container: String,
    /// It has the same path inside and outside.
    folder: PathBuf,
    bin: PathBuf,
    agents: Vec<Vec<String>>,
    /// The `docker exec` commands that copy output to the logs.
    attached: Mutex<Vec<Process>>,
    workspace: Workspace,
}

impl Machine {
    /// Starts the container, with no agent in it yet.
    pub(super) async fn create(template: &Template<'_>, name: String) -> Result<Self> {
        let (container, folder, bin) =
            (template.engine.name(&name), template.folder.join(&name), template.folder.join("bin"));
        let (uid, gid) = unprivileged();
        for path in [&folder, &folder.join("srv")] {
            open_folder(path)?;
            chown(path, Some(uid), Some(gid))?;
        }
        let mount = |path: &Path, mode: &str| format!("--volume={0}:{0}:{mode}", path.display());
        docker([
            "run",
            "--detach",
            "--pull=never",
            &format!("--name={container}"),
            &format!("--hostname={name}"),
            &format!("--network={}", template.network),
            // No name is ever passed on to a real resolver.
            "--dns=127.0.0.1",
            // Faults are made in the container's own network namespace.
            "--cap-drop=ALL",
            "--cap-add=NET_ADMIN",
            "--security-opt=no-new-privileges",
            "--device=/dev/net/tun",
            "--tmpfs=/tmp",
            &mount(&bin, "ro"),
            &mount(&template.folder.join("lib"), "ro"),
            &mount(&folder, "rw"),
            &format!("--volume={}:/srv", folder.join("srv").display()),
            &format!("--volume={}:{SHORT_FOLDER}", folder.display()),
            template.image,
            // A shell that waits also reaps the orphans.
            "sh",
            "-c",
            "sleep infinity; exit",
        ])
        .await?;
        let ip = docker(["inspect", "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", &container]);
        let (ip, workspace) = (ip.await?, template.workspace.clone());
        Ok(Self { name, ip, container, folder, bin, agents: Vec::new(), attached: Mutex::default(), workspace })
    }

    /// The folder that the machine sees as /srv.
    pub fn srv(&self) -> PathBuf {
        self.folder.join("srv")
    }

    /// Starts `consul agent` or `nomad agent` with these configuration files, now and at every power-on.
    pub(super) fn install(&mut self, program: &str, files: &[(&str, String)]) -> Result<()> {
        let flag = if program == "consul" { "-config-file" } else { "-config" };
        let data = format!("-data-dir={SHORT_FOLDER}/{program}");
        let mut words = vec![program.to_owned(), "agent".into(), data];
        for (name, contents) in files {
            let path = self.folder.join(format!("{program}-{name}"));
            fs::write(&path, contents)?;
            chown(&path, Some(unprivileged().0), None)?;
            words.push(format!("{flag}={}", path.display()));
        }
        self.start(&words)?;
        self.agents.push(words);
        Ok(())
    }

    fn start(&self, words: &[String]) -> Result<()> {
        let (uid, gid) = unprivileged();
        let mut command = process::command("docker");
        command.args(["exec", &format!("--user={uid}:{gid}"), &format!("--env=HOME={}", self.folder.display())]);
        command.arg(format!("--env=PATH={}:/bin", self.bin.display())).arg(&self.container);
        command.arg(self.bin.join(&words[0])).args(&words[1..]);
        let process = Process::spawn(&self.workspace, &format!("{}-{}", self.name, words[0]), command)?;
        self.attached.lock().unwrap().push(process);
        Ok(())
    }

    /// Runs a shell script as the container's root, who may change its network and nothing else.
    pub(super) async fn script(&self, script: &str) -> Result<String> {
        docker(["exec", &self.container, "sh", "-ec", script]).await
    }

    /// Adds rules to an nftables table, for the packets that meet a condition. `PEER` in it is the other end.
    pub(super) async fn drop_packets(&self, table: &str, direction: Direction, condition: &str) -> Result<()> {
        let mut commands = format!("add table ip {table};");
        for (spared, hook, link, end) in
            [(Direction::Out, "input", "iif", "saddr"), (Direction::In, "output", "oif", "daddr")]
        {
            if direction != spared {
                let condition = condition.replace("PEER", end);
                commands += &format!("add chain ip {table} {hook} {{ type filter hook {hook} priority 0; }};");
                commands += &format!("add rule ip {table} {hook} {link} != lo {condition} drop;");
            }
        }
        self.script(&format!("nft '{commands}'")).await.map(drop)
    }

    pub(super) async fn pass_packets(&self, table: &str) -> Result<()> {
        // Adding it first makes it no error that there was none.
        self.script(&format!("nft 'add table ip {table}; delete table ip {table}'")).await.map(drop)
    }

    /// Stops every process where it is. The kernel goes on taking connections, as on a machine that hangs.
    pub async fn freeze(&self) -> Result<()> {
        self.signal_until(Signal::SIGSTOP, |state| state.starts_with('T')).await
    }

    /// Lets a frozen machine go on.
    pub async fn thaw(&self) -> Result<()> {
        self.signal_until(Signal::SIGCONT, |state| !state.starts_with('T')).await
    }

    /// Ends every process without a word to anyone: no connection is closed or refused. The disk is kept.
    pub async fn power_off(&self) -> Result<()> {
        self.drop_packets("power", Direction::Both, "").await?;
        self.signal_until(Signal::SIGKILL, |_| false).await
    }

    /// Starts the agents again, from the disk.
    pub async fn power_on(&self) -> Result<()> {
        self.pass_packets("power").await?;
        self.agents.iter().try_for_each(|words| self.start(words))
    }

    /// Signals the machine's unprivileged processes, each by its ID, until the state of each that lives is `done`.
    async fn signal_until(&self, signal: Signal, done: impl Fn(&str) -> bool) -> Result<()> {
        let user = unprivileged().0.to_string();
        eventually(&format!("the processes of {} to take {signal}", self.name), async || {
            let table = docker(["top", &self.container, "-o", "pid,uid,stat"]).await?;
            let mut left = 0;
            for line in table.lines().skip(1) {
                let columns: Vec<_> = line.split_whitespace().collect();
                let &[pid, uid, state] = columns.first_chunk().context("docker top gave a short line")?;
                if uid == user && !state.starts_with('Z') && !done(state) {
                    // It may have ended since.
                    let _ = nix::sys::signal::kill(Pid::from_raw(pid.parse()?), signal);
                    left += 1;
                }
            }
            ensure!(left == 0, "{left} have not");
            Ok(())
        })
        .await
    }
}
