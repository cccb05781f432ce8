//! The commands that only read a node.

use std::time::Duration;

use futures::future::try_join3;
use redis::{Pipeline, Value};

use super::parse::received;
use super::{Connection, Error, Fault, Nodes, Vitals};

impl Connection {
    /// The node's `cluster_state`: `ok` or `fail`.
    pub async fn cluster_state(&self) -> Result<String, Error> {
        let info: String = self.call(redis::cmd("CLUSTER").arg("INFO")).await?;
        let state = info.lines().find_map(|line| line.strip_prefix("cluster_state:"));
        state.map(str::to_owned).ok_or_else(|| self.error(Fault::Unreadable("CLUSTER INFO has no state".into())))
    }

    /// The cheap look at a node.
    pub async fn vitals(&self) -> Result<Vitals, Error> {
        self.read_vitals(self.pipeline(&vitals_commands()).await?)
    }

    /// The node's own row and its view of the others.
    pub async fn nodes(&self) -> Result<Nodes, Error> {
        self.read_nodes(self.call(redis::cmd("CLUSTER").arg("NODES")).await?)
    }

    pub(super) fn read_nodes(&self, reply: Value) -> Result<Nodes, Error> {
        self.decode::<String>(reply)?.parse().map_err(|cause| self.error(Fault::Unreadable(cause)))
    }

    /// Both, in one write, so that they show the same moment.
    pub async fn probe(&self) -> Result<(Vitals, Nodes), Error> {
        let mut replies = self.pipeline(vitals_commands().cmd("CLUSTER").arg("NODES")).await?;
        let nodes = replies.pop().unwrap_or(Value::Nil);
        let (mut vitals, nodes) = (self.read_vitals(replies)?, self.read_nodes(nodes)?);
        if !nodes.importing.is_empty() {
            (vitals.keys_received, vitals.has_received) =
                received(&self.call::<String>(redis::cmd("INFO").arg("commandstats")).await?);
        }
        // No setting makes the limit as short as a second, and a refused CONFIG GET fills the ACL log.
        if vitals.replication.link_lost && vitals.replication.data_age > Duration::from_secs(1) {
            vitals.valid_for = self.valid_for().await?;
        }
        Ok((vitals, nodes))
    }

    /// A setting that is a number, unless `CONFIG GET` is renamed away or denied.
    pub(super) async fn setting(&self, name: &str) -> Result<Option<u64>, Error> {
        match self.call::<(String, u64)>(redis::cmd("CONFIG").arg("GET").arg(name)).await {
            Ok((_, value)) => Ok(Some(value)),
            Err(Error { fault: Fault::Reply { .. } | Fault::Permission(_), .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// `cluster-node-timeout`, or its default if that may not be read.
    pub async fn node_timeout(&self) -> Result<Duration, Error> {
        Ok(Duration::from_millis(self.setting("cluster-node-timeout").await?.unwrap_or(15_000)))
    }

    /// The age of data beyond which this replica does not stand for election, by the sum in the servers' own
    /// `clusterHandleSlaveFailover`. A setting that may not be read is taken at its default.
    async fn valid_for(&self) -> Result<Option<Duration>, Error> {
        let [factor, ping] = ["cluster-replica-validity-factor", "repl-ping-replica-period"];
        let (timeout, factor, ping) = try_join3(self.node_timeout(), self.setting(factor), self.setting(ping)).await?;
        let (timeout, factor, ping) = (timeout.as_millis() as u64, factor.unwrap_or(10), ping.unwrap_or(10));
        let limit = timeout.saturating_mul(factor.saturating_add(1)).saturating_add(ping.saturating_mul(1_000));
        Ok((factor > 0).then_some(Duration::from_millis(limit)))
    }

    fn read_vitals(&self, replies: Vec<Value>) -> Result<Vitals, Error> {
        let text = replies.into_iter().map(|reply| self.decode::<String>(reply)).collect::<Result<String, _>>()?;
        // Newer servers answer these commands while loading, with a key count that is not yet the whole.
        if text.contains("\nloading:1") {
            return Err(self.error(Fault::Loading));
        }
        text.parse().map_err(|cause| self.error(Fault::Unreadable(cause)))
    }
}

fn vitals_commands() -> Pipeline {
    let mut commands = redis::pipe();
    commands.cmd("CLUSTER").arg("INFO").cmd("INFO");
    commands
}
