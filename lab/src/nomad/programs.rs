//! A private folder of the programs that one Nomad agent runs.
//!
//! It solves two problems. An unprivileged client may be unable to reach the checkout. And Nomad's tasks run in
//! sessions of their own, made to outlive it, so only the path that they were started from marks them as the lab's.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::process;

/// Once its standard input closes, however this process ends, kills whatever was started from the folder `$0`, as
/// a program or as a script.
const SWEEP: &str = r#"
    trap '' HUP INT TERM
    read -r _
    while pids=$(ps -Aww -o pid= -o args= | awk -v root="$0/" 'index($0, $1 " " root) || index($0, $1 " /bin/sh " root) { print $1 }'); [ -n "$pids" ]; do
        kill -s KILL $pids
    done
"#;

/// The folder. Dropping it ends every process that runs one of its programs.
#[derive(Debug)]
pub(super) struct Programs {
    root: PathBuf,
    sweeper: Child,
}

/// A line of the process table.
#[derive(Debug)]
pub(super) struct Running {
    pub pid: u32,
    pub parent: u32,
    pub args: String,
}

impl Running {
    pub fn is_script(&self) -> bool {
        self.args.starts_with("/bin/sh ") && self.args.contains("/local/start.sh ")
    }
}

impl Programs {
    pub fn new(root: &Path) -> Result<Self> {
        for folder in ["bin", "lib"] {
            open_folder(&root.join(folder))?;
        }
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", SWEEP]).arg(root).process_group(0);
        let sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self { root: root.to_owned(), sweeper })
    }

    pub fn bin(&self) -> PathBuf {
        self.root.join("bin")
    }

    /// Adds a program under `name`, with the libraries that a conda build looks for in `../lib`.
    pub fn add(&self, name: &str, program: &Path) -> Result<PathBuf> {
        let program = fs::canonicalize(program).with_context(|| format!("looking for {}", program.display()))?;
        let prefix = program.ancestors().nth(2).filter(|prefix| prefix.join("conda-meta").is_dir());
        if let Some(Ok(libraries)) = prefix.map(|prefix| fs::read_dir(prefix.join("lib"))) {
            for library in libraries.flatten().filter(|library| library.path().is_file()) {
                let (name, path) = (library.file_name(), self.root.join("lib").join(library.file_name()));
                if name.to_str().is_some_and(is_needed_by_a_server) && !path.exists() {
                    place(&fs::canonicalize(library.path())?, &path)?;
                }
            }
        }
        place(&program, &self.bin().join(name))?;
        Ok(self.bin().join(name))
    }

    /// The processes that run one of the programs, and the scripts that start Redis for any job.
    pub async fn running(&self) -> Result<Vec<Running>> {
        let mut ps = process::command("ps");
        ps.args(["-Aww", "-o", "pid=", "-o", "ppid=", "-o", "args="]);
        let table = process::run(ps).await?.success()?;
        let is_ours = |running: &Running| running.is_script() || Path::new(&running.args).starts_with(&self.root);
        Ok(table.lines().filter_map(parse).filter(is_ours).collect())
    }
}

impl Drop for Programs {
    fn drop(&mut self) {
        // Waiting closes the sweeper's standard input first.
        let _ = self.sweeper.wait();
    }
}

/// Creates a folder that any user may enter, whatever the umask.
pub(crate) fn open_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("creating {}", path.display()))?;
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
}

fn is_needed_by_a_server(library: &str) -> bool {
    ["libssl.", "libcrypto.", "libgcc_s.", "libatomic."].iter().any(|name| library.starts_with(name))
}

fn place(from: &Path, to: &Path) -> Result<()> {
    let open_to_all = fs::metadata(from)?.permissions().mode() & 0o005 == 0o005;
    if !open_to_all || fs::hard_link(from, to).is_err() {
        // Not in this process: a child that another thread is starting could hold the copy open, so it would not run.
        let copied = process::command("cp").arg(from).arg(to).status()?;
        ensure!(copied.success(), "copying {} to {} failed", from.display(), to.display());
        fs::set_permissions(to, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn parse(line: &str) -> Option<Running> {
    let (pid, rest) = line.trim_start().split_once(' ')?;
    let (parent, args) = rest.trim_start().split_once(' ')?;
    Some(Running { pid: pid.parse().ok()?, parent: parent.parse().ok()?, args: args.to_owned() })
}
