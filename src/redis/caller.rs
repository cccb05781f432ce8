//! The names that attache's connections carry. By them agents find each other on a node, with or without Consul.

use std::fmt;
use std::time::Duration;

use crate::model::{AgentId, ClusterName, Testimony};
use crate::timing::ABANDONED;

/// Who has opened a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// `attache-check`, which knows no cluster.
    Unnamed,
    /// An agent that looks at another's node.
    Visitor(ClusterName),
    /// The agent beside the node.
    Agent(ClusterName, AgentId),
    Leader(ClusterName, Term),
    /// A leader, to move slots.
    Mover(ClusterName, Term),
    /// Whoever is failing the node over. The number tells two apart.
    Failover(ClusterName, u32),
    /// A command that takes a backup, and may hold writes for it.
    Backup(ClusterName),
    /// A primary's agent, on the replica of a primary whose host is silent. It renames itself as the silence goes on.
    Witness(ClusterName, Testimony),
}

/// The lock's index when a leader took it. A later leader's is higher, unless Consul was restored in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub u64);

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unnamed => write!(f, "attache"),
            Self::Visitor(cluster) => write!(f, "attache:{cluster}"),
            Self::Agent(cluster, agent) => write!(f, "attache-agent:{cluster}:{agent}"),
            Self::Leader(cluster, Term(term)) => write!(f, "attache-leader:{cluster}:term:{term}"),
            Self::Mover(cluster, Term(term)) => write!(f, "attache-leader:{cluster}:move:{term}"),
            Self::Failover(cluster, number) => write!(f, "attache-failover:{cluster}:{number}"),
            Self::Backup(cluster) => write!(f, "attache-backup:{cluster}"),
            Self::Witness(cluster, Testimony { by, about, silent_for }) => {
                write!(f, "attache-witness:{cluster}:{by}:{about}:{}", silent_for.as_millis())
            }
        }
    }
}

impl Caller {
    fn read(name: &str) -> Option<Self> {
        Some(match *name.split(':').collect::<Vec<_>>() {
            ["attache"] => Self::Unnamed,
            ["attache", cluster] => Self::Visitor(cluster.parse().ok()?),
            ["attache-agent", cluster, agent] => Self::Agent(cluster.parse().ok()?, AgentId(agent.to_owned())),
            ["attache-leader", cluster, "term", term] => Self::Leader(cluster.parse().ok()?, Term(term.parse().ok()?)),
            ["attache-leader", cluster, "move", term] => Self::Mover(cluster.parse().ok()?, Term(term.parse().ok()?)),
            ["attache-failover", cluster, number] => Self::Failover(cluster.parse().ok()?, number.parse().ok()?),
            ["attache-backup", cluster] => Self::Backup(cluster.parse().ok()?),
            ["attache-witness", cluster, by, about, millis] => {
                let (by, about) = (by.parse().ok()?, about.parse().ok()?);
                let silent_for = Duration::from_millis(millis.parse().ok()?);
                Self::Witness(cluster.parse().ok()?, Testimony { by, about, silent_for })
            }
            _ => return None,
        })
    }

    pub fn cluster(&self) -> Option<&ClusterName> {
        match self {
            Self::Unnamed => None,
            Self::Visitor(cluster)
            | Self::Backup(cluster)
            | Self::Agent(cluster, _)
            | Self::Leader(cluster, _)
            | Self::Mover(cluster, _)
            | Self::Witness(cluster, _)
            | Self::Failover(cluster, _) => Some(cluster),
        }
    }

    pub fn term(&self) -> Option<Term> {
        match self {
            Self::Leader(_, term) | Self::Mover(_, term) => Some(*term),
            _ => None,
        }
    }
}

/// One of attache's connections to a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Client {
    pub id: u64,
    pub caller: Caller,
    pub idle: Duration,
}

/// What a reply to `CLIENT LIST` shows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Clients {
    pub ours: Vec<Client>,
    /// Some client waits in a command that waits only under `CLIENT PAUSE`.
    pub is_any_held: bool,
    /// One is of valkey-glide, which stays connected until it has read anew who has the slots.
    pub has_glide: bool,
}

/// The commands that wait by their nature. A module's, which have a dot in their names, may too.
const BLOCKING: [&str; 12] = [
    "blpop",
    "brpop",
    "brpoplpush",
    "blmove",
    "blmpop",
    "bzpopmin",
    "bzpopmax",
    "bzmpop",
    "xread",
    "xreadgroup",
    "wait",
    "waitaof",
];

/// A witness renames itself several times a second. Redis counts idleness in whole seconds.
const WITNESS_FALLS_SILENT: Duration = Duration::from_secs(2);

