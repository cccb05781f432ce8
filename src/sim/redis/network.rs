//! All the servers, their clients and the cuts between their hosts. Servers start, stop and restart here.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use fastrand::Rng;
use tokio_util::sync::CancellationToken;

use super::address::{At, Port};
use super::clients::{Client, ClientId};
use super::happening::Happening;
use super::server::{Dump, Id, KEY_COUNT, Life, Server};
use super::settings::{NODE_TIMEOUT, Settings};
use crate::model::Version;
use crate::sim::trace::Trace;

/// What a restarted server finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disk {
    Kept,
    /// Its nodes.conf, and the dump that it last wrote unasked.
    Old,
    /// Its nodes.conf alone.
    WithoutKeys,
    Wiped,
}

/// Packets from some hosts to others are dropped.
#[derive(Clone, Debug)]
pub struct Cut {
    pub from: BTreeSet<u32>,
    pub to: BTreeSet<u32>,
    pub since: Duration,
    pub until: Duration,
}

/// Every server there ever was, and the clock.
pub struct Network {
    pub servers: Vec<Server>,
    pub settings: Settings,
    pub node_timeout: Duration,
    pub now: Duration,
    pub dice: Rng,
    pub trace: Trace,
    /// The chance that a message which is due has not arrived yet.
    pub lateness: f32,
    /// What nobody has taken note of yet.
    pub happenings: Vec<Happening>,
    /// Each server's host.
    pub hosts: Vec<u32>,
    pub cuts: Vec<Cut>,
    pub clients: BTreeMap<ClientId, Client>,
    last_client: ClientId,
    /// Who last listened on each port.
    ports: Vec<At>,
    ids: u16,
}

impl Network {
    pub fn new(settings: Settings, lateness: f32, dice: Rng, trace: Trace) -> Self {
        let (servers, happenings, hosts, cuts, clients, ports, now) = Default::default();
        Self {
            servers,
            settings,
            node_timeout: NODE_TIMEOUT,
            now,
            dice,
            trace,
            lateness,
            happenings,
            hosts,
            cuts,
            clients,
            last_client: 0,
            ports,
            ids: 0,
        }
    }

    /// Starts an empty server on a port of its own.
    pub fn start(&mut self, version: Version) -> At {
        let at = self.servers.len();
        let (id, port) = (self.new_id(), self.new_port(at));
        self.servers.push(Server::new(id, port, version, self.dice.u32(..)));
        self.servers[at].start_clock(self.now);
        self.hosts.push(0);
        at
    }

    /// Ends a server's process. What it held stays in place, for [`restart`](Self::restart) to keep or drop.
    pub fn kill(&mut self, at: At) {
        self.stop_writes(at);
        self[at].life = Life::Down;
        self.clients.retain(|_, client| client.server != at);
    }

    /// Freezes a server's process.
    pub fn pause(&mut self, at: At) {
        self.stop_writes(at);
        self[at].life = Life::Paused;
    }

    /// Thaws it. It restores the keys that were sent to it meanwhile, though their source has given up.
    pub fn resume(&mut self, at: At) {
        self[at].life = Life::Running;
        for (key, value) in std::mem::take(&mut self[at].unread) {
            if self[at].is_primary() && self[at].serves(key) {
                self[at].set(key, value);
            }
        }
    }

    /// Keeps all other servers from reaching this one.
    pub fn cut_off(&mut self, at: At) {
        self.stop_writes(at);
        self[at].cut_off = true;
    }

    /// Notes whether a server's writes are held over and over, as they are while its host is cut off.
    pub fn note_hold(&mut self, at: At, is_held: bool) {
        if is_held {
            self.stop_writes(at);
        }
        self[at].is_held = is_held;
    }

    fn stop_writes(&mut self, at: At) {
        let is_held = self[at].is_held && self[at].holds_writes_until > self.now;
        if self[at].life == Life::Running && !self[at].cut_off && !is_held {
            self[at].stopped_at = self.now;
        }
    }

    /// Starts `copy` anew from a copy of another server's disk.
    pub fn copy_disk(&mut self, copy: At, original: At) {
        self[copy] = self[original].clone();
        self.relocate(copy);
        self.restart(copy, Disk::Kept);
    }

    /// Has a server listen where a dead one did.
    pub fn take_port(&mut self, at: At, dead: At) {
        let (id, port) = (self[at].id, self[dead].port);
        // A `CLUSTER MEET` that is still under way would join the two clusters, whoever had sent it.
        self.servers.iter_mut().for_each(|server| server.greetings.retain(|greeted, _| *greeted != port));
        (self[at].port, self.ports[port], self.hosts[at]) = (port, at, self.hosts[dead]);
        self[at].edit(id).port = Some(port);
    }

    /// Whether a server would acknowledge a write to a slot that it serves.
    pub fn takes_writes(&self, at: At) -> bool {
        let server = &self[at];
        server.life == Life::Running
            && server.holds_writes_until <= self.now
            && server.state_ok(self.settings, self.now)
    }

