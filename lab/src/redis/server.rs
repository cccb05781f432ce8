//! Starts and restarts one server, and asks it things.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use anyhow::{Context, Result};
use redis::FromRedisValue;
use redis::aio::MultiplexedConnection;

use super::config::RedisConfig;
use super::view::View;
use crate::addr::Addr;
use crate::ports;
use crate::process::{self, Process};
use crate::proxy::Proxy;
use crate::wait::eventually;
use crate::workspace::Workspace;

/// What a restarted server finds in its data folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disk {
    /// What it left: for Redis its node ID and its view of the cluster, and its keys if it is persistent.
    Kept,
    /// Nothing.
    Wiped,
}

/// A server. It dereferences to its latest [`Process`], for signals and the log.
#[derive(Debug)]
pub struct Redis {
    process: Process,
    location: Location,
    /// Changes take effect at the next restart.
    pub config: RedisConfig,
}

/// Where a server keeps its files and listens.
#[derive(Debug)]
struct Location {
    workspace: Workspace,
    name: String,
    addr: Addr,
    bus_port: u16,
    proxy: Option<Proxy>,
}

impl Location {
    async fn new(workspace: &Workspace, name: String, config: &RedisConfig) -> Result<Self> {
        let (port, bus_port) = if config.server.has_free_bus_port() {
            (ports::one()?, ports::one()?)
        } else {
            ports::with_bus().map(|port| (port, port + ports::BUS_OFFSET))?
        };
        let addr = Addr { host: config.host.name().into(), port };
        let proxy =
            if config.delay.is_zero() { None } else { Some(Proxy::delaying(addr.clone(), config.delay).await?) };
        Ok(Self { workspace: workspace.clone(), name, addr, bus_port, proxy })
    }

