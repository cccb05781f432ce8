//! Real client libraries that write through a change, and what their applications saw of it.

mod event;
mod writer;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use redis::{Cmd, Value};

pub use self::event::Event;
use self::writer::Writer;
pub use self::writer::{Library, Settings};
use crate::client::Client;
use crate::hosts::Hosts;
use crate::nomad::Job;
use crate::redis::Login;
use crate::wait::eventually;

/// After so many more writes, a writer has been to every shard.
const PROGRESS: usize = 50;

/// What one library's application saw of one event.
#[derive(Clone, Debug)]
pub struct Seen {
    pub library: Library,
    pub settings: Settings,
    pub event: Event,
    pub writes: usize,
    /// How often the library raised each kind of error.
    pub errors: BTreeMap<String, usize>,
    /// The longest that a write took, with all its attempts.
    pub longest_wait: Duration,
    /// The acknowledged writes that could not be read back.
    pub lost: usize,
}

/// Writers that are given their seeds once, and then live through every event.
pub struct Applications(Vec<Writer>);

impl Applications {
    /// Starts each library with each of these settings, the job's present nodes as its seeds, and the user `app`.
    pub async fn start(job: &Job, settings: &[Settings]) -> Result<Self> {
        let seeds: Vec<_> = job.allocations().await?.into_iter().map(|allocation| allocation.addr).collect();
        let said = job.credentials("app").await?;
        let password = said["password"].as_str().context("attache credentials gives no password")?;
        let (login, mut writers) = (Login { user: "app".into(), password: password.into() }, Vec::new());
        for library in Library::ALL {
            for &settings in settings {
                writers.push(Writer::start(job.operator.workspace(), library, settings, &seeds, &login).await?);
            }
        }
        Ok(Self(writers))
    }

    /// Makes the event happen, and waits until every library writes again.
    pub async fn live_through(&self, event: Event, hosts: &Hosts) -> Result<Vec<Seen>> {
        let before = self.progress().await?;
        event.happen(hosts).await?;
        let after = self.progress().await?;
        let (mut all, mut client) = (Vec::new(), hosts.job.client());
        for (writer, (first, end)) in self.0.iter().zip(before.into_iter().zip(after)) {
            let (writes, mut errors) = (&writer.writes()?[first..end], BTreeMap::new());
            for error in writes.iter().flat_map(|write| &write.errors) {
                *errors.entry(error.clone()).or_default() += 1;
            }
            all.push(Seen {
                library: writer.library,
                settings: writer.settings,
                event,
                writes: writes.len(),
                errors,
                longest_wait: Duration::from_secs_f64(writes.iter().map(|write| write.seconds).fold(0.0, f64::max)),
                lost: lost(&mut client, &writer.prefix, first..end).await?,
            });
        }
        Ok(all)
    }

    /// Waits until every writer has got further, and returns how many writes each has made.
    async fn progress(&self) -> Result<Vec<usize>> {
        let counts = || self.0.iter().map(|writer| Ok(writer.writes()?.len())).collect::<Result<Vec<_>>>();
        let start = counts()?;
        eventually("every library to write", async || {
            // Reading the logs more often would take the time that is being measured.
            tokio::time::sleep(Duration::from_millis(500)).await;
            let now = counts()?;
            for (writer, (start, now)) in self.0.iter().zip(start.iter().zip(&now)) {
                ensure!(*now >= start + PROGRESS, "{} ({}) is stuck at write {now}", writer.library, writer.settings);
            }
            Ok(now)
        })
        .await
    }
}

async fn lost(client: &mut Client, prefix: &str, numbers: std::ops::Range<usize>) -> Result<usize> {
    let keys = numbers.clone().map(|number| format!("{prefix}{number}"));
    let replies = client.pipeline(&keys.map(|key| (key.clone(), Cmd::get(key))).collect::<Vec<_>>()).await?;
    Ok(numbers.zip(replies).filter(|(number, reply)| *reply != Value::BulkString(number.to_string().into())).count())
}
