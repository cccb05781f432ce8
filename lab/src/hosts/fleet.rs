//! Starts the machines, and Consul and Nomad on them.

use std::ops::Index;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;

use super::config;
use super::machine::{Direction, Machine, Template};
use crate::addr::Addr;
use crate::consul::Consul;
use crate::docker::{Engine, Image, docker};
use crate::nomad::{Job, Nomad, VOLUME, VOLUMES, host_volumes, unprivileged};
use crate::secure::example;
use crate::servers::{Server, Tool};
use crate::wait::eventually;
use crate::workspace::Workspace;

const SERVERS: usize = 3;

/// The machines, and a cluster named `cache` that has no spec and no job yet. `hosts[1]` is the host `host-1`.
pub struct Hosts {
    /// Before the job, so that the machines are gone when it collects the logs.
    _engine: Engine,
    pub job: Job,
    pub servers: Vec<Machine>,
    pub(super) hosts: Vec<Machine>,
}

impl Hosts {
    /// Starts the servers and `count` hosts, and waits until all can run the job. Host N has the volume of every index
    /// that leaves N when divided by `count`, for a job with `volume` set to [`VOLUME`].
    pub async fn start(attache: impl AsRef<Path>, count: usize) -> Result<Self> {
        Self::within(&Workspace::new()?, attache.as_ref(), count, Server::default()).await
    }

    /// Like [`start`](Self::start), in the caller's workspace and with any server.
    pub async fn within(workspace: &Workspace, attache: &Path, count: usize, server: Server) -> Result<Self> {
        let engine = Engine::connect(workspace).await?;
        let mut nomad = Nomad::without_agents(workspace)?;
        let programs =
            [("attache", attache.to_owned()), ("redis-server", server.path()?), ("consul", Tool::Consul.path()?)];
        for (name, program) in &programs {
            nomad.add_program(name, program)?;
        }
        let nomad_path = Tool::Nomad.path()?;
        let image = image(&engine, programs.iter().map(|(_, path)| path.as_path()).chain([&*nomad_path])).await?;
        let network = engine.name("network");
        docker(["network", "create", "--internal", "--label", &engine.label(), &network]).await?;

        let template =
            Template { engine: &engine, workspace, image: &image, network: &network, folder: nomad.folder() };
        let create = |kind, count| {
            let template = &template;
            try_join_all((0..count).map(move |number| Machine::create(template, format!("{kind}-{number}"))))
        };
        let (mut servers, mut hosts) = futures::try_join!(create("server", SERVERS), create("host", count))?;

        let consul = start_consul(workspace, &mut servers, &mut hosts).await?;
        start_nomad(&mut nomad, &mut servers[0], &mut hosts).await?;
        let mut job = Job::of(consul, nomad, "cache", attache);
        // Each allocation has a Consul agent on its own host, at the job's default address.
        job.variables.remove("consul_addr");
        Ok(Self { _engine: engine, job, servers, hosts })
    }

    /// The hosts, by number.
    pub fn all(&self) -> &[Machine] {
        &self.hosts
    }

    /// Cuts a host off from all other hosts and servers. The test and its clients still reach it.
    pub async fn cut_off(&self, host: usize, direction: Direction) -> Result<()> {
        let others = self.servers.iter().chain(&self.hosts).filter(|other| other.ip != self[host].ip);
        self[host].cut(direction, others).await
    }

    /// Ends a run that went well.
    pub fn finish(self) -> Result<()> {
        self.job.finish()
    }
}

impl Index<usize> for Hosts {
    type Output = Machine;

    fn index(&self, host: usize) -> &Machine {
        &self.hosts[host]
    }
}

/// The system of every machine. The servers themselves are mounted, so that all machines share one copy in memory.
async fn image(engine: &Engine, servers: impl Iterator<Item = &Path>) -> Result<String> {
    let image = Image::new(engine, "machine")?;
    image
        .add_commands(&["sh", "sleep", "ln", "flock", "df", "mkfifo", "ip", "nft", "vde_switch", "wirefilter"])
        .await?;
    for server in servers {
        image.add_libraries_of(server).await?;
    }
    // wirefilter loads a plug-in for each kind of end, which it also looks for beside its library.
    let libraries = image.add_libraries_of(Path::new("/usr/bin/wirefilter")).await?;
    let library = libraries.iter().find(|path| path.to_string_lossy().contains("libvdeplug.so"));
    let library = library.context("wirefilter does not use libvdeplug")?;
    for name in ["libvdeplug_tap.so", "libvdeplug_vde.so"] {
        let plugin = library.with_file_name("vdeplug").join(name);
        image.copy(&plugin, &library.with_file_name(name))?;
        image.add_libraries_of(&plugin).await?;
    }
    let (uid, gid) = unprivileged();
    image.write("/etc/passwd", format!("root:x:0:0::/:/bin/sh\nnobody:x:{uid}:{gid}::/:/bin/sh\n"))?;
    image.import(&[]).await
}

async fn start_consul(workspace: &Workspace, servers: &mut [Machine], hosts: &mut [Machine]) -> Result<Consul> {
    let ips: Vec<_> = servers.iter().map(|server| server.ip.clone()).collect();
    let ips: Vec<_> = ips.iter().map(String::as_str).collect();
    let count = servers.len() + hosts.len();
    for machine in servers.iter_mut().chain(hosts) {
        let own = config::consul(&machine.name, &machine.ip, &ips).to_string();
        machine.install("consul", &[("lab.json", own), ("example.json", example("consul/client.json")?)])?;
    }
    let consul = Consul::elsewhere(workspace, Addr { host: ips[0].into(), port: 8500 })?;
    eventually("every machine to be in Consul's catalog", async || {
        let nodes = consul.json("catalog/nodes").await?;
        ensure!(nodes.as_array().is_some_and(|nodes| nodes.len() == count), "it has {nodes}");
        Ok(())
    })
    .await?;
    Ok(consul)
}

async fn start_nomad(nomad: &mut Nomad, server: &mut Machine, hosts: &mut [Machine]) -> Result<()> {
    server.install("nomad", &[("lab.hcl", config::nomad_server(&server.name, &server.ip))])?;
    nomad.bootstrap(format!("http://{}:4646", server.ip)).await?;
    let count = hosts.len();
    for (number, host) in hosts.iter_mut().enumerate() {
        let seen_as = Path::new("/srv").join(VOLUME);
        let volumes = host_volumes(&host.srv().join(VOLUME), &seen_as, (number..VOLUMES).step_by(count))?;
        let own = config::nomad_client(&host.name, &host.ip, &server.ip, &volumes);
        host.install("nomad", &[("lab.hcl", own), ("example.hcl", example("nomad/client.hcl")?)])?;
    }
    nomad.clients_ready(count, "raw_exec").await
}
