//! One run's containers, networks and images, and the `docker` command.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use crate::process;
use crate::workspace::Workspace;

/// Once its standard input closes, however this process ends, removes whatever has the label `$0`. Removing an image
/// can uncover its parent, and a container may have been on its way, so it goes round until nothing is left.
const SWEEP: &str = r#"
    trap '' HUP INT TERM
    read -r _
    for round in 1 2 3 4 5 6 7 8; do
        found=
        for kind in container network image; do
            case $kind in
            container) list=--all remove='--force --volumes' ;;
            network) list= remove= ;;
            image) list= remove=--force ;;
            esac
            ids=$(docker $kind ls --quiet $list --filter "label=$0")
            [ -z "$ids" ] || { found=yes; docker $kind rm $remove $ids; }
        done
        [ -n "$found" ] || exit
    done
"#;

/// One run's share of the engine. Dropping it removes the run's containers, networks and images.
#[derive(Debug)]
pub struct Engine {
    id: String,
    sweeper: Child,
    /// Containers mount its folders, so it must outlive them.
    pub(super) workspace: Workspace,
}

impl Engine {
    /// Fails if no engine answers.
    pub async fn connect(workspace: &Workspace) -> Result<Self> {
        docker(["version"]).await.context("this needs a Docker engine on this machine, and the right to use it")?;
        let id = format!("attache-lab-{:08x}", fastrand::u32(..));
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", SWEEP, &label(&id)]).process_group(0);
        let sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { id, sweeper, workspace: workspace.clone() })
    }

    /// A name that no other run uses.
    pub fn name(&self, what: &str) -> String {
        format!("{}-{what}", self.id)
    }

    /// What marks a thing as this run's. A container inherits it from its image, whoever starts it.
    pub fn label(&self) -> String {
        label(&self.id)
    }

    /// The names and process IDs of this run's running containers.
    pub async fn containers(&self) -> Result<Vec<(String, u32)>> {
        let ids = docker(["ps", "--quiet", "--filter", &format!("label={}", self.label())]).await?;
        let mut inspect = process::command("docker");
        inspect.args(["inspect", "--format", "{{.Name}} {{.State.Pid}}"]).args(ids.lines());
        // It fails if there are none, or if one has just gone, and lists the rest all the same.
        let listed = process::run(inspect).await?.stdout;
        let parse = |line: &str| {
            let (name, pid) = line.trim_start_matches('/').split_once(' ')?;
            Some((name.to_owned(), pid.parse().ok().filter(|&pid| pid != 0)?))
        };
        Ok(listed.lines().filter_map(parse).collect())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // Waiting closes the sweeper's standard input first.
        let _ = self.sweeper.wait();
    }
}

fn label(id: &str) -> String {
    format!("attache-lab={id}")
}

/// Runs `docker` with these arguments, and returns what it prints.
pub async fn docker(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String> {
    let mut command = process::command("docker");
    command.args(args);
    let shown = format!("{command:?}");
    Ok(process::run(command).await?.success().context(shown)?.trim_end().to_owned())
}