impl Clients {
    /// What the agents of a cluster's primaries are saying now.
    pub fn testimonies(&self, ours: &ClusterName) -> Vec<Testimony> {
        let said = |client: &Client| match &client.caller {
            Caller::Witness(cluster, said) if cluster == ours && client.idle < WITNESS_FALLS_SILENT => Some(*said),
            _ => None,
        };
        self.ours.iter().filter_map(said).collect()
    }

    /// Somebody is failing the node over.
    pub fn has_failover(&self) -> bool {
        self.ours.iter().any(|client| matches!(client.caller, Caller::Failover(..)) && client.idle < ABANDONED)
    }

    pub(super) fn read(list: &str) -> Self {
        let is_held = |line: &str| {
            let command = field(line, "cmd=").unwrap_or_default();
            field(line, "flags=").is_some_and(|flags| flags.contains('b'))
                && !BLOCKING.contains(&command)
                && !command.contains(['.', '|'])
        };
        Self {
            ours: clients(list),
            is_any_held: list.lines().any(is_held),
            has_glide: list.contains(" lib-name=Glide"),
        }
    }
}

/// The value of a field in a line of `CLIENT LIST`. The name ends in `=`.
pub(super) fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(' ').find_map(|field| field.strip_prefix(name))
}

/// The IDs of the connections that are not attache's.
pub(super) fn other_client_ids(list: &str) -> impl Iterator<Item = &str> {
    list.lines().filter(|line| clients(line).is_empty()).filter_map(|line| field(line, "id="))
}

/// The host of each connection that has not logged in and is not attache's, with its name or its library's if it has one.
pub(super) fn anonymous(list: &str) -> Vec<(String, Option<String>)> {
    let client = |line: &str| {
        let field = |name| field(line, name).filter(|text| !text.is_empty());
        field("user=").filter(|user| *user == "default" && clients(line).is_empty())?;
        Some((field("addr=")?.rsplit_once(':')?.0.to_owned(), field("name=").or(field("lib-name=")).map(str::to_owned)))
    };
    list.lines().filter_map(client).collect()
}

/// How many connections may be those of redis-py or its fork. Before Redis 7.2 no library tells its name.
pub(super) fn lost_on_ask(list: &str) -> usize {
    let may_be = |line: &&str| {
        let field = |name| field(line, name);
        match field("lib-name=") {
            Some(name) => name.starts_with("redis-py") || name.starts_with("valkey-py"),
            None => field("flags=") == Some("N") && field("cmd=") != Some("restore-asking") && clients(line).is_empty(),
        }
    };
    list.lines().filter(may_be).count()
}

fn clients(list: &str) -> Vec<Client> {
    let client = |line: &str| {
        let field = |name| field(line, name);
        let caller = Caller::read(field("name=").filter(|name| name.starts_with("attache"))?)?;
        Some(Client {
            id: field("id=")?.parse().ok()?,
            caller,
            idle: Duration::from_secs(field("idle=")?.parse().ok()?),
        })
    };
    list.lines().filter_map(client).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_be_redis_py_counts_as_lost_on_ask() {
        for (line, count) in [
            ("id=1 name= idle=0 flags=N cmd=set lib-name=redis-py", 1),
            ("id=1 name= idle=0 flags=N cmd=set lib-name=redis-py(django-redis_v6)", 1),
            ("id=1 name= idle=0 flags=N cmd=set lib-name=valkey-py", 1),
            ("id=1 name= idle=0 flags=N cmd=set lib-name=GlidePy", 0),
            ("id=1 name= idle=0 flags=N cmd=set", 1),
            ("id=1 name= idle=0 flags=S cmd=replconf", 0),
            ("id=1 name= idle=0 flags=N cmd=restore-asking", 0),
            ("id=1 name=attache:cache idle=0 flags=N cmd=info", 0),
        ] {
            assert_eq!(lost_on_ask(line), count, "{line}");
        }
    }

    #[test]
    fn every_name_is_read_back() {
        let cache: ClusterName = "cache.1".parse().unwrap();
        let [by, about] = [1, 2].map(|byte| crate::model::NodeId([byte; 20]));
        for caller in [
            Caller::Unnamed,
            Caller::Visitor(cache.clone()),
            Caller::Agent(cache.clone(), AgentId("0a".into())),
            Caller::Leader(cache.clone(), Term(7)),
            Caller::Mover(cache.clone(), Term(7)),
            Caller::Failover(cache.clone(), 9),
            Caller::Backup(cache.clone()),
            Caller::Witness(cache.clone(), Testimony { by, about, silent_for: Duration::from_millis(1_125) }),
        ] {
            let list = format!("id=1 name=app idle=0\nid=4 addr=[::1]:1 name={caller} age=9 idle=3 lib-name=\n");
            assert_eq!(clients(&list), [Client { id: 4, caller, idle: Duration::from_secs(3) }]);
        }
        assert_eq!(Caller::read("attache-app"), None);
    }
}
