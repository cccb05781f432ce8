//! The temporary folder of one run. It is removed after a success; after a failure it is kept and its logs are shown.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

/// A handle to the folder. Every process holds one, so the folder outlives them all.
#[derive(Clone, Debug)]
pub struct Workspace(Arc<Folder>);

#[derive(Debug)]
struct Folder {
    path: PathBuf,
    finished: AtomicBool,
    notes: Mutex<BTreeMap<String, String>>,
    names: Mutex<HashMap<String, usize>>,
}

impl Workspace {
    /// Creates the folder. The run counts as failed until [`finish`](Self::finish) is called.
    pub fn new() -> Result<Self> {
        let path = tempfile::Builder::new().prefix("attache-lab-").tempdir()?.keep();
        Ok(Self(Arc::new(Folder { path, finished: false.into(), notes: Mutex::default(), names: Mutex::default() })))
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// `kind-0` on the first call, then `kind-1`, and so on.
    pub fn next_name(&self, kind: &str) -> String {
        let mut names = self.0.names.lock().unwrap();
        let count = names.entry(kind.to_owned()).or_default();
        *count += 1;
        format!("{kind}-{}", *count - 1)
    }

    /// Creates a folder inside, and returns its path.
    pub fn folder(&self, name: &str) -> Result<PathBuf> {
        let path = self.path().join(name);
        fs::create_dir_all(&path).with_context(|| format!("creating {}", path.display()))?;
        Ok(path)
    }

    /// Creates or replaces a file inside in one step, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> Result<PathBuf> {
        let (draft, path) = (self.path().join(format!("{name}.new")), self.path().join(name));
        fs::write(&draft, contents).with_context(|| format!("writing {}", draft.display()))?;
        fs::rename(draft, &path)?;
        Ok(path)
    }

    /// Remembers the latest `text` under `title`, to be shown if the run fails.
    pub fn note(&self, title: &str, text: String) {
        self.0.notes.lock().unwrap().insert(title.to_owned(), text);
    }

    /// Marks the run as a success, so that the folder is removed once its last process has ended.
    pub fn finish(&self) {
        self.0.finished.store(true, Ordering::Relaxed);
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if *self.finished.get_mut() && !std::thread::panicking() {
            let _ = fs::remove_dir_all(&self.path);
            return;
        }
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let mut logs: Vec<_> =
            entries.map(|entry| entry.path()).filter(|path| path.extension() == Some("log".as_ref())).collect();
        logs.sort();
        for log in logs {
            let name = log.file_name().unwrap_or_default().to_string_lossy();
            eprintln!("--- {name}\n{}", tail(&log, if name.starts_with("agent") { 12 } else { 3 }));
        }
        for (title, text) in self.notes.get_mut().iter().flat_map(|notes| notes.iter()) {
            eprintln!("--- {title}\n{text}");
        }
        eprintln!("--- the full logs are kept in {}", self.path.display());
    }
}

/// The last lines of a file.
pub(crate) fn tail(path: &Path, count: usize) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(count)..].join("\n")
}
