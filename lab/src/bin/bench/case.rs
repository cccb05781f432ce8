//! The cases that docs/performance.md reports, and their names.

use std::fmt;
use std::time::Duration;

use lab::{End, Server};

const SERVERS: [Server; 3] = [Server::Redis72, Server::Redis8, Server::Valkey9];
pub const MILLION: usize = 1_000_000;
/// The size of the cluster in [`Handover::Together`], and how many of its primaries are killed.
pub const MANY_PRIMARIES: usize = 50;
pub const KILLED: usize = 5;
/// The proxy's timers add a millisecond to this, which makes 2 ms each way. Every run measures its round trip.
pub const DELAY: Duration = Duration::from_millis(1);

/// One thing to measure, with one contender.
#[derive(Clone, Copy, Debug)]
pub enum Case {
    Move(Move, Contender),
    Form {
        attache: bool,
    },
    Outage {
        crash: bool,
        attache: bool,
    },
    SilentHost {
        attache: bool,
    },
    Leader(Loss),
    Handover(Handover),
    Backup {
        keys: usize,
        attache: bool,
    },
    Sampling,
    Rest,
    Scale,
    /// So many nodes at rest, of which all are stand-ins, and all agents but three.
    StandIns(usize),
}

/// A change in the number of primaries, each of which has one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: usize,
    pub to: usize,
    pub keys: usize,
    pub setting: Setting,
    pub server: Server,
}

/// What else goes on during a move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Idle,
    /// Clients write.
    Loaded,
    /// Every byte between two nodes, or a mover and a node, is late by [`DELAY`].
    Delayed,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What becomes of the leader's process.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Dead,
    Frozen,
}

/// One way in which a primary's role passes on.
#[derive(Clone, Copy, Debug)]
pub enum Handover {
    /// Its agent is told to stop: at rest, or at one end of the move of a very large slot.
    Stop { moving: Option<End>, delay_ms: u64 },
    /// `attache failover`, to nodes that have just restarted.
    Planned(Server),
    /// Several primaries of a large cluster are killed with their agents.
    Together,
}

impl Handover {
    pub fn all() -> Vec<Self> {
        let stops = |moving| [0, 10].map(|delay_ms| Self::Stop { moving, delay_ms });
        let stops = [None, Some(End::Source), Some(End::Target)].into_iter().flat_map(stops);
        stops.chain(Server::ALL.map(Self::Planned)).chain([Self::Together]).collect()
    }
}

impl fmt::Display for Handover {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stop { moving, delay_ms } => {
                let role = moving.map_or("idle".to_owned(), |end| format!("{end:?}").to_lowercase());
                write!(f, "handover/sigterm/{role}/{delay_ms}ms")
            }
            Self::Planned(server) => write!(f, "handover/planned/{server}"),
            Self::Together => write!(f, "handover/together/{KILLED}of{MANY_PRIMARIES}"),
        }
    }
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
        Self { from: 3, to: 4, keys: MILLION, setting: Setting::Idle, server }
    }

    /// Every change that is measured, with those who make it.
    pub fn all() -> Vec<(Self, Vec<Contender>)> {
        use Contender::{Atomic, Bare, Cli, Floor, Keys, Tuned};
        let on = |change: Self, contenders: &[Contender]| {
            let can = |one: &Contender| change.server != Server::Redis72 || !matches!(one, Atomic | Floor);
            (change, contenders.iter().copied().filter(can).collect())
        };
        let (all, old) = (SERVERS.map(Self::headline), Self::headline(Server::Redis72));
        let mut moves = Vec::from(all.map(|change| on(change, &[Cli, Tuned, Keys, Bare, Atomic, Floor])));
        moves.extend(all.map(|change| on(Self { setting: Setting::Loaded, ..change }, &[Tuned, Keys, Atomic, Floor])));
        // Under a delay, redis-cli spends its minutes on round trips, which are the same on every server.
        let far = |change| {
            on(
                Self { setting: Setting::Delayed, ..change },
                &[Tuned, Keys, Bare, Atomic, Floor][usize::from(change != old)..],
            )
        };
        moves.extend(all.map(far));
        moves.extend([0, 10 * MILLION].map(|keys| on(Self { keys, ..old }, &[Keys])));
        moves.extend([(3, 6), (6, 3)].map(|(from, to)| on(Self { from, to, ..old }, &[Keys])));
        moves.push(on(Self { from: 6, to: 3, ..Self::headline(Server::Redis8) }, &[Atomic]));
        moves
    }
}

impl Case {
    pub fn all() -> Vec<Self> {
        let contests =
            |(change, contenders): (_, Vec<_>)| contenders.into_iter().map(move |one| Self::Move(change, one));
        Move::all().into_iter().flat_map(contests).chain(Self::besides_moves()).collect()
    }

    pub fn besides_moves() -> Vec<Self> {
        let mut cases = vec![Self::Form { attache: true }, Self::Form { attache: false }];
        for crash in [false, true] {
            cases.extend([true, false].map(|attache| Self::Outage { crash, attache }));
        }
        cases.extend([true, false].map(|attache| Self::SilentHost { attache }));
        cases.extend([Loss::Dead, Loss::Frozen].map(Self::Leader));
        cases.extend(Handover::all().into_iter().map(Self::Handover));
        let backups = [(MILLION, true), (MILLION, false), (10 * MILLION, true)];
        cases.extend(backups.map(|(keys, attache)| Self::Backup { keys, attache }));
        cases.extend([Self::Sampling, Self::Rest, Self::Scale]);
        cases.extend([10, 100, 1_000].map(Self::StandIns));
        cases
    }

    /// Whether every part of `filter` is a part of the name.
    pub fn matches(&self, filter: &str) -> bool {
        let name = self.to_string();
        filter.split('/').all(|wanted| name.split('/').any(|part| part == wanted))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let who = |attache, peer| if attache { "attache" } else { peer };
        match *self {
            Self::Move(Move { from, to, keys, setting, server }, contender) => {
                let who = who(contender.is_attache(), "peer");
                let how = format!("{contender:?}").to_lowercase();
                write!(f, "move/{from}to{to}/{}m/{setting}/{server}/{who}/{how}", keys / MILLION)
            }
            Self::Form { attache } => write!(f, "form/{}", who(attache, "redis-cli")),
            Self::Outage { crash, attache } => {
                write!(f, "outage/{}/{}", if crash { "crash" } else { "stop" }, who(attache, "plain-redis"))
            }
            Self::SilentHost { attache } => write!(f, "silent-host/{}", who(attache, "plain-redis")),
            Self::Leader(loss) => write!(f, "leader/{}", format!("{loss:?}").to_lowercase()),
            Self::Handover(handover) => handover.fmt(f),
            Self::Backup { keys, attache } => write!(f, "backup/{}m/{}", keys / MILLION, who(attache, "redis-cli")),
            Self::Sampling => f.write_str("sampling"),
            Self::Rest => f.write_str("rest"),
            Self::Scale => f.write_str("scale"),
            Self::StandIns(nodes) => write!(f, "stand-ins/{nodes}"),
        }
    }
}
