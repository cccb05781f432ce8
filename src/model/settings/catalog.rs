//! Which settings may be changed through Consul. Whoever writes there must gain neither the host nor the data, so only
//! those that are listed here are allowed.

use super::error::SettingsError;

/// What a setting's value looks like. Whether it is in range is the server's to say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Flag,
    Number,
    /// The server would take less, and then shut out the agents or take healthy nodes for failed.
    AtLeast(i64),
    Size,
    /// One of a few words.
    Word,
    /// Letters whose case matters.
    Letters,
    List,
    /// A list that changes only the classes of clients that it names.
    Limits,
}

/// A setting with two names has the newer first.
const TUNABLES: [(Kind, &str); 9] = [
    (
        Kind::Flag,
        "activedefrag activerehashing aof-rewrite-incremental-fsync cluster-allow-pubsubshard-when-down \
         cluster-allow-reads-when-down cluster-require-full-coverage dynamic-hz hide-user-data-from-log \
         jemalloc-bg-thread latency-tracking lazyfree-lazy-eviction lazyfree-lazy-expire lazyfree-lazy-server-del \
         lazyfree-lazy-user-del lazyfree-lazy-user-flush no-appendfsync-on-rewrite rdb-save-incremental-fsync \
         rdbcompression repl-disable-tcp-nodelay replica-lazy-flush|slave-lazy-flush \
         replica-serve-stale-data|slave-serve-stale-data stop-writes-on-bgsave-error",
    ),
    (
        Kind::Number,
        "acllog-max-len active-defrag-cycle-max active-defrag-cycle-min active-defrag-max-scan-fields \
         active-defrag-threshold-lower active-defrag-threshold-upper active-expire-effort auto-aof-rewrite-percentage \
         busy-reply-threshold|lua-time-limit cluster-replica-validity-factor|cluster-slave-validity-factor \
         hash-max-listpack-entries|hash-max-ziplist-entries hz latency-monitor-threshold lfu-decay-time \
         lfu-log-factor list-compress-depth list-max-listpack-size|list-max-ziplist-size \
         max-new-connections-per-cycle max-new-tls-connections-per-cycle maxmemory-eviction-tenacity \
         maxmemory-samples min-replicas-max-lag|min-slaves-max-lag min-replicas-to-write|min-slaves-to-write \
         repl-backlog-ttl repl-ping-replica-period|repl-ping-slave-period repl-timeout set-max-intset-entries \
         set-max-listpack-entries slowlog-log-slower-than slowlog-max-len stream-node-max-entries tcp-keepalive \
         timeout tracking-table-max-keys zset-max-listpack-entries|zset-max-ziplist-entries",
    ),
    (Kind::AtLeast(100), "maxclients"),
    (Kind::AtLeast(1_000), "cluster-node-timeout"),
    (
        Kind::Size,
        "active-defrag-ignore-bytes auto-aof-rewrite-min-size client-query-buffer-limit \
         hash-max-listpack-value|hash-max-ziplist-value hll-sparse-max-bytes maxmemory maxmemory-clients \
         proto-max-bulk-len repl-backlog-size set-max-listpack-value stream-node-max-bytes \
         zset-max-listpack-value|zset-max-ziplist-value",
    ),
    (Kind::Word, "appendfsync cluster-slot-stats-enabled loglevel maxmemory-policy"),
    (Kind::Letters, "notify-keyspace-events"),
    (Kind::List, "latency-tracking-info-percentiles save"),
    (Kind::Limits, "client-output-buffer-limit"),
];

type Refusal = fn(String) -> SettingsError;

/// Why others are refused. The first pattern that matches gives the reason.
const REFUSED: [(Refusal, &str); 4] = [
    (SettingsError::Secret, "requirepass user masteruser masterauth primaryuser primaryauth *-pass"),
    (SettingsError::Path, "dir *-dir *file *filename appenddirname include loadmodule unixsocket*"),
    (
        SettingsError::OfTheJob,
        "appendonly bind* cluster-allow-replica-migration cluster-announce-* cluster-enabled cluster-port port \
         protected-mode repl-diskless-sync-delay replica-announce-* replicaof slaveof tls-*",
    ),
    (
        SettingsError::NeedsRestart,
        "cluster-databases daemonize databases disable-thp enable-* io-threads* rdbchecksum rename-command supervised \
         syslog-* tcp-backlog",
    ),
];

/// A setting that may be changed.
#[derive(Clone, Copy, Debug)]
pub struct Tunable {
    /// As it was asked for.
    pub name: &'static str,
    /// All its names, with bars between them.
    names: &'static str,
    pub(super) kind: Kind,
}

impl Tunable {
    pub(super) fn all() -> impl Iterator<Item = Self> {
        let settings = TUNABLES.into_iter().flat_map(|(kind, all)| all.split(' ').map(move |names| (kind, names)));
        settings.flat_map(|(kind, names)| names.split('|').map(move |name| Self { name, names, kind }))
    }

    /// Takes the name in any letter case, and with underscores for dashes.
    pub fn named(written: &str) -> Result<Self, SettingsError> {
        let name = plain(written);
        Self::all().find(|tunable| tunable.name == name).ok_or_else(|| {
            let matches = |pattern| wildmatch::WildMatch::new(pattern).matches(&name);
            match REFUSED.iter().find(|(_, patterns)| patterns.split(' ').any(matches)) {
                Some((refusal, _)) => refusal(name),
                None => {
                    let nearest = Self::all().min_by_key(|tunable| strsim::damerau_levenshtein(tunable.name, &name));
                    SettingsError::Unknown { written: name, nearest: nearest.map_or("", |tunable| tunable.name) }
                }
            }
        })
    }

    /// A server may know only one of them.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.names.split('|')
    }

    /// What to send so that a node ends with `value` laid over `original`, whatever it has now.
    pub fn over(self, original: &str, value: &str) -> String {
        if self.kind == Kind::Limits { format!("{original} {value}") } else { value.to_owned() }
    }

    pub(super) fn has_several_words(self) -> bool {
        matches!(self.kind, Kind::List | Kind::Limits)
    }
}

fn plain(written: &str) -> String {
    written.trim().chars().take(60).collect::<String>().to_lowercase().replace('_', "-")
}

/// Whether two names, as they were written, mean one setting.
pub fn is_same(one: &str, other: &str) -> bool {
    let other = plain(other);
    plain(one) == other || Tunable::named(one).is_ok_and(|tunable| tunable.names().any(|name| name == other))
}
