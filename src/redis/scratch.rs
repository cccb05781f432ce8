//! A server of our own that reads an RDB file or an append-only file, so that attache need not know the formats.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use redis::{FromRedisValue, Value};
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::keyspace::failed;
use super::parse::server_version;
use super::signs::part;
use super::wire::Wire;
use super::{Caller, Connection, Connector, Database, Keyspace, Settings};
use crate::model::{Address, Version};

/// Runs the server, and ends it and removes its folder `$0` when standard input closes, however this process ends.
const GUARD: &str = r#"exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill -s KILL 0) & exec "$@" >"$0/log" 2>&1"#;
/// The limit on a value is the cluster's to set.
const ARGUMENTS: &str = "--port 0 --unixsocket socket --databases 1024 --dbfilename dump.rdb --appendfsync no \
                         --auto-aof-rewrite-percentage 0 --proto-max-bulk-len 1024gb";
const POLL: Duration = Duration::from_millis(10);

/// What a scratch server finds in its folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Rdb,
    /// One file, as up to Redis 6.2.
    AppendOnly,
    /// A manifest, with the files that it names beside it.
    AppendOnlyFolder,
}

impl Form {
    /// Where in the folder the server looks for the file, or for the manifest.
    pub fn path(self) -> &'static Path {
        Path::new(match self {
            Self::Rdb => "dump.rdb",
            Self::AppendOnly => "appendonly.aof",
            Self::AppendOnlyFolder => "appendonlydir/appendonly.aof.manifest",
        })
    }
}

/// A running server with its data loaded. It listens only on a socket in a folder that no other user can enter.
pub struct Scratch {
    connection: Connection,
    pub version: Version,
    patience: Duration,
    _server: Child,
    folder: TempDir,
}

