//! Keeps a connection to each address, and reads the nodes there side by side.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{join_all, select_all};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};

use super::setup::{self, SetupReading};
use crate::environment;
use crate::model::{Address, SettledOffset, View};
use crate::redis::{Clients, Connection, Connector, Error, Fault, Nodes, Vitals};
use crate::timing::LOOK_COUNTS;

/// What a node said.
#[derive(Clone)]
pub struct Reading {
    pub connection: Connection,
    pub vitals: Vitals,
    pub nodes: Arc<Nodes>,
    pub at: Instant,
    pub settled_offset: SettledOffset,
    /// Its connections, and when they were listed; `None` if they never were.
    pub clients: Option<(Arc<Clients>, Instant)>,
    /// Since when every list has shown a writer that waits.
    held_since: Option<Instant>,
    pub setup: Option<SetupReading>,
    /// How many commands it had run for clients, and when.
    pub served: Option<(u64, Instant)>,
}

/// With more, the answers of a large cluster would time out while they wait to be parsed.
pub const READ_AT_ONCE: usize = 64;
const PLACE_KEPT: Duration = Duration::from_millis(500);

/// What all connections together may keep of the memory that their longest replies took.
const KEPT_BYTES: usize = 16 << 20;

/// The least time over which a rate is taken.
const LOAD_SPAN: Duration = Duration::from_millis(1_500);

/// A hold that is seen twice, this far apart, is none of a handover's.
const LASTING_HOLD: Duration = Duration::from_secs(2);

impl Reading {
    pub fn is_holding_writers(&self) -> bool {
        self.held_since.zip(self.clients.as_ref()).is_some_and(|(since, (_, at))| *at - since >= LASTING_HOLD)
    }
}

/// How old the parts of a reading may be that are not read every time. `None` is a part that is not wanted.
pub struct MaxAge {
    pub clients: Option<Duration>,
    pub setup: Option<Duration>,
    /// The record does not have the node.
    pub is_outside: bool,
}

enum Link {
    Open(Box<Reading>),
    /// It timed out. It is tried again in the background, so that one paused node does not slow every round.
    Slow(Error, JoinHandle<bool>),
}

pub struct Links {
    connector: Connector,
    links: BTreeMap<Address, Link>,
}

impl Links {
    pub fn new(connector: Connector) -> Self {
        Self { connector, links: BTreeMap::new() }
    }

    /// Reads the addresses. Where `may_reuse` says so, a node's view is fetched only if its vitals hint at a change.
    pub async fn read(
        &mut self,
        addresses: BTreeSet<Address>,
        may_reuse: impl Fn(&Address) -> bool,
        max_age: impl Fn(&Reading) -> MaxAge,
    ) -> Vec<(Address, Result<Reading, Error>)> {
        let (views, places) = (&Mutex::new(HashSet::<Arc<View>>::new()), &Semaphore::new(READ_AT_ONCE));
        let share = KEPT_BYTES / addresses.len().max(self.links.len()).max(1);
        let reads = addresses.into_iter().map(|address| {
            let (link, reuse, connector) = (self.links.remove(&address), may_reuse(&address), &self.connector);
            let max_age = &max_age;
            async move {
                let last = match link {
                    Some(Link::Open(reading)) => Some(*reading),
                    Some(Link::Slow(error, mut retry)) => match (&mut retry).now_or_never() {
                        None => return (address, Err(error.clone()), Some(Link::Slow(error, retry))),
                        Some(Ok(true)) => None,
                        Some(_) => return (address, Err(error.clone()), Some(slow(connector, error))),
                    },
                    None => None,
                };
                let result = in_turn(places, async {
                    let mut reading = read(connector, &address, last, reuse).await?;
                    // Nodes that agree share one view, or the memory would grow with the square of their count.
                    if let Some((nodes, mut views)) = Arc::get_mut(&mut reading.nodes).zip(views.lock().ok()) {
                        nodes.view = views.get(&nodes.view).unwrap_or(&nodes.view).clone();
                        views.insert(nodes.view.clone());
                    }
                    refresh(connector, max_age(&reading), &mut reading).await;
                    if reading.connection.longest_reply() > share
                        && let Ok(new) = connector.connect_in_place_of(&reading.connection).await
                    {
                        reading.connection = new;
                    }
                    Ok::<_, Error>(reading)
                })
                .await;
                let link = match &result {
                    Ok(reading) => Some(Link::Open(Box::new(reading.clone()))),
                    Err(error) => matches!(error.fault, Fault::TimedOut).then(|| slow(connector, error.clone())),
                };
                (address, result, link)
            }
        });
        let results = join_all(reads.collect::<Vec<_>>()).await;
        let keep = |(address, result, link): (Address, _, Option<Link>)| {
            self.links.extend(link.map(|link| (address.clone(), link)));
            (address, result)
        };
        results.into_iter().map(keep).collect()
    }

