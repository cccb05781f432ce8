//! The network between agents and servers: connections that are slow, hang, or are refused.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::time::sleep;

use super::connection::{Connection, ConnectionKind};
use super::{PAGE_PORT, Process};
use crate::model::{Address, CLOSED_PORT};
use crate::sim::checks::rules::{Rule, Verdict};
use crate::sim::nomad::State;
use crate::sim::redis::{At, CLIENT_PORT, ClientId, KEY_COUNT, Life, Outcome, Port, Words, is_change, port_of, split};
use crate::sim::world::{World, with};

const LATENCY: Duration = Duration::from_millis(1);
/// How often a packet that is dropped is sent again.
const RESEND: Duration = Duration::from_millis(200);
/// How soon a server that was frozen, or held its writes, goes on.
const WAKING: Duration = Duration::from_millis(20);

pub async fn dial(from: Arc<Process>, address: Address) -> io::Result<(DuplexStream, SocketAddr)> {
    let (port, endpoint) = (port_of(&address), SocketAddr::new(address.host.parse().unwrap(), address.port));
    travel(&from, port).await;
    let (near, far) = duplex(1 << 24);
    with(|world| {
        let at = world.net.last_at(port);
        let serves_page =
            |world: &World| world.allocations[at].agent.as_ref().is_some_and(|one| !one.process.state().has_ended);
        match (address.port, world.net.listener(port)) {
            (CLIENT_PORT, Some(to)) => {
                let (client, closed) = world.net.accept(to);
                let connection = Connection { from, to, client, port };
                tokio::spawn(async move {
                    let mut far = far;
                    closed.run_until_cancelled(serve(&connection, &mut far)).await;
                    // Neither end hears of the close while packets are dropped.
                    travel(&connection.from, port).await;
                    with(|world| world.net.close(client));
                });
                return Ok((near, endpoint));
            }
            (PAGE_PORT, _) if world.net[at].port == port && serves_page(world) => return Ok((near, endpoint)),
            (CLOSED_PORT, _) => drop(from.state().probed.insert(port)),
            _ => {}
        }
        Err(io::ErrorKind::ConnectionRefused.into())
    })
}

/// Waits for a packet to get between an agent and a port. Tells whether the agent's host has been up all that time.
async fn travel(from: &Process, port: Port) -> bool {
    let mut has_host = true;
    sleep(LATENCY).await;
    while let Some(is_lost) = with(|world| (!world.has_path(from.at, port)).then(|| world.is_lost(from.at))) {
        has_host &= !is_lost;
        sleep(if has_host { RESEND } else { 25 * RESEND }).await;
    }
    has_host
}

async fn serve(connection: &Connection, stream: &mut DuplexStream) -> Option<()> {
    let (mut input, mut output) = (Vec::with_capacity(512), String::new());
    loop {
        stream.read_buf(&mut input).await.ok().filter(|count| *count > 0)?;
        travel(&connection.from, connection.port).await.then_some(())?;
        while stream.read_buf(&mut input).now_or_never().is_some_and(|read| read.is_ok_and(|count| count > 0)) {}
        let (commands, used) = split(str::from_utf8(&input).unwrap());
        with(|world| world.count_changes(&commands));
        let mut exchange = Exchange { connection, commands: &commands, done: 0, strike_at: None };
        exchange.strike_at = with(|world| world.strike_point(connection, &commands));
        while let Some(wait) = with(|world| world.carry_out(&mut exchange, &mut output)) {
            sleep(wait).await;
        }
        while !with(|world| world.has_path(connection.from.at, connection.port)) {
            sleep(RESEND).await;
        }
        stream.write_all(output.as_bytes()).await.ok()?;
        output.clear();
        drop(commands);
        input.drain(..used);
    }
}

/// Commands that have arrived together.
struct Exchange<'a, 'input> {
    connection: &'a Connection,
    commands: &'a [Words<'input>],
    done: usize,
    /// An armed fault strikes once so many are done.
    strike_at: Option<usize>,
}

impl World {
    pub fn is_lost(&self, at: At) -> bool {
        self.allocations[at].state == State::Lost
    }

    /// Whether packets pass between a server's host and a port.
    pub fn has_path(&self, from: At, port: Port) -> bool {
        let to = self.net.last_at(port);
        !(self.is_lost(from) || self.is_lost(to) && self.net[to].port == port)
            && self.net.parted_since(from, to).is_none()
    }

    pub fn kind_of(&self, client: ClientId) -> ConnectionKind {
        match self.net.clients.get(&client).map_or("", |client| &client.name) {
            name if name.starts_with("attache-failover:") => ConnectionKind::FailingOver,
            name if name.contains(":move:") => ConnectionKind::Moving,
            name if name.contains(":term:") => ConnectionKind::Leading,
            _ => ConnectionKind::Reading,
        }
    }

