//! A server of our own that reads an RDB file, so that attache need not know the format.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use redis::Value;
use tempfile::TempDir;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::parse::server_version;
use super::{Caller, Connection, Connector, Error, Fault, Key, Settings};
use crate::model::{Address, Timestamp, Version};

/// Runs the server, and ends it and removes its folder `$0` when standard input closes, however this process ends.
const GUARD: &str = r#"exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill -s KILL 0) & exec "$@" >"$0/log" 2>&1"#;
const ARGUMENTS: &str = "--port 0 --unixsocket socket --databases 1024 --appendonly no --dbfilename dump.rdb";
const POLL: Duration = Duration::from_millis(10);
/// One key of gigabytes takes its time.
const PATIENCE: Duration = Duration::from_secs(300);
const KEYS_A_SCAN: usize = 1_000;

/// A running server with one file loaded. It listens only on a socket in a folder that no other user can enter.
pub struct Scratch {
    connection: Connection,
    pub version: Version,
    _server: Child,
    _folder: TempDir,
}

/// A key as `RESTORE` takes it.
pub struct Dump {
    pub name: Vec<u8>,
    pub payload: Vec<u8>,
    pub expires_at: Option<Timestamp>,
}

impl Scratch {
    /// The name that the file must have in its folder.
    pub const FILE: &str = "dump.rdb";

    /// Starts `program` on the file in `folder`, and returns once that is loaded.
    pub async fn load(program: &Path, folder: TempDir) -> Result<Self> {
        let mut command = Command::new("sh");
        // The server is to start in the folder, and a path to it may be relative to ours.
        let program = if program.components().count() > 1 { std::path::absolute(program)? } else { program.to_owned() };
        command.args(["-c", GUARD]).arg(folder.path()).arg(&program).args(ARGUMENTS.split(' ')).args(["--save", ""]);
        command
            .current_dir(folder.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut server = command.spawn().context("cannot start sh, which runs the scratch server")?;
        loop {
            if let Some(status) = server.try_wait()? {
                if matches!(status.code(), Some(126 | 127)) {
                    bail!("{} cannot be run; install it, or give --redis-server", program.display());
                }
                bail!("{} cannot load it: {}", program.display(), last_words(folder.path()));
            }
            if let Some((connection, version)) = connect(folder.path()).await {
                return Ok(Self { connection, version, _server: server, _folder: folder });
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Each database that has keys, with their count.
    pub async fn databases(&self) -> Result<Vec<(u32, u64)>> {
        let keyspace: String = self.connection.call(redis::cmd("INFO").arg("keyspace")).await.map_err(failed)?;
        let database = |line: &str| {
            let (number, counts) = line.strip_prefix("db")?.split_once(":keys=")?;
            Some((number.parse().ok()?, counts.split(',').next()?.parse().ok()?))
        };
        Ok(keyspace.lines().filter_map(database).collect())
    }

    /// The code of each function library.
    pub async fn libraries(&self) -> Result<Vec<Vec<u8>>> {
        let listed: Vec<HashMap<String, Value>> = match self.version.major {
            ..7 => Vec::new(),
            _ => self.connection.call(redis::cmd("FUNCTION").arg(("LIST", "WITHCODE"))).await.map_err(failed)?,
        };
        let code = |mut library: HashMap<String, Value>| {
            self.connection.decode(library.remove("library_code").unwrap_or(Value::Nil))
        };
        listed.into_iter().map(code).collect::<Result<_, _>>().map_err(failed)
    }

    /// Some of the keys of a database that are `wanted`, from `cursor` on. The next cursor is 0 after the last of them.
    pub async fn scan(&self, database: u32, cursor: u64, wanted: impl Fn(&[u8]) -> bool) -> Result<(u64, Vec<Key>)> {
        let scan = async {
            self.connection.select(database).await?;
            let (next, mut names): (u64, Vec<Vec<u8>>) =
                self.connection.call(redis::cmd("SCAN").arg((cursor, "COUNT", KEYS_A_SCAN))).await?;
            names.retain(|name| wanted(name));
            let sizes = self.connection.weigh_keys(names.iter().map(Vec::as_slice)).await?;
            Ok((
                next,
                names.into_iter().zip(sizes).filter_map(|(name, size)| Some(Key { name, bytes: size? })).collect(),
            ))
        };
        scan.await.map_err(failed)
    }

    /// Those of the keys, from the last scan, that have not expired since. `now` is this machine's time.
    pub async fn dump(&self, keys: &[Key], now: Timestamp) -> Result<Vec<Dump>> {
        let (expiry, base) = if self.version.major >= 7 { ("PEXPIRETIME", 0) } else { ("PTTL", now.0) };
        let mut commands = redis::pipe();
        keys.iter().for_each(|key| _ = commands.cmd("DUMP").arg(&key.name).cmd(expiry).arg(&key.name));
        let mut replies = self.connection.pipeline(&commands).await.map_err(failed)?.into_iter();
        let mut dumps = Vec::with_capacity(keys.len());
        for key in keys {
            match (replies.next(), replies.next()) {
                (Some(Value::BulkString(payload)), Some(Value::Int(time @ -1..))) => {
                    let expires_at = u64::try_from(time).ok().map(|time| Timestamp(base.saturating_add(time)));
                    dumps.push(Dump { name: key.name.clone(), payload, expires_at });
                }
                (Some(Value::BulkString(_) | Value::Nil), Some(Value::Int(_))) => {}
                (reply, _) => bail!("the scratch server cannot dump a key: {:.200}", format!("{reply:?}")),
            }
        }
        Ok(dumps)
    }
}

/// A connection to the server, once it has loaded its file.
async fn connect(folder: &Path) -> Option<(Connection, Version)> {
    let stream = UnixStream::connect(folder.join("socket")).await.ok()?;
    let connector = Connector::new(Settings::default(), Caller::Unnamed).with_timeout(PATIENCE);
    let address = Address { host: "scratch".into(), port: 0 };
    let connection = connector.start(stream, &address, (Ipv4Addr::UNSPECIFIED, 0).into()).await.ok()?;
    connection.call::<()>(&redis::cmd("DBSIZE")).await.ok()?;
    let info: String = connection.call(redis::cmd("INFO").arg("server")).await.ok()?;
    let field =
        |name: &str| info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default();
    Some((connection, server_version(field)?))
}

/// The first warnings of a server that has given up, which name the cause.
fn last_words(folder: &Path) -> String {
    let log = String::from_utf8_lossy(&std::fs::read(folder.join("log")).unwrap_or_default()).into_owned();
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

fn failed(Error { fault, .. }: Error) -> anyhow::Error {
    let hint = if matches!(fault, Fault::Broken(_)) { "; it needs memory for the whole file" } else { "" };
    anyhow::anyhow!("the scratch server failed: {fault}{hint}")
}
