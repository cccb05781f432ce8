//! The text of `INFO`, `CLUSTER INFO` and `CLUSTER NODES`, with the fields that attache reads.

use std::fmt::Write;

use super::address::{At, address};
use super::network::Network;
use super::server::{Life, Row, Server};
use super::settings::EPOCH;
use super::stream::LinkState;
use crate::model::NodeId;

/// The memory of an empty server, and of each key.
const BASE_BYTES: usize = 1 << 20;
pub(super) const KEY_BYTES: usize = 1_000;

impl Network {
    pub(super) fn info(&self, at: At) -> String {
        let (server, replication, now) = (&self[at], &self[at].replication, self.now);
        let is_attached = |other: &&Server| {
            other.life != Life::Down
                && other.replication.source == Some(server.port)
                && other.replication.link != LinkState::Down
        };
        let (version, keys) = (server.version, server.key_count());
        let (parent, branched_at) = replication.parent.map_or((0, -1), |(stream, offset)| (stream, offset as i64 + 1));
        let mut text = format!(
            "redis_version:{}.{}.0\r\nrun_id:{:08x}\r\nserver_time_usec:{}\r\nconnected_clients:{}\r\n\
             used_memory:{}\r\nused_memory_startup:{BASE_BYTES}\r\nmaxmemory:{}\r\nconnected_slaves:{}\r\n\
             master_replid:{:08x}\r\nmaster_replid2:{parent:08x}\r\nmaster_repl_offset:{}\r\n\
             second_repl_offset:{branched_at}\r\nrepl_backlog_active:1\r\n",
            version.major,
            version.minor,
            server.run,
            (EPOCH + now).as_micros(),
            self.clients.values().filter(|client| client.server == at).count(),
            BASE_BYTES + keys * KEY_BYTES,
            server.room.map_or(0, |room| BASE_BYTES + room * KEY_BYTES),
            self.servers.iter().filter(is_attached).count(),
            replication.stream,
            replication.offset,
        );
        write!(text, "uptime_in_seconds:{}\r\n", (now - server.started_at).as_secs()).unwrap();
        let loaded = u8::from(server.has_loaded);
        if self.settings.persistent && !self.settings.dumps {
            write!(text, "aof_enabled:1\r\naof_base_size:{loaded}\r\nrdb_changes_since_last_save:{keys}\r\n").unwrap();
        }
        write!(text, "rdb_last_load_keys_loaded:{loaded}\r\n").unwrap();
        if keys > 0 {
            write!(text, "db0:keys={keys},expires=0\r\n").unwrap();
        }
        if server.is_primary() {
            return text + "role:master\r\n";
        }
        text += "role:slave\r\n";
        if let Some(source) = replication.source.map(address) {
            write!(text, "master_host:{}\r\nmaster_port:{}\r\n", source.host, source.port).unwrap();
        }
        let is_syncing = u8::from(matches!(replication.link, LinkState::Syncing(_)));
        match (replication.link, replication.lost_at.filter(|_| replication.has_synced)) {
            (LinkState::Up, _) => write!(
                text,
                "master_link_status:up\r\nmaster_last_io_seconds_ago:{}\r\n",
                (now - replication.heard_at).as_secs()
            ),
            (_, Some(lost_at)) => write!(text, "master_link_down_since_seconds:{}\r\n", (now - lost_at).as_secs()),
            (_, None) => write!(text, "master_link_down_since_seconds:-1\r\n"),
        }
        .unwrap();
        write!(text, "master_sync_in_progress:{is_syncing}\r\n").unwrap();
        text
    }

    pub(super) fn cluster_info(&self, at: At) -> String {
        let server = &self[at];
        let slots = |is_counted: fn(&&Row) -> bool| {
            server.rows.values().filter(is_counted).map(|row| row.slots.len()).sum::<usize>()
        };
        format!(
            "cluster_state:{}\r\ncluster_slots_assigned:{}\r\ncluster_slots_ok:{}\r\ncluster_known_nodes:{}\r\n\
             cluster_size:{}\r\ncluster_current_epoch:{}\r\ncluster_my_epoch:{}\r\n\
             cluster_stats_messages_auth-req_sent:{}\r\ncluster_stats_messages_fail_received:{}\r\n",
            if server.state_ok(self.settings, self.now) { "ok" } else { "fail" },
            slots(|_| true),
            slots(|row| !row.is_missed()),
            server.rows.len(),
            server.rows.values().filter(|row| !row.slots.is_empty()).count(),
            server.current_epoch,
            server.announced().epoch,
            server.candidacy.election_called_at.map_or(0, |at| at.as_millis() + 1),
            server.rows.values().filter(|row| row.failed_at.is_some()).count(),
        )
    }

    pub(super) fn cluster_nodes(&self, at: At) -> String {
        let (server, mut text) = (&self[at], String::new());
        for (&id, row) in &server.rows {
            let is_own = id == server.id;
            let flags = [
                (is_own, "myself,"),
                (row.is_replica, "slave"),
                (!row.is_replica, "master"),
                (row.suspected, ",fail?"),
                (row.failed_at.is_some(), ",fail"),
                (row.port.is_none(), ",noaddr"),
                (is_own && server.no_failover, ",nofailover"),
            ];
            write!(
                text,
                "{} {}@16379 {} {} {} 0 {} {} {}",
                NodeId::from(id),
                row.port.map_or(":0".to_owned(), |port| address(port).to_string()),
                flags.iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| *flag).collect::<String>(),
                row.follows.map_or("-".to_owned(), |primary| NodeId::from(primary).to_string()),
                row.unanswered_since.map_or(0, |since| (EPOCH + since).as_millis()),
                row.epoch,
                if row.connected { "connected" } else { "disconnected" },
                row.slots.to_string().replace(',', " "),
            )
            .unwrap();
            for (arrow, marks) in
                [("->-", &server.migrating), ("-<-", &server.importing)].into_iter().filter(|_| is_own)
            {
                for (peer, slots) in marks {
                    let tail = format!("{arrow}{}]", NodeId::from(*peer));
                    slots.iter().for_each(|slot| text.extend([" [", itoa::Buffer::new().format(slot), &tail]));
                }
            }
            text.push('\n');
        }
        text
    }
}