    /// Closes the connections that are no longer of use.
    pub fn retain(&mut self, wanted: impl Fn(&Address) -> bool) {
        self.links.retain(|address, _| wanted(address));
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.links.keys()
    }

    /// Returns when a node closes its connection, as one that dies does.
    pub async fn any_closed(&self) {
        let closings: Vec<_> = self
            .links
            .values()
            .filter_map(|link| match link {
                Link::Open(reading) => Some(Box::pin(reading.connection.closed())),
                Link::Slow(..) => None,
            })
            .collect();
        if closings.is_empty() {
            return std::future::pending().await;
        }
        select_all(closings).await;
    }
}

/// A node that is slow gives up its place, so that it holds up no other.
async fn in_turn<T>(places: &Semaphore, work: impl Future<Output = T>) -> T {
    let (place, mut work) = (places.acquire().await, pin!(work));
    if let Ok(done) = timeout(PLACE_KEPT, &mut work).await {
        return done;
    }
    drop(place);
    work.await
}

/// Reads again those parts of a fresh reading that are too old.
async fn refresh(connector: &Connector, MaxAge { clients, setup, is_outside }: MaxAge, reading: &mut Reading) {
    if let Some(interval) = clients {
        list_clients(reading, interval).await;
    }
    if let Some(interval) = setup {
        setup::refresh(&mut reading.setup, connector, &reading.connection, &reading.vitals, interval, is_outside).await;
        if reading.served.is_none_or(|(_, at)| at.elapsed() >= LOAD_SPAN)
            && let Ok(served) = reading.connection.commands_for_clients().await
        {
            reading.served = Some((served, Instant::now()));
        }
    }
}

/// Lists attache's connections to a node that has just been read, unless that was done within `interval`. A node
/// with many clients is asked less often.
async fn list_clients(reading: &mut Reading, interval: Duration) {
    let interval = if reading.held_since.is_some() { interval.min(LASTING_HOLD) } else { interval };
    let many = u32::try_from(reading.vitals.signs.clients.saturating_sub(100)).unwrap_or(0);
    let interval = interval + (interval / 1_000).max(Duration::from_micros(500)) * many;
    if reading.clients.as_ref().is_none_or(|(_, at)| at.elapsed() >= interval)
        && let Ok(clients) = reading.connection.clients().await
    {
        let now = Instant::now();
        reading.held_since = reading.held_since.or(Some(now)).filter(|_| clients.is_any_held);
        reading.clients = Some((clients.into(), now));
    }
}

fn slow(connector: &Connector, error: Error) -> Link {
    let (connector, address) = (connector.for_visit(), error.address.clone());
    let retry = async move { !matches!(connector.connect(&address).await, Err(Error { fault: Fault::TimedOut, .. })) };
    Link::Slow(error, environment::spawn(retry))
}

/// Reads one node, over the connection of its `last` reading if that is still open.
pub async fn read(
    connector: &Connector,
    address: &Address,
    last: Option<Reading>,
    reuse: bool,
) -> Result<Reading, Error> {
    // An answer may have waited for an agent that was frozen, and is no newer for that.
    let latest = Instant::now() + LOOK_COUNTS;
    let last = last.filter(|last| !last.connection.is_closed());
    let Some(last) = last else {
        let connection = connector.connect(address).await?;
        let (vitals, nodes) = connection.probe().await?;
        return Ok(Reading {
            connection,
            settled_offset: SettledOffset::starting_at(vitals.replication.offset),
            vitals,
            nodes: Arc::new(nodes),
            at: Instant::now().min(latest),
            clients: None,
            held_since: None,
            setup: None,
            served: None,
        });
    };
    let glance = if reuse { Some(last.connection.vitals().await?) } else { None };
    let (vitals, nodes) = match glance.filter(|vitals| vitals.outline == last.vitals.outline) {
        Some(vitals) => (Vitals { valid_for: last.vitals.valid_for, ..vitals }, last.nodes.clone()),
        None => last.connection.probe().await.map(|(vitals, nodes)| (vitals, Arc::new(nodes)))?,
    };
    let is_same_stream = vitals.replication.id == last.vitals.replication.id;
    let settled_offset = if is_same_stream {
        last.settled_offset.advance(last.at.elapsed(), vitals.replication.offset)
    } else {
        SettledOffset::starting_at(vitals.replication.offset)
    };
    Ok(Reading { vitals, nodes, at: Instant::now().min(latest), settled_offset, ..last })
}
