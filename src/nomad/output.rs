//! The ends of a task's two streams, which say why it has stopped.

use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use reqwest::Method;

use super::api::{Api, Error};

const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// How many bytes of each are read.
const TAIL: u64 = 4096;

/// Those of the Redis in this process's allocation.
pub fn redis_output() -> Option<[String; 2]> {
    let folder = PathBuf::from(super::variable("NOMAD_ALLOC_DIR")?).join("logs");
    Some(STREAMS.map(|stream| tail(&folder, &format!("{}.{stream}.", super::REDIS_TASK)).unwrap_or_default()))
}

/// Nomad numbers a stream's files as it rotates them.
fn tail(folder: &Path, prefix: &str) -> Option<String> {
    let number = |entry: std::fs::DirEntry| entry.file_name().to_str()?.strip_prefix(prefix)?.parse::<u64>().ok();
    let latest = folder.read_dir().ok()?.flatten().filter_map(number).max()?;
    let (mut file, mut bytes) = (std::fs::File::open(folder.join(format!("{prefix}{latest}"))).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(TAIL))).ok()?;
    file.take(TAIL).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

impl Api {
    /// Those of any task.
    pub async fn output(&self, allocation: &str, task: &str) -> Result<[String; 2], Error> {
        let read = |stream| {
            let query = [("task", task), ("type", stream), ("origin", "end"), ("plain", "true")];
            let request = self.request(Method::GET, &["client", "fs", "logs", allocation]);
            self.send(request.query(&query).query(&[("offset", TAIL)]), "read a task's log")
        };
        let (stdout, stderr) = futures::try_join!(read(STREAMS[0]), read(STREAMS[1]))?;
        Ok([stdout, stderr])
    }
}
