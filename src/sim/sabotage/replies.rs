//! The breaks that drop a command or forge its reply.

use std::fmt::Write;

use super::Sabotage;
use crate::model::NodeId;
use crate::sim::agent::CLUSTER;
use crate::sim::agent::connection::{Connection, ConnectionKind};
use crate::sim::redis::{Words, address};
use crate::sim::world::World;

impl World {
    /// Answers a command in the server's place, if the sabotage is done that way. Tells whether it has.
    pub fn tamper(
        &mut self,
        connection: &Connection,
        kind: ConnectionKind,
        words: &Words,
        output: &mut String,
    ) -> bool {
        let Some(sabotage) = self.sabotage else { return false };
        let is_queued = self.net.clients[&connection.client].queue.is_some();
        match (sabotage, &words[..]) {
            (Sabotage::SkipHold | Sabotage::NeverHold, ["CLIENT", "PAUSE", ..])
                if kind == ConnectionKind::FailingOver =>
            {
                *output += "+OK\r\n"
            }
            (Sabotage::DropMarks, ["CLUSTER", "SETSLOT", ..]) if kind == ConnectionKind::FailingOver => {
                *output += if is_queued { "+QUEUED\r\n" } else { "+OK\r\n" }
            }
            (_, ["CLIENT", "LIST", ..]) => {
                let list = self.forged_list(sabotage, connection);
                write!(output, "${}\r\n{list}\r\n", list.len()).unwrap();
            }
            _ => return false,
        }
        true
    }

    fn forged_list(&self, sabotage: Sabotage, connection: &Connection) -> String {
        let (mut list, server) = (self.net.client_list(connection.to), &self.net[connection.to]);
        let names: Vec<_> = match sabotage {
            Sabotage::IgnoreLaterLeader => return list.replace("attache-leader:", "hidden:"),
            Sabotage::TrustAddresses => {
                let members = self.consul.members().filter(|member| member.address == address(server.port));
                members.map(|member| format!("attache-agent:{CLUSTER}:{}", member.agent)).collect()
            }
            Sabotage::TrustOneLink if let Some(about) = server.follows().map(NodeId::from) => server
                .rows
                .keys()
                .map(|by| format!("attache-witness:{CLUSTER}:{}:{about}:60000", NodeId::from(*by)))
                .collect(),
            _ => Vec::new(),
        };
        names.iter().for_each(|name| writeln!(list, "id=0 name={name} idle=0").unwrap());
        list
    }
}
