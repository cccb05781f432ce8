//! The names of things: clusters, agents, nodes, addresses and moments.

use std::cmp::Ordering;
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::text::{display_as_serialized, serialize_as_displayed};

/// The ID that Redis gave a node. It outlives restarts from disk and changes of address.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(#[serde(with = "hex")] pub [u8; 20]);

impl NodeId {
    /// The first eight digits, as the status shows them.
    pub fn short(&self) -> String {
        format!("{:08x}", self.words().0)
    }

    fn words(self) -> (u32, u128) {
        let [a, b, c, d, rest @ ..] = self.0;
        (u32::from_be_bytes([a, b, c, d]), u128::from_be_bytes(rest))
    }
}

/// The order of the bytes. Comparing IDs is much of the planner's work, and two words are quicker than `memcmp`.
impl Ord for NodeId {
    fn cmp(&self, other: &Self) -> Ordering {
        self.words().cmp(&other.words())
    }
}

impl PartialOrd for NodeId {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl FromStr for NodeId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        hex::FromHex::from_hex(text).map(Self).map_err(|_| format!("{text:?} is not a node ID of 40 hex digits"))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.short())
    }
}

/// One run of one agent. A restarted agent has a new ID, so it never waits for its earlier session to expire.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AgentId(pub String);

display_as_serialized!(AgentId);

/// A cluster's name. It is safe as one segment of a Consul key and inside a Redis client name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterName(String);

impl ClusterName {
    /// A remedy in which each of attache's commands names this cluster, and so runs as it is printed.
    pub fn complete(&self, remedy: &str) -> String {
        let complete = |(position, part): (usize, &str)| {
            let lacks_it = position % 2 == 1 && part.starts_with("attache ") && !part.contains(" --cluster ");
            if lacks_it { format!("{part} --cluster {self}") } else { part.to_owned() }
        };
        remedy.split('`').enumerate().map(complete).collect::<Vec<_>>().join("`")
    }
}

impl FromStr for ClusterName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let allowed = text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        // Consul refuses a key with two dots in a row.
        if allowed && !text.contains("..") && text.len() <= 128 && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        {
            return Ok(Self(text.to_owned()));
        }
        Err("expected up to 128 letters, digits, '-', '_' and single dots, starting with a letter or digit".to_owned())
    }
}

serialize_as_displayed!(ClusterName);

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A host name or IP address, and a port.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    /// Without brackets, also when it is an IPv6 address.
    pub host: String,
    pub port: u16,
}

impl FromStr for Address {
    type Err = String;

    /// Also takes IPv6 without brackets, as Redis and Nomad write it: the last colon starts the port.
    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.rsplit_once(':').and_then(|(host, port)| {
            let host = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
            let named = host.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
            let valid = !host.is_empty() && (named || host.parse::<std::net::Ipv6Addr>().is_ok());
            let port = port.parse().ok().filter(|port| valid && *port != 0)?;
            Some(Self { host: host.to_owned(), port })
        });
        parsed.ok_or_else(|| "expected HOST:PORT, such as 10.0.0.5:6379, [::1]:6379 or redis-0:6379".to_owned())
    }
}

serialize_as_displayed!(Address);

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Wall-clock time in milliseconds since 1970. It is for people to read; no decision about data rests on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The time from `earlier` to this, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_YEAR_9999: u64 = 253_402_300_799_000;
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(self.0.min(END_OF_YEAR_9999))).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_in_every_form_and_written_in_one() {
        for (text, written) in [
            ("10.0.0.5:6379", "10.0.0.5:6379"),
            ("[::1]:6379", "[::1]:6379"),
            ("::1:6379", "[::1]:6379"),
            ("redis-0.internal:7000", "redis-0.internal:7000"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), written);
        }
        for text in ["", "host", ":6379", "host:0", "host:70000", "redis://host:6379", "::1", "a b:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_cluster_name_cannot_reach_outside_its_keys() {
        for text in ["", "..", "a/b", "a b", "a:b", "a%2f"] {
            assert!(text.parse::<ClusterName>().is_err(), "{text}");
        }
    }
}