    pub fn has_path_to_consul(&self, from: &Process) -> bool {
        let is_cut = !self.net.cuts.is_empty() && self.without_consul.contains(&self.net.hosts[from.at]);
        !is_cut && !from.state().is_unheard
    }

    pub fn reaches_consul(&self, from: &Process) -> bool {
        self.consul.is_up() && self.has_path_to_consul(from)
    }

    fn count_changes(&mut self, commands: &[Words]) {
        for words in commands.iter().filter(|words| is_change(words)) {
            self.tally.changes += 1;
            self.tally.failovers += u64::from(words.starts_with(&["CLUSTER", "FAILOVER"]));
        }
    }

    /// Runs as many of the commands as the server will now. Gives the time to wait if some are left.
    fn carry_out(&mut self, exchange: &mut Exchange, output: &mut String) -> Option<Duration> {
        let (Connection { to, client, .. }, kind) = (exchange.connection, self.kind_of(exchange.connection.client));
        let is_changing = exchange.commands.iter().any(|words| is_change(words));
        if is_changing && matches!(kind, ConnectionKind::Leading | ConnectionKind::Moving) && self.is_up(*to) {
            let verdict = self.judge_actor(exchange.connection);
            self.report(verdict);
        }
        loop {
            if exchange.strike_at.take_if(|at| *at == exchange.done).is_some() {
                self.update_ledger();
                self.fire_armed_fault(exchange.connection);
            }
            if self.net[*to].life != Life::Running || !self.net.clients.contains_key(client) {
                return Some(WAKING);
            }
            let Some(words) = exchange.commands.get(exchange.done) else { break };
            let allocation = &self.allocations[*to];
            let outcome = match words[0] {
                _ if allocation.barred => Outcome::refusal("NOAUTH Authentication required.", output),
                name if allocation.loading && !["HELLO", "CLIENT"].contains(&name) => {
                    Outcome::refusal("LOADING Redis is loading the dataset in memory", output)
                }
                _ if self.tamper(exchange.connection, kind, words, output) => Outcome::Done,
                _ => self.net.run(*client, words, output),
            };
            match outcome {
                Outcome::Done => exchange.done += 1,
                Outcome::Held => return Some(WAKING),
                Outcome::DoneAfter(wait) => {
                    exchange.done += 1;
                    return Some(wait);
                }
            }
        }
        self.tally.commands += exchange.commands.len() as u64;
        if kind != ConnectionKind::Reading && exchange.commands.iter().any(|words| words[0] == "INFO") {
            self.net.clients.entry(*client).and_modify(|client| client.term = exchange.connection.from.state().term);
        }
        if is_changing {
            self.net.note(format_args!(
                "{:?} to {:?}: {}",
                self.net[exchange.connection.from.at].id,
                self.net[*to].id,
                summary(exchange.commands)
            ));
            self.update_ledger();
        }
        if kind == ConnectionKind::FailingOver {
            self.disturb();
        }
        // Clients press hardest on the nodes that are being changed.
        if (kind == ConnectionKind::FailingOver || is_changing) && self.net.chance(0.3) {
            let served: Vec<_> = (0..KEY_COUNT).filter(|&key| self.net[*to].has_stake_in(key)).collect();
            self.net.dice.choice(served).into_iter().for_each(|key| self.write(key));
        }
        None
    }

    /// A leader changes no node that a later one has read.
    fn judge_actor(&self, connection: &Connection) -> Verdict {
        let term = connection.from.state().term;
        let mut others = self
            .net
            .clients
            .iter()
            .filter(|(id, other)| other.server == connection.to && self.kind_of(**id) == ConnectionKind::Leading);
        match others.find(|(_, other)| other.term > term && !connection.from.is_foreign) {
            Some((_, later)) if self.net.clients.contains_key(&connection.client) => {
                Rule::OneActor.broken(format!("leader {term} acts beside leader {}", later.term))
            }
            _ => Ok(()),
        }
    }
}

/// The first and the last of the commands that change something.
fn summary(commands: &[Words]) -> impl std::fmt::Display {
    std::fmt::from_fn(move |f| {
        let changes: Vec<_> = commands.iter().filter(|words| is_change(words)).collect();
        let line = |words: &Words| words.iter().take(9).map(|word| format!("{word:.12}")).collect::<Vec<_>>().join(" ");
        match changes[..] {
            [first, .., last] => write!(f, "{} … {} ({} in all)", line(first), line(last), changes.len()),
            _ => f.write_str(&line(changes[0])),
        }
    })
}