impl Scratch {
    /// Starts `program` on what is in `folder`, and returns once that is loaded. It may stand still for `patience`.
    pub async fn load(program: &Path, folder: TempDir, form: Form, patience: Duration) -> Result<Self> {
        let mut command = Command::new("sh");
        // The server is to start in the folder, and a path to it may be relative to ours.
        let program = if program.components().count() > 1 { std::path::absolute(program)? } else { program.to_owned() };
        command.args(["-c", GUARD]).arg(folder.path()).arg(&program).args(ARGUMENTS.split_whitespace());
        command.args(["--appendonly", if form == Form::Rdb { "no" } else { "yes" }, "--save", ""]);
        command
            .current_dir(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut server = command.spawn().context("cannot start sh, which runs the scratch server")?;
        let (program, mut loaded, mut moved_at) = (program.display(), String::new(), Instant::now());
        loop {
            if let Some(status) = server.try_wait()? {
                if matches!(status.code(), Some(126 | 127)) {
                    bail!("{program} cannot be run; install it, or give --redis-server");
                }
                bail!("{program} cannot load it: {}", last_words(folder.path()));
            }
            if let Ok(Some((connection, info))) = timeout(patience, look(folder.path(), patience)).await {
                if let Some(version) =
                    server_version(|name| field(&info, name)).filter(|_| field(&info, "loading") == "0")
                {
                    // It would pass over the folder, and start empty.
                    ensure!(
                        form != Form::AppendOnlyFolder || version.major >= 7,
                        "{version} reads no append-only folder"
                    );
                    return Ok(Self { connection, version, patience, _server: server, folder });
                }
                if field(&info, "loading_loaded_bytes") != loaded {
                    (loaded, moved_at) = (field(&info, "loading_loaded_bytes").to_owned(), Instant::now());
                }
            }
            ensure!(
                moved_at.elapsed() < patience,
                "gave up waiting for {program}, which has stood still for --timeout"
            );
            sleep(POLL).await;
        }
    }

    /// Whether an append-only file ended in the middle of a command, which the server has dropped.
    pub fn was_cut_short(&self) -> bool {
        log(self.folder.path()).contains("aof-load-truncated is enabled")
    }

    /// Each database that has keys.
    pub async fn databases(&self) -> Result<Vec<Database>> {
        let keyspace: String = self.call(redis::cmd("INFO").arg("keyspace")).await?;
        let database = |line: &str| {
            let (number, counts) = line.strip_prefix("db")?.split_once(':')?;
            let count = |name| part(counts, name)?.parse::<u64>().ok();
            Some(Database {
                number: number.parse().ok()?,
                keys: count("keys=")?,
                has_expiring_keys: count("expires=") != Some(0),
                has_expiring_fields: count("subexpiry=").or(count("keys_with_volatile_items=")) > Some(0),
            })
        };
        Ok(keyspace.lines().filter_map(database).collect())
    }

    /// Starts a pass over one of them.
    pub async fn keyspace(&self, database: Database) -> Result<Keyspace> {
        let wire = async || {
            let stream = UnixStream::connect(self.folder.path().join("socket")).await;
            stream.map(|stream| Wire::new(stream, self.patience)).context("the scratch server failed")
        };
        Keyspace::open([wire().await?, wire().await?], database, self.version).await
    }

    /// The code of each function library.
    pub async fn libraries(&self) -> Result<Vec<Vec<u8>>> {
        let listed: Vec<HashMap<String, Value>> = match self.version.major {
            ..7 => Vec::new(),
            _ => self.call(redis::cmd("FUNCTION").arg(("LIST", "WITHCODE"))).await?,
        };
        let code = |mut library: HashMap<String, Value>| {
            self.connection.decode(library.remove("library_code").unwrap_or(Value::Nil))
        };
        listed.into_iter().map(code).collect::<Result<_, _>>().map_err(|error| failed(error.fault))
    }

    /// The names of its modules.
    pub async fn modules(&self) -> Result<Vec<String>> {
        let info: String = self.call(redis::cmd("INFO").arg("modules")).await?;
        let name = |line: &str| Some(line.strip_prefix("module:name=")?.split(',').next()?.to_owned());
        Ok(info.lines().filter_map(name).collect())
    }

    /// The names of its search indexes.
    pub async fn indexes(&self) -> Result<Vec<String>> {
        match self.modules().await?.iter().any(|module| module == "search") {
            true => self.call(&redis::cmd("FT._LIST")).await,
            false => Ok(Vec::new()),
        }
    }

    async fn call<T: FromRedisValue>(&self, command: &redis::Cmd) -> Result<T> {
        self.connection.call(command).await.map_err(|error| failed(error.fault))
    }
}

/// A connection to the server and its `INFO`, once it answers.
async fn look(folder: &Path, patience: Duration) -> Option<(Connection, String)> {
    let stream = UnixStream::connect(folder.join("socket")).await.ok()?;
    let connector = Connector::new(Settings::default(), Caller::Unnamed).with_timeout(patience);
    let address = Address { host: "scratch".into(), port: 0 };
    let connection = connector.start(stream, &address, (Ipv4Addr::UNSPECIFIED, 0).into()).await.ok()?;
    let info = connection.call(&redis::cmd("INFO")).await.ok()?;
    Some((connection, info))
}

fn field<'a>(info: &'a str, name: &str) -> &'a str {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default()
}

fn log(folder: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(folder.join("log")).unwrap_or_default()).into_owned()
}

/// The first warnings of a server that has given up, which name the cause.
fn last_words(folder: &Path) -> String {
    let log = log(folder);
    let warnings = log.lines().filter_map(|line| Some(line.split_once(" # ")?.1.trim()));
    let is_cause = |warning: &&str| {
        !["WARNING", "oO0", "Redis version", "Configuration", "Server init"]
            .iter()
            .any(|word| warning.starts_with(word))
    };
    let causes: Vec<_> = warnings.filter(is_cause).take(2).collect();
    let words =
        if causes.is_empty() { log.lines().last().unwrap_or("it wrote no log").to_owned() } else { causes.join(" ") };
    format!("{words:.300}")
}