    fn spawn(&self, config: &RedisConfig) -> Result<Process> {
        let mut text = config.render(self.addr.port, self.bus_port);
        text.extend(self.proxy.iter().map(|proxy| format!("cluster-announce-port {}\n", proxy.addr().port)));
        let file = self.workspace.write(&format!("{}.conf", self.name), text)?;
        // With SIGXFSZ ignored, a limit on file sizes gives the errors of a full disk.
        let mut command = process::command("sh");
        command.args(["-c", r#"trap '' XFSZ; exec "$@""#, "sh"]).arg(config.server.path()?);
        command.arg(file).current_dir(self.workspace.folder(&self.name)?);
        Process::spawn(&self.workspace, &self.name, command)
    }
}

impl Redis {
    /// Starts an empty server on ports of its own, and waits until it answers.
    pub async fn start(workspace: &Workspace, config: RedisConfig) -> Result<Self> {
        Self::start_on(Location::new(workspace, workspace.next_name("redis"), &config).await?, config).await
    }

    /// Starts another, empty server on the ports of this one, which must have ended.
    pub async fn start_another_here(&self) -> Result<Self> {
        let Location { workspace, addr, bus_port, .. } = &self.location;
        let name = workspace.next_name("redis");
        let location =
            Location { workspace: workspace.clone(), name, addr: addr.clone(), bus_port: *bus_port, proxy: None };
        Self::start_on(location, self.config.clone()).await
    }

    /// Starts a server on ports of its own from a copy of this one's data folder, and so with the same node ID.
    pub async fn start_copy(&self) -> Result<Self> {
        let workspace = &self.location.workspace;
        let location = Location::new(workspace, workspace.next_name("redis"), &self.config).await?;
        let mut copy = process::command("cp");
        copy.arg("-R").arg(self.folder()).arg(workspace.path().join(&location.name));
        process::run(copy).await?.success()?;
        Self::start_on(location, self.config.clone()).await
    }

    async fn start_on(location: Location, config: RedisConfig) -> Result<Self> {
        let redis = Self { process: location.spawn(&config)?, location, config };
        redis.answering().await?;
        Ok(redis)
    }

    /// Kills the server if it still runs, and starts it again on the same address.
    pub async fn restart(&mut self, disk: Disk) -> Result<()> {
        self.kill();
        if disk == Disk::Wiped {
            fs::remove_dir_all(self.folder())?;
        }
        self.process = self.location.spawn(&self.config)?;
        self.answering().await
    }

    /// Kills the server if it still runs, and starts it again on new ports.
    pub async fn restart_elsewhere(&mut self, disk: Disk) -> Result<()> {
        self.location = Location::new(&self.location.workspace, self.location.name.clone(), &self.config).await?;
        self.restart(disk).await
    }

    async fn answering(&self) -> Result<()> {
        eventually(&format!("{} to answer", self.location.name), async || match self.exit_status() {
            None => self.call(&["PING"]).await,
            Some(_) => Ok(()),
        })
        .await?;
        self.ensure_alive()
    }

    /// Lets no file of the server's grow past 4 KiB, which is enough for its nodes.conf, as a full disk does; or lifts that limit again.
    pub async fn set_disk_full(&self, is_full: bool) -> Result<()> {
        let mut prlimit = process::command("prlimit");
        prlimit.arg(format!("--pid={}", self.pid())).arg(if is_full { "--fsize=4096:" } else { "--fsize=unlimited:" });
        process::run(prlimit).await?.success().map(drop)
    }

    /// Where clients reach the server.
    pub fn addr(&self) -> &Addr {
        &self.location.addr
    }

    /// Where the cluster says that the server is, which differs under a delay.
    pub fn announced(&self) -> &Addr {
        self.location.proxy.as_ref().map_or(self.addr(), Proxy::addr)
    }

    /// The proxy at that address, under a delay.
    pub fn proxy(&self) -> Result<&Proxy> {
        self.location.proxy.as_ref().context("the server has no delay, and so no proxy")
    }

    /// A new connection to the announced address.
    pub async fn connect_from_afar(&self) -> Result<MultiplexedConnection> {
        self.config.access.connect(self.announced()).await
    }

    /// The data folder.
    pub fn folder(&self) -> PathBuf {
        self.location.workspace.path().join(&self.location.name)
    }

    /// A new connection, with the lab's credentials.
    pub async fn connect(&self) -> Result<MultiplexedConnection> {
        self.config.access.connect(self.addr()).await
    }

    /// Sends one command, on a connection of its own.
    pub async fn call<T: FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        self.config.access.call(self.addr(), words).await
    }

    /// Sends one command for its effect.
    pub async fn run(&self, words: &[&str]) -> Result<()> {
        self.call(words).await
    }

    /// The fields of one section of `INFO`.
    pub async fn info(&self, section: &str) -> Result<BTreeMap<String, String>> {
        Ok(fields(&self.call::<String>(&["INFO", section]).await?))
    }

    /// One field of `CLUSTER INFO`.
    pub async fn cluster_info(&self, field: &str) -> Result<String> {
        let mut fields = fields(&self.call::<String>(&["CLUSTER", "INFO"]).await?);
        fields.remove(field).with_context(|| format!("CLUSTER INFO has no {field}"))
    }

    /// The cluster as this server sees it.
    pub async fn view(&self) -> Result<View> {
        self.call::<String>(&["CLUSTER", "NODES"]).await?.parse()
    }

    /// The node ID.
    pub async fn id(&self) -> Result<String> {
        self.call(&["CLUSTER", "MYID"]).await
    }

    /// How many keys the server holds.
    pub async fn key_count(&self) -> Result<usize> {
        self.call(&["DBSIZE"]).await
    }

    /// The names of the keys that the server holds in a slot.
    pub async fn keys_in(&self, slot: u16) -> Result<BTreeSet<String>> {
        self.call(&["CLUSTER", "GETKEYSINSLOT", &slot.to_string(), &i32::MAX.to_string()]).await
    }

    /// How many keys the server holds in a slot.
    pub async fn key_count_in(&self, slot: u16) -> Result<usize> {
        self.call(&["CLUSTER", "COUNTKEYSINSLOT", &slot.to_string()]).await
    }

    /// Whether the server is a replica whose link to its primary is up.
    pub async fn is_in_sync(&self) -> Result<bool> {
        Ok(self.info("replication").await?.get("master_link_status").is_some_and(|link| link == "up"))
    }

    /// How many times the server has run a command, named as `INFO commandstats` does: `migrate`, `cluster|meet`.
    pub async fn times_called(&self, command: &str) -> Result<u64> {
        Ok(self.calls().await?.remove(command).unwrap_or(0))
    }

    /// The same for every command that it has run.
    pub async fn calls(&self) -> Result<BTreeMap<String, u64>> {
        Ok(calls_in(&self.call::<String>(&["INFO", "commandstats"]).await?))
    }

    /// Introduces this server to another, as an operator would by hand.
    pub async fn meet(&self, other: &Self) -> Result<()> {
        let (port, bus_port) = (other.addr().port.to_string(), other.location.bus_port.to_string());
        self.run(&["CLUSTER", "MEET", other.config.host.ip(), &port, &bus_port]).await
    }
}

impl Deref for Redis {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

fn fields(text: &str) -> BTreeMap<String, String> {
    text.lines().filter_map(|line| line.split_once(':')).map(|(name, value)| (name.into(), value.into())).collect()
}

/// How often each command has run, by `INFO commandstats`. An agent tries its permissions with calls that are meant to
/// fail, so those are left out.
pub fn calls_in(stats: &str) -> BTreeMap<String, u64> {
    let calls = |(name, counts): (String, String)| {
        let count =
            |name| counts.split(',').find_map(|count| count.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0);
        (name.trim_start_matches("cmdstat_").to_owned(), count("calls=") - count("failed_calls="))
    };
    fields(stats).into_iter().map(calls).collect()
}
