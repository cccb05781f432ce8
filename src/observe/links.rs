//! Keeps a connection to each address, and reads the nodes there side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{join_all, select_all};
use tokio::task::JoinHandle;

use crate::model::Address;
use crate::redis::{Connection, Connector, Error, Fault, Nodes, Vitals};

/// What a node said.
#[derive(Clone)]
pub struct Reading {
    pub connection: Connection,
    pub vitals: Vitals,
    pub nodes: Arc<Nodes>,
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
    ) -> Vec<(Address, Result<Reading, Error>)> {
        let reads = addresses.into_iter().map(|address| {
            let (link, reuse, connector) = (self.links.remove(&address), may_reuse(&address), &self.connector);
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
                let result = read(connector, &address, last, reuse).await;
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

fn slow(connector: &Connector, error: Error) -> Link {
    let (connector, address) = (connector.clone(), error.address.clone());
    let retry = async move { !matches!(connector.connect(&address).await, Err(Error { fault: Fault::TimedOut, .. })) };
    Link::Slow(error, tokio::spawn(retry))
}

/// Reads one node, over the connection of its `last` reading if that is still open.
pub async fn read(
    connector: &Connector,
    address: &Address,
    last: Option<Reading>,
    reuse: bool,
) -> Result<Reading, Error> {
    let connection = match last.filter(|last| !last.connection.is_closed()) {
        Some(last) if reuse => {
            let vitals = last.connection.vitals().await?;
            if vitals.outline == last.vitals.outline {
                return Ok(Reading { vitals, ..last });
            }
            last.connection
        }
        Some(last) => last.connection,
        None => connector.connect(address).await?,
    };
    let (vitals, nodes) = connection.probe().await?;
    Ok(Reading { connection, vitals, nodes: Arc::new(nodes) })
}
