//! What `INFO` says about a node's health and load.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

/// Parts of the server that Valkey 9.1 and Redis 8 list as modules. They come with the release, and not by `loadmodule`.
const BUILT_IN: [&str; 2] = ["lua", "vectorset"];

const CHILDREN: [&str; 4] =
    ["rdb_bgsave_in_progress", "aof_rewrite_in_progress", "module_fork_in_progress", "slot_migration_fork_in_progress"];

/// The state of a node, as far as it bears on whether clients are served.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signs {
    /// It may have run for less than two seconds. Redis counts whole ones.
    pub is_starting: bool,
    /// It keeps an append-only file.
    pub is_appending: bool,
    /// It found no data on its disk when it started, and has loaded none since. Redis 6.2 tells only if it appends.
    pub has_loaded_nothing: bool,
    /// A rewrite of that file waits for its turn.
    pub is_rewrite_due: bool,
    pub append_fails: bool,
    pub snapshot_fails: bool,
    pub rewrite_fails: bool,
    pub policy: String,
    /// How many of its keys expire.
    pub volatile_keys: u64,
    pub clients: u64,
    /// Those of the cluster bus count against `maxclients` too.
    pub connections: u64,
    pub max_connections: u64,
    /// Given only while `min-replicas-to-write` is set.
    pub good_replicas: Option<u64>,
    pub has_blocked_clients: bool,
    /// How long its `CLIENT PAUSE` still lasts. Only Valkey tells.
    pub paused_for: Duration,
    pub has_subscribers: bool,
    /// A child process is writing a snapshot.
    pub is_forked: bool,
    /// It has a child process of any kind, and so cannot start another.
    pub has_child: bool,
    /// Its writes since its last snapshot, and when that was. The two stay equal for as long as it takes no write.
    pub changes: (u64, u64),
    /// For a replica that is being sent a snapshot, how long ago the last byte came.
    pub transfer_silent_for: Option<Duration>,
    /// Each with its version.
    pub modules: BTreeMap<String, String>,
    pub libraries: u64,
    /// Changes with almost any change of a library.
    pub library_bytes: u64,
    pub counters: Counters,
}

/// What a node has counted since its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub oom_errors: u64,
    pub misconf_errors: u64,
    pub noreplicas_errors: u64,
    /// Commands that it has answered with `MOVED`.
    pub redirects: u64,
    /// Refused logins and commands.
    pub access_errors: u64,
    pub rejected_connections: u64,
    pub evicted_clients: u64,
    pub full_syncs: u64,
    /// What has come by replication or by atomic migration.
    pub imported_bytes: u64,
    /// That of the server's own threads, without its children.
    pub cpu_microseconds: u64,
    pub evicted_keys: u64,
    /// Those that had expired in its dump too.
    pub expired_keys: u64,
    pub input_bytes: u64,
    pub output_bytes: u64,
}

impl Signs {
    /// How many keys it can have started with, if it has so many `keys` now and none was deleted.
    pub fn most_keys_at_start(&self, keys: u64) -> u64 {
        // An append-only file without a preamble can have an empty base, so the writes must also explain the keys.
        if self.has_loaded_nothing && (!self.is_appending || self.changes.0 >= keys) {
            return 0;
        }
        keys.saturating_add(self.counters.evicted_keys).saturating_add(self.counters.expired_keys)
    }