    /// Starts a server again on its port.
    pub fn restart(&mut self, at: At, disk: Disk) {
        let (now, stream) = (self.now, self.dice.u32(..));
        let Settings { persistent, dumps, .. } = self.settings;
        self.clients.retain(|_, client| client.server != at);
        if disk == Disk::Wiped {
            self[at] = Server::new(self.new_id(), self[at].port, self[at].version, stream);
        }
        let server = &mut self[at];
        if !persistent || disk == Disk::WithoutKeys {
            (server.keys, server.left_on_disk, server.dump) = ([0; KEY_COUNT], [0; KEY_COUNT], Dump::NONE);
        } else if !dumps {
            server.dump.place = None;
        } else if disk == Disk::Old {
            server.keys = server.dump.keys;
        } else {
            server.dump = Dump::of(server);
        }
        for (value, left) in server.keys.iter_mut().zip(&mut server.left_on_disk) {
            *value |= std::mem::take(left);
        }
        server.boot(now, stream);
    }

    /// Has a server that is down listen on a new port when it next starts.
    pub fn relocate(&mut self, at: At) {
        let (id, port) = (self[at].id, self.new_port(at));
        self[at].port = port;
        self[at].edit(id).port = Some(port);
    }

    /// Lets `span` pass.
    pub fn advance(&mut self, span: Duration) {
        self.now += span;
        self.tick();
    }

    /// Does what the servers do by themselves, ten times a second.
    pub fn tick(&mut self) {
        self.cuts.retain(|cut| cut.until > self.now);
        self.gossip();
        self.replicate_data();
        self.hold_elections();
        for at in 0..self.servers.len() {
            self.import(at);
            if self[at].life == Life::Running && self.chance(0.01) {
                self[at].save();
            }
        }
    }

    /// The server that has, or last had, a port.
    pub fn last_at(&self, port: Port) -> At {
        self.ports[port]
    }

    /// The server whose process listens on a port, paused or not.
    pub fn listener(&self, port: Port) -> Option<At> {
        Some(self.ports[port]).filter(|&at| self[at].port == port && self[at].life != Life::Down)
    }

    /// The server that has this ID, running or not.
    pub fn find(&self, id: Id) -> Option<At> {
        self.servers.iter().position(|server| server.id == id)
    }

    /// Whether messages pass between two servers.
    pub fn linked(&self, a: At, b: At) -> bool {
        let runs = |&at: &At| self[at].life == Life::Running && !self[at].cut_off;
        a != b && [a, b].iter().all(runs) && self.parted_since(a, b).is_none()
    }

    /// Whether packets get from one server's host to another's.
    pub fn passes(&self, from: At, to: At) -> bool {
        self.cuts_from(from, to).next().is_none()
    }

    /// Since when no TCP exchange has been possible between two servers' hosts.
    pub fn parted_since(&self, a: At, b: At) -> Option<Duration> {
        self.cuts_from(a, b).chain(self.cuts_from(b, a)).map(|cut| cut.since).min()
    }

    fn cuts_from(&self, from: At, to: At) -> impl Iterator<Item = &Cut> {
        self.cuts.iter().filter(move |cut| cut.from.contains(&self.hosts[from]) && cut.to.contains(&self.hosts[to]))
    }

    /// Takes a connection. The token tells when the server has closed it.
    pub fn accept(&mut self, server: At) -> (ClientId, CancellationToken) {
        let (closed, (name, queue, term, watched, is_asking)) = (CancellationToken::new(), Default::default());
        let (last_command_at, _closes) = (self.now, closed.clone().drop_guard());
        self.last_client += 1;
        let client = Client { server, name, queue, term, last_command_at, watched, is_asking, _closes };
        self.clients.insert(self.last_client, client);
        (self.last_client, closed)
    }

    pub fn close(&mut self, client: ClientId) {
        self.clients.remove(&client);
    }

    /// `CLIENT LIST`.
    pub fn client_list(&self, at: At) -> String {
        self.clients.iter().filter(|(_, client)| client.server == at).fold(String::new(), |mut list, (id, client)| {
            let idle = (self.now - client.last_command_at).as_secs();
            writeln!(list, "id={id} name={} idle={idle} flags=N qbuf=0 cmd=info", client.name).unwrap();
            list
        })
    }

    pub fn chance(&mut self, probability: f32) -> bool {
        self.dice.f32() < probability
    }

    /// A span of up to `most` milliseconds.
    pub fn up_to(&mut self, most: u64) -> Duration {
        Duration::from_millis(self.dice.u64(0..=most))
    }

    /// Adds a line to the trace.
    pub fn note(&self, line: std::fmt::Arguments) {
        self.trace.note(self.now, line);
    }

    pub(super) fn is_late(&mut self) -> bool {
        self.chance(self.lateness)
    }

    pub(super) fn new_id(&mut self) -> Id {
        self.ids += 1;
        Id::new(self.dice.u8(..), self.ids - 1)
    }

    fn new_port(&mut self, at: At) -> Port {
        self.ports.push(at);
        self.ports.len() - 1
    }
}

impl Index<At> for Network {
    type Output = Server;

    fn index(&self, at: At) -> &Server {
        &self.servers[at]
    }
}

impl IndexMut<At> for Network {
    fn index_mut(&mut self, at: At) -> &mut Server {
        &mut self.servers[at]
    }
}
