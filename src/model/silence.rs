//! The spec's `host-timeout`, and what agents find out about hosts that do not answer.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::NodeId;

/// A port on which nothing listens. A live host refuses it, however busy its servers are.
pub const CLOSED_PORT: u16 = 1;

/// How long a host may be silent before its primaries are replaced. It is written as a duration with its unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostTimeout(Duration);

impl HostTimeout {
    const RANGE: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(60);
    pub const EXPECTED: &str = r#"a duration from "500ms" to "60s", or "off""#;
    /// With fewer, those that are left after a loss are no majority.
    pub const LEAST_PRIMARIES: usize = 3;

    pub fn whole(self) -> Duration {
        self.0
    }

    pub fn half(self) -> Duration {
        self.0 / 2
    }
}

impl TryFrom<String> for HostTimeout {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // humantime panics on the largest sums, which no text as short as this can reach.
        let span = (text.len() <= 16).then(|| humantime::parse_duration(&text).ok()).flatten();
        span.filter(|span| Self::RANGE.contains(span)).map(Self).ok_or(Self::EXPECTED)
    }
}

impl From<HostTimeout> for String {
    fn from(timeout: HostTimeout) -> Self {
        humantime::format_duration(timeout.0).to_string()
    }
}

/// For how long one agent has had no answer from a host. The two differ if the agent itself was kept from running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Silence {
    pub at_least: Duration,
    pub at_most: Duration,
}

/// The primaries whose hosts have been silent for half the timeout, as one agent finds them.
pub type Silences = BTreeMap<NodeId, Silence>;

/// One primary's agent's word that another primary's host is silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Testimony {
    pub by: NodeId,
    pub about: NodeId,
    pub silent_for: Duration,
}
