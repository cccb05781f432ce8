//! The matrix of cases, and their names.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use lab::Server;

use crate::handover::Handover;
use crate::results::Figures;
use crate::{backup, life, reshard, sampling};

pub const SERVERS: [Server; 3] = [Server::Redis72, Server::Redis8, Server::Valkey9];
pub const MILLION: usize = 1_000_000;

/// One thing to measure, with one contender.
#[derive(Clone, Copy, Debug)]
pub enum Case {
    Move(Move, Contender),
    Form { attache: bool },
    Outage { crash: bool, attache: bool },
    Handover(Handover),
    Backup { keys: usize, attache: bool },
    Sampling,
    Rest,
    Scale { nodes: usize },
}

/// A change in the number of primaries, each of which has one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub keys: usize,
    pub loaded: bool,
    pub server: Server,
}

/// Who moves the slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    /// `redis-cli --cluster rebalance` as it comes.
    Cli,
    /// The same with `--cluster-pipeline 1000`.
    Tuned,
    /// attache with `--migration keys`.
    Keys,
    /// attache with `--migration atomic`.
    Atomic,
    /// The server's atomic migration, issued by hand.
    Floor,
    /// Only the listing and sending of keys, deeply pipelined, in slots that are opened and closed off the clock. No
    /// mover that uses `MIGRATE` can be faster.
    Bare,
}

impl Contender {
    pub fn is_attache(self) -> bool {
        matches!(self, Self::Keys | Self::Atomic)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Cli => "redis-cli",
            Self::Tuned => "redis-cli, tuned",
            Self::Keys => "attache, MIGRATE",
            Self::Atomic => "attache, atomic",
            Self::Floor => "atomic by hand",
            Self::Bare => "MIGRATE alone",
        }
    }
}

impl Move {
    /// The case that the headline figures come from.
    pub fn headline(server: Server) -> Self {
        Self { from: 3, to: 4, keys: MILLION, loaded: false, server }
    }

    pub fn all() -> Vec<Self> {
        let mut moves = Vec::new();
        for (from, to) in [(3, 4), (3, 6), (6, 3)] {
            for loaded in [false, true] {
                moves.extend(SERVERS.map(|server| Self { from, to, loaded, ..Self::headline(server) }));
            }
        }
        for keys in [0, 10 * MILLION] {
            moves.extend(SERVERS.map(|server| Self { keys, ..Self::headline(server) }));
        }
        moves
    }

    pub fn contenders(self) -> &'static [Contender] {
        use Contender::{Atomic, Bare, Cli, Floor, Keys, Tuned};
        if self.server == Server::Redis72 {
            &[Cli, Tuned, Keys, Bare]
        } else {
            &[Cli, Tuned, Keys, Bare, Atomic, Floor]
        }
    }
}

impl Case {
    pub fn all() -> Vec<Self> {
        let contests = |change: Move| change.contenders().iter().map(move |&contender| Self::Move(change, contender));
        Move::all().into_iter().flat_map(contests).chain(Self::besides_moves()).collect()
    }

    pub fn besides_moves() -> Vec<Self> {
        let mut cases = vec![Self::Form { attache: true }, Self::Form { attache: false }];
        for crash in [false, true] {
            cases.extend([true, false].map(|attache| Self::Outage { crash, attache }));
        }
        cases.extend(Handover::all().into_iter().map(Self::Handover));
        let backups = [(MILLION, true), (MILLION, false), (10 * MILLION, true)];
        cases.extend(backups.map(|(keys, attache)| Self::Backup { keys, attache }));
        cases.extend([Self::Sampling, Self::Rest, Self::Scale { nodes: 10 }, Self::Scale { nodes: 100 }]);
        cases
    }

    /// Whether every part of `filter` is a part of the name.
    pub fn matches(&self, filter: &str) -> bool {
        let name = self.to_string();
        filter.split('/').all(|wanted| name.split('/').any(|part| part == wanted))
    }

    pub async fn run(self, binary: &Path) -> Result<Figures> {
        match self {
            Self::Move(change, contender) => reshard::run(change, contender, binary).await,
            Self::Form { attache } => life::form(attache, binary).await,
            Self::Outage { crash, attache } => life::outage(crash, attache, binary).await,
            Self::Handover(handover) => handover.run(binary).await,
            Self::Backup { keys, attache } => backup::run(keys, attache, binary).await,
            Self::Sampling => sampling::run(binary).await,
            Self::Rest => life::rest(binary).await,
            Self::Scale { nodes } => life::scale(nodes, binary).await,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = |attache, peer| if attache { "attache" } else { peer };
        match *self {
            Self::Move(Move { from, to, keys, loaded, server }, contender) => {
                let (clients, who) = (if loaded { "loaded" } else { "idle" }, who(contender.is_attache(), "peer"));
                let how = format!("{contender:?}").to_lowercase();
                write!(f, "move/{from}to{to}/{}m/{clients}/{server}/{who}/{how}", keys / MILLION)
            }
            Self::Form { attache } => write!(f, "form/{}", who(attache, "redis-cli")),
            Self::Outage { crash, attache } => {
                write!(f, "outage/{}/{}", if crash { "crash" } else { "stop" }, who(attache, "plain-redis"))
            }
            Self::Handover(handover) => handover.fmt(f),
            Self::Backup { keys, attache } => write!(f, "backup/{}m/{}", keys / MILLION, who(attache, "redis-cli")),
            Self::Sampling => f.write_str("sampling"),
            Self::Rest => f.write_str("rest"),
            Self::Scale { nodes } => write!(f, "scale/{nodes}"),
        }
    }
}
