//! Turns a node's counters into rates.

use std::time::Duration;

use tokio::time::Instant;

use super::links::Reading;
use crate::model::Load;
use crate::redis::Counters;

/// Over a shorter time a rate shows mostly attache's own looks.
const SPAN: Duration = Duration::from_secs(2);

/// The load of one process.
#[derive(Default)]
pub struct LoadMeter {
    since: Option<(Instant, Counters)>,
    load: Option<Load>,
}

impl LoadMeter {
    pub fn read(&mut self, Reading { vitals, at, .. }: &Reading) -> Option<Load> {
        let (now, clients) = (vitals.signs.counters, vitals.signs.clients);
        // A restart and `CONFIG RESETSTAT` both set the counters back.
        self.since.take_if(|(_, before)| now.commands < before.commands);
        let (since, before) = *self.since.get_or_insert((*at, now));
        let span = at.saturating_duration_since(since);
        if span >= SPAN {
            let rate = |counter: fn(&Counters) -> u64| {
                (counter(&now).saturating_sub(counter(&before)) as f64 / span.as_secs_f64()).round() as u64
            };
            self.since = Some((*at, now));
            self.load = Some(Load {
                operations_per_second: rate(|counters| counters.commands),
                cpu_percent: rate(|counters| counters.cpu_microseconds) / 10_000,
                clients,
                evictions_per_second: rate(|counters| counters.evicted_keys),
                input_bytes_per_second: rate(|counters| counters.input_bytes),
                output_bytes_per_second: rate(|counters| counters.output_bytes),
            });
        }
        self.load.map(|load| Load { clients, ..load })
    }
}
