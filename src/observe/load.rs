//! Turns a node's counters into the rates of its clients' work.

use tokio::time::Instant;

use super::links::Reading;
use crate::model::Load;
use crate::redis::Counters;

/// The load of one process.
#[derive(Default)]
pub struct LoadMeter {
    /// With how many commands it had then run for clients.
    since: Option<(Instant, u64, Counters)>,
    load: Option<Load>,
}

impl LoadMeter {
    pub fn read(&mut self, Reading { vitals, served, clients, .. }: &Reading) -> Option<Load> {
        let (commands, at) = (*served)?;
        let now = vitals.signs.counters;
        // A restart and `CONFIG RESETSTAT` both set the counters back.
        self.since
            .take_if(|(_, earlier, before)| now.cpu_microseconds < before.cpu_microseconds || commands < *earlier);
        let (since, earlier, before) = *self.since.get_or_insert((at, commands, now));
        if at > since {
            let per_second = |count: u64| (count as f64 / (at - since).as_secs_f64()).round() as u64;
            let rate = |counter: fn(&Counters) -> u64| per_second(counter(&now).saturating_sub(counter(&before)));
            // The server does not tell whose time and bytes they are, but with no client at work none are a client's.
            let is_used = u64::from(commands > earlier || vitals.signs.has_subscribers);
            self.since = Some((at, commands, now));
            self.load = Some(Load {
                operations_per_second: per_second(commands.saturating_sub(earlier)),
                cpu_percent: is_used * rate(|counters| counters.cpu_microseconds) / 10_000,
                clients: 0,
                evictions_per_second: rate(|counters| counters.evicted_keys),
                input_bytes_per_second: is_used * rate(|counters| counters.input_bytes),
                output_bytes_per_second: is_used * rate(|counters| counters.output_bytes),
            });
        }
        let ours = clients.as_ref().map_or(0, |(clients, _)| clients.ours.len() as u64);
        self.load.map(|load| Load { clients: vitals.signs.clients.saturating_sub(ours), ..load })
    }
}