    /// `fields` are those of `info`, in which the name `module` can stand many times.
    pub(super) fn read(info: &str, fields: &HashMap<&str, &str>) -> Self {
        let text = |name: &str| fields.get(name).copied().unwrap_or_default();
        let optional = |name: &str| text(name).parse::<u64>().ok();
        let number = |name: &str| optional(name).unwrap_or(0);
        let seconds = |name: &str| text(name).parse::<f64>().unwrap_or(0.0);
        let sum = |names: &[&str]| names.iter().map(|name| number(name)).fold(0, u64::saturating_add);
        let errors = |name| part(text(name), "count=").and_then(|count| count.parse::<u64>().ok()).unwrap_or(0);
        let modules = info.split_once("# Modules").map_or("", |(_, rest)| rest).lines();
        let modules = modules.filter_map(|line| line.strip_prefix("module:"));
        let module = |line| Some((part(line, "name=")?.to_owned(), part(line, "ver=")?.to_owned()));
        let databases = fields.iter().filter(|(name, _)| name.starts_with("db"));
        let expiring = databases.filter_map(|(_, line)| part(line, "expires=")?.parse::<u64>().ok());
        let is_appending = text("aof_enabled") == "1";
        Self {
            is_starting: optional("uptime_in_seconds").is_some_and(|seconds| seconds <= 2),
            is_appending,
            has_loaded_nothing: optional(if is_appending { "aof_base_size" } else { "rdb_last_load_keys_loaded" })
                == Some(0),
            is_rewrite_due: number("aof_rewrite_scheduled") > 0,
            append_fails: is_appending && text("aof_last_write_status") == "err",
            snapshot_fails: text("rdb_last_bgsave_status") == "err",
            rewrite_fails: is_appending && text("aof_last_bgrewrite_status") == "err",
            policy: text("maxmemory_policy").to_owned(),
            volatile_keys: expiring.fold(0, u64::saturating_add),
            clients: number("connected_clients"),
            // Replicas take connections too, and `connected_clients` leaves them out.
            connections: sum(&["connected_clients", "connected_slaves", "cluster_connections"]),
            max_connections: number("maxclients"),
            good_replicas: optional("min_slaves_good_slaves"),
            has_blocked_clients: number("blocked_clients") > 0,
            paused_for: Duration::from_millis(number("paused_timeout_milliseconds")),
            has_subscribers: sum(&["pubsub_channels", "pubsub_patterns", "pubsubshard_channels"]) > 0,
            is_forked: sum(&["rdb_bgsave_in_progress", "slot_migration_fork_in_progress"]) > 0,
            has_child: sum(&CHILDREN) > 0,
            changes: (number("rdb_changes_since_last_save"), number("rdb_last_save_time")),
            transfer_silent_for: optional("master_sync_last_io_seconds_ago").map(Duration::from_secs),
            modules: modules.filter_map(module).filter(|(name, _)| !BUILT_IN.contains(&name.as_str())).collect(),
            libraries: number("number_of_libraries"),
            library_bytes: number("used_memory_functions"),
            counters: Counters {
                oom_errors: errors("errorstat_OOM"),
                misconf_errors: errors("errorstat_MISCONF"),
                noreplicas_errors: errors("errorstat_NOREPLICAS"),
                redirects: errors("errorstat_MOVED"),
                access_errors: ["errorstat_WRONGPASS", "errorstat_NOAUTH", "errorstat_NOPERM"]
                    .map(errors)
                    .into_iter()
                    .fold(0, u64::saturating_add),
                rejected_connections: number("rejected_connections"),
                evicted_clients: number("evicted_clients"),
                full_syncs: number("sync_full"),
                imported_bytes: sum(&["total_net_repl_input_bytes", "total_net_cluster_slot_import_bytes"]),
                cpu_microseconds: ((seconds("used_cpu_sys") + seconds("used_cpu_user")) * 1e6) as u64,
                evicted_keys: number("evicted_keys"),
                expired_keys: sum(&["expired_keys", "rdb_last_load_keys_expired"]),
                input_bytes: number("total_net_input_bytes"),
                output_bytes: number("total_net_output_bytes"),
            },
        }
    }

    /// Whether its policy can make room. One that drops only keys that expire needs such keys, now or to come.
    pub(super) fn evicts(&self, keys: u64) -> bool {
        self.policy.starts_with("allkeys")
            || (self.policy.starts_with("volatile") && (self.volatile_keys > 0 || keys == 0))
    }
}

/// One value of a line such as `name=search,ver=80000`.
pub(super) fn part<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split(',').find_map(|part| part.strip_prefix(name))
}

/// Each command of `INFO commandstats`, with how often it has run.
pub(super) fn calls(stats: &str) -> impl Iterator<Item = (&str, u64)> {
    let lines = stats.lines().filter_map(|line| line.strip_prefix("cmdstat_")?.split_once(':'));
    lines.filter_map(|(command, figures)| Some((command, part(figures, "calls=")?.parse().ok()?)))
}
