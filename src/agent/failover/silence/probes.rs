//! Finds out which hosts are silent. A live host's kernel answers a TCP handshake even while Redis is blocked.
//!
//! The probes go to a closed port, since a frozen server's queue fills up and then answers nothing. Redis's own port is
//! tried only when that one is late. So a host whose closed port never answers is not judged at all.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use super::watch::Watch;
use crate::agent::state::update;
use crate::environment;
use crate::model::{Address, CLOSED_PORT, HostTimeout, Silence};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Answer {
    FromTheClosedPort,
    /// Or the probe failed on this side, which is no silence either.
    Other,
}

/// Times are sums of ticks, so that none passes while this agent is kept from running.
struct Host {
    unanswered_for: Duration,
    /// The same for the closed port alone.
    unrefused_for: Duration,
    has_refused: bool,
    answered_at: Instant,
}

impl Host {
    fn new(has_refused: bool) -> Self {
        let (unanswered_for, unrefused_for) = Default::default();
        Self { unanswered_for, unrefused_for, has_refused, answered_at: Instant::now() }
    }

    fn wait(&mut self, tick: Duration) {
        self.unanswered_for += tick;
        self.unrefused_for += tick;
    }

    fn hear(&mut self, answer: Answer) {
        (self.unanswered_for, self.answered_at) = (Duration::ZERO, Instant::now());
        if answer == Answer::FromTheClosedPort {
            (self.unrefused_for, self.has_refused) = (Duration::ZERO, true);
        }
    }

    /// Its closed port answered for about as long as anything did, so no firewall keeps that from us.
    fn is_watched(&self, timeout: HostTimeout) -> bool {
        self.has_refused && self.unrefused_for - self.unanswered_for <= timeout.half()
    }

    fn silence(&self, timeout: HostTimeout) -> Option<Silence> {
        let silence = Silence { at_least: self.unanswered_for, at_most: self.answered_at.elapsed() };
        (self.is_watched(timeout) && silence.at_least >= timeout.half()).then_some(silence)
    }
}

/// Keeps the watch's silences up to date.
pub async fn run(watch: &Watch<'_>) {
    let (mut hosts, mut probes) = (BTreeMap::<String, Host>::new(), FuturesUnordered::new());
    // A node that is promoted again may be cut off before its agent has probed the others anew.
    let mut have_refused = BTreeSet::new();
    let mut ticks = interval(watch.tick);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            biased;
            Some((name, answer)) = probes.next() => {
                if let Some((host, answer)) = hosts.get_mut::<String>(&name).zip(answer) {
                    host.hear(answer);
                }
                continue;
            }
            _ = ticks.tick() => {}
        }
        let watched: Vec<_> = watch.judge(|own, _| own.watched().map(|(id, at)| (id, at.clone())).collect());
        let ports: BTreeMap<_, _> = watched.iter().map(|(_, at)| (&at.host, at.port)).collect();
        for (name, host) in hosts.extract_if(.., |name, _| !ports.contains_key(name)) {
            have_refused.extend(host.is_watched(watch.timeout).then_some(name));
        }
        for (name, port) in ports {
            let host = hosts.entry(name.clone()).and_modify(|host| host.wait(watch.tick));
            let host = host.or_insert_with(|| Host::new(have_refused.remove(name)));
            let is_late = host.is_watched(watch.timeout) && host.unrefused_for > watch.tick;
            for port in [CLOSED_PORT].into_iter().chain(is_late.then_some(port)) {
                probes.push(probe(Address { host: name.clone(), port }, watch.timeout.half().min(watch.tick * 8)));
            }
        }
        let silence = |(id, at): &(_, Address)| Some((*id, hosts.get(&at.host)?.silence(watch.timeout)?));
        update(&watch.silences, watched.iter().filter_map(silence).collect());
        let is_unwatched = |host: &Host| !host.is_watched(watch.timeout) && host.unrefused_for > watch.timeout.whole();
        let unwatched = hosts.iter().filter(|(_, host)| is_unwatched(host)).map(|(name, _)| name.clone());
        update(&watch.agent.unwatched, unwatched.collect());
    }
}

async fn probe(address: Address, patience: Duration) -> (String, Option<Answer>) {
    let outcome = timeout(patience, environment::dial(&address)).await;
    let Address { host, port } = address;
    let answer = match outcome.map(|connected| connected.err().map(|error| error.kind())) {
        // A router's word that the host is unreachable is no answer from the host.
        Err(_) | Ok(Some(ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown)) => None,
        Ok(None | Some(ErrorKind::ConnectionRefused)) if port == CLOSED_PORT => Some(Answer::FromTheClosedPort),
        Ok(_) => Some(Answer::Other),
    };
    (host, answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long a host has been silent after these ticks of an eighth of the timeout. In each, its closed port answers
    /// (`c`), only Redis's does (`r`), or neither (`.`).
    fn silence_after(ticks: &str) -> Option<u128> {
        let (timeout, mut host) = (HostTimeout::try_from("1s".to_owned()).unwrap(), Host::new(false));
        for tick in ticks.chars() {
            match tick {
                'c' => host.hear(Answer::FromTheClosedPort),
                'r' => host.hear(Answer::Other),
                _ => {}
            }
            host.wait(timeout.whole() / 8);
        }
        host.silence(timeout).map(|silence| silence.at_least.as_millis())
    }

    #[test]
    fn a_host_is_silent_only_if_its_closed_port_was_answering_until_then() {
        assert_eq!(silence_after("cc.."), None);
        assert_eq!(silence_after("cc..."), Some(500));
        assert_eq!(silence_after("c......c..r......."), Some(1_000));
        assert_eq!(silence_after("............"), None);
        assert_eq!(silence_after("crrrrr............"), None);
        assert_eq!(silence_after("crrrrr............c..."), Some(500));
    }
}
