//! Atomic slot migration, in the dialects of Redis 8.4 and Valkey 9.

use std::collections::HashMap;
use std::time::Duration;

use redis::{FromRedisValue, Value};

use super::commands::cluster;
use super::connection::pipe;
use super::{Connection, Error, Fault, WriteHold};
use crate::model::{Flavor, NodeId, SlotSet, Version};

/// Valkey's source takes writes again the moment it is told to cancel, even if the target is just taking over. This is
/// how long it is given to hear of that first.
const CANCEL_HOLD: Duration = Duration::from_millis(100);

/// How a server is asked to migrate slots by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Redis: the target drives, one task at a time, and retries a failed one until it is cancelled.
    Import,
    /// Valkey: the source drives.
    Export,
}

impl Dialect {
    /// The dialect that a server of this release could speak. Whether it does is for the server to say.
    pub fn of(version: Version) -> Option<Self> {
        version.has_atomic_migration().then_some(match version.flavor {
            Flavor::Redis => Self::Import,
            Flavor::Valkey => Self::Export,
        })
    }
}

/// A migration that a node drives, or drove lately.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Migration {
    pub slots: SlotSet,
    pub running: bool,
    /// The server's name for the stage that it is in.
    pub state: String,
    pub retries: u64,
    /// The server's words for the last thing that went wrong.
    pub error: String,
    created: u64,
}

impl Migration {
    fn read(fields: &HashMap<String, Value>) -> Option<Self> {
        let field = |names: &[&str]| names.iter().find_map(|name| fields.get(*name));
        let text = |names| field(names).and_then(|value| String::from_redis_value_ref(value).ok());
        let number = |names| field(names).and_then(|value| u64::from_redis_value_ref(value).ok()).unwrap_or(0);
        let state = text(&["state"])?;
        let running = match text(&["operation"])?.as_str() {
            "import" => !matches!(state.as_str(), "completed" | "canceled"),
            "EXPORT" => !matches!(state.as_str(), "success" | "cancelled" | "failed"),
            _ => return None,
        };
        Some(Self {
            slots: text(&["slots", "slot_ranges"])?.replace(' ', ",").parse().ok()?,
            running,
            state,
            retries: number(&["retries"]),
            error: text(&["last_error", "message"]).unwrap_or_default(),
            created: number(&["create_time"]),
        })
    }
}

impl Connection {
    /// The migrations that this node drives, running ones and then the newest first. `None` if the server has no such
    /// command, or the agent's user may not run it.
    pub async fn migrations(&self, dialect: Dialect) -> Result<Option<Vec<Migration>>, Error> {
        let command = match dialect {
            Dialect::Import => cluster("MIGRATION").arg("STATUS").arg("ALL").take(),
            Dialect::Export => cluster("GETSLOTMIGRATIONS"),
        };
        let listed: Vec<HashMap<String, Value>> = match self.call(&command).await {
            Err(Error { fault: Fault::Reply { .. } | Fault::Permission(_), .. }) => return Ok(None),
            reply => reply?,
        };
        let mut migrations: Vec<_> = listed.iter().filter_map(Migration::read).collect();
        migrations.sort_by_key(|migration| std::cmp::Reverse((migration.running, migration.created)));
        Ok(Some(migrations))
    }

    /// Has this node, which is the one that drives in `dialect`, start moving slots to `target`.
    pub async fn start_migration(&self, dialect: Dialect, slots: &SlotSet, target: NodeId) -> Result<(), Error> {
        let bounds: Vec<_> = slots.ranges().flat_map(|range| [*range.start(), *range.end()]).collect();
        let command = match dialect {
            Dialect::Import => cluster("MIGRATION").arg("IMPORT").arg(bounds).take(),
            Dialect::Export => {
                cluster("MIGRATESLOTS").arg("SLOTSRANGE").arg(bounds).arg("NODE").arg(target.to_string()).take()
            }
        };
        self.call(&command).await
    }

    /// Ends the migrations that this node drives, if it drives any, and returns once their slots have settled.
    pub async fn cancel_running_migrations(&self) -> Result<(), Error> {
        let vitals = self.vitals().await?;
        let Some(dialect) = Dialect::of(vitals.version).filter(|_| vitals.replication.is_primary) else {
            return Ok(());
        };
        if self.migrations(dialect).await?.into_iter().flatten().any(|migration| migration.running) {
            self.cancel_migrations(dialect).await?;
            if dialect == Dialect::Export {
                tokio::time::sleep(CANCEL_HOLD).await;
            }
        }
        Ok(())
    }

    /// Ends this node's migrations. It is fine if they have just ended by themselves.
    pub async fn cancel_migrations(&self, dialect: Dialect) -> Result<(), Error> {
        let cancelled = match dialect {
            Dialect::Import => self.call(cluster("MIGRATION").arg("CANCEL").arg("ALL")).await,
            Dialect::Export => {
                self.all(&pipe([WriteHold::command(CANCEL_HOLD), cluster("CANCELSLOTMIGRATIONS")])).await
            }
        };
        match cancelled {
            Err(Error { fault: Fault::Reply { detail, .. }, .. }) if detail.starts_with("No migrations") => Ok(()),
            other => other,
        }
    }
}
