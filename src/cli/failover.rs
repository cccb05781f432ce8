//! `attache failover`: asks the leader to swap a primary for one of its replicas.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use super::connect::Target;
use super::request::{self, LeaderTimeout};
use super::{output, read};
use crate::model::{Action, Address, NodeId, NodeStatus, ShardState, Standing, Status};
use crate::report::{name, name_of};

/// Promote a replica. No write is lost if its primary answers; if not, the replica takes over with what it has.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache failover --cluster cache 4
  attache failover --cluster cache 10.0.0.5:6379
  attache failover --cluster cache 9f3a61c0")]
pub struct Args {
    /// The replica to promote, a primary to replace by its best replica, or a stale primary to keep: an index, an address or the start of an ID
    node: Choice,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    patience: LeaderTimeout,
}

/// A node as the operator names it.
#[derive(Clone)]
enum Choice {
    Index(u32),
    Address(Address),
    Id(String),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            _ if text.contains(':') => text.parse().map(Self::Address),
            Ok(index) if text.len() < 4 => Ok(Self::Index(index)),
            _ if text.len() >= 4 && text.chars().all(|c| c.is_ascii_hexdigit()) => Ok(Self::Id(text.to_lowercase())),
            _ => Err("expected an index, HOST:PORT, or at least four digits of a node's ID".to_owned()),
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "the index {index}"),
            Self::Address(address) => write!(f, "the address {address}"),
            Self::Id(start) => write!(f, "an ID that starts with {start}"),
        }
    }
}

impl Choice {
    fn fits(&self, id: NodeId, node: &NodeStatus) -> bool {
        match self {
            Self::Index(index) => node.index == Some(*index),
            Self::Address(address) => node.address.as_ref() == Some(address),
            Self::Id(start) => id.to_string().starts_with(start),
        }
    }
}

pub async fn run(args: Args) -> Result<()> {
    let store = args.target.store()?;
    let (report, _) = read::latest(&store).await?;
    read::believe(&report)?;
    let status = &*report.status;
    let (from, to) = pair(status, &args.node)?;
    request::submit(&store, status, Action::FailOver { from, to }, &args.patience).await?;
    let [from, to] = [from, to].map(|id| name_of(id, status));
    match from == to {
        true => output::say(format!("{to} stays the primary, and its replicas take its data.")),
        false => output::say(format!("{to} is now the primary in place of {from}.")),
    }
}

/// The primary that is to step down, and the replica that is to succeed it.
fn pair(status: &Status, choice: &Choice) -> Result<(NodeId, NodeId)> {
    let nodes = || status.nodes.iter().filter_map(|node| Some((node.id?, node)));
    let (id, node) = match nodes().filter(|(id, node)| choice.fits(*id, node)).collect::<Vec<_>>().as_slice() {
        [] => bail!("no node of {} has {choice}; `attache status` lists them", status.cluster),
        [one] => *one,
        several => {
            let listed: Vec<_> = several.iter().map(|(id, node)| format!("{} at {}", id.short(), name(node))).collect();
            bail!("several nodes have {choice}; name one by its ID: {}", listed.join(", "))
        }
    };
    let stale = status.shards.iter().find(|shard| Some(shard.name) == node.shard && shard.state == ShardState::Stale);
    match (node.role, node.primary) {
        (Standing::Primary, None) if let Some(shard) = stale => Ok((shard.primary, id)),
        (Standing::Replica, Some(primary)) => Ok((primary, id)),
        (Standing::Primary | Standing::Missing, None) => nodes()
            .filter(|(_, other)| other.role == Standing::Replica && other.primary == Some(id))
            .max_by_key(|(replica, other)| {
                (status.shards.iter().any(|shard| shard.successor == Some(*replica)), other.in_sync)
            })
            .map(|(replica, _)| (id, replica))
            .with_context(|| format!("{} has no replica that answers, so none can take its place", name(node))),
        (role, _) => bail!("{} has the role \"{role}\"; name a primary, or a replica that answers", name(node)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::samples::{id, node, status};

    #[test]
    fn a_primary_is_replaced_by_the_replica_that_the_leader_ranks_first() {
        let replica = |number, lag| NodeStatus { lag_bytes: Some(lag), ..node(number, Standing::Replica, Some(0), "") };
        let nodes = vec![
            node(0, Standing::Primary, None, "0-16383"),
            NodeStatus { in_sync: false, ..replica(1, 0) },
            NodeStatus { leaving: true, ..replica(2, 0) },
            replica(3, 900),
            replica(4, 50),
            NodeStatus { index: Some(4), ..node(5, Standing::Spare, None, "") },
        ];
        let mut status = Status { nodes, ..status() };
        status.shards[0].successor = Some(id(3));
        let pick = |text: &str| pair(&status, &text.parse().unwrap()).map_err(|error| error.to_string());
        assert_eq!(pick("0"), Ok((id(0), id(3))));
        assert_eq!(pick("0303"), Ok((id(0), id(3))));
        assert!(pick("4").unwrap_err().contains("several nodes"));
        assert!(pick("10.0.0.1:7005").unwrap_err().contains("spare"));
    }
}
