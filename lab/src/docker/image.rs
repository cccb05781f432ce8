//! Images made from this machine's own files, so that no registry is needed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::engine::{Engine, docker};
use crate::process;

const SYSTEM_PATH: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

/// The files of an image that is being put together.
pub struct Image<'a> {
    engine: &'a Engine,
    tag: String,
    root: PathBuf,
}

impl<'a> Image<'a> {
    /// An image with no files yet.
    pub fn new(engine: &'a Engine, name: &str) -> Result<Self> {
        let root = engine.workspace.folder(&format!("image-{name}"))?;
        // Nomad pulls an image with the tag `latest` even if it has it.
        Ok(Self { engine, tag: format!("{}:local", engine.name(name)), root })
    }

    /// Writes a file that anyone may read and run.
    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.place(Path::new(path))?;
        fs::write(&path, contents)?;
        Ok(fs::set_permissions(path, fs::Permissions::from_mode(0o755))?)
    }

    /// Copies a file of this machine to `path`.
    pub fn copy(&self, file: &Path, path: &Path) -> Result<()> {
        fs::copy(file, self.place(path)?).with_context(|| format!("copying {}", file.display())).map(drop)
    }

    /// Adds some of the system's commands to /bin, with their libraries.
    pub async fn add_commands(&self, names: &[&str]) -> Result<()> {
        for name in names {
            let program = SYSTEM_PATH.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.is_file());
            let program = program.with_context(|| format!("{name} is not installed. Run: make test-hosts"))?;
            self.copy(&program, &Path::new("/bin").join(name))?;
            self.add_libraries_of(&program).await?;
        }
        Ok(())
    }

    /// Adds the shared libraries that a program loads, and returns their paths. The system's keep their place. Those
    /// that a conda build finds in `../lib` go to /usr/local/lib, where a copy in /usr/local/bin finds them.
    pub async fn add_libraries_of(&self, program: &Path) -> Result<Vec<PathBuf>> {
        let mut ldd = process::command("ldd");
        ldd.arg(program);
        // It fails for a static program, which needs none.
        let listed = process::run(ldd).await?.stdout;
        let libraries: Vec<_> = listed.split_whitespace().filter(|word| word.starts_with('/')).collect();
        for library in &libraries {
            let own = library.split_once("/../lib/").map(|(_, name)| format!("/usr/local/lib/{name}"));
            self.copy(Path::new(library), Path::new(own.as_deref().unwrap_or(library)))?;
        }
        Ok(libraries.into_iter().map(PathBuf::from).collect())
    }

    /// Hands the files to the engine, with these Dockerfile instructions, and returns the image's tag.
    pub async fn import(self, instructions: &[&str]) -> Result<String> {
        let archive = self.root.with_extension("tar");
        let mut tar = process::command("tar");
        tar.args(["--owner=0", "--group=0", "--mode=a+rX", "-cf"]).arg(&archive).arg("-C").arg(&self.root).arg(".");
        process::run(tar).await?.success()?;
        let label = format!("LABEL {}", self.engine.label());
        let all = [label.as_str(), "ENV PATH=/usr/local/bin:/bin"].into_iter().chain(instructions.iter().copied());
        let changes = all.map(|instruction| format!("--change={instruction}"));
        docker(["import".into()].into_iter().chain(changes).chain([archive.display().to_string(), self.tag.clone()]))
            .await?;
        fs::remove_file(archive)?;
        fs::remove_dir_all(&self.root)?;
        Ok(self.tag)
    }

    fn place(&self, path: &Path) -> Result<PathBuf> {
        let path = self.root.join(path.strip_prefix("/")?);
        fs::create_dir_all(path.parent().context("a file needs a name")?)?;
        Ok(path)
    }
}
