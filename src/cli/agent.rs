//! `attache agent`: the sidecar's flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::FalseyValueParser;

use super::Usage;
use super::arguments::{dialable, place, time};
use super::connect::Target;
use super::login::RedisFlags;
use crate::agent::{self, Config};
use crate::consul::RetryPolicy;
use crate::execute::mover::Method;
use crate::model::{Address, Disk};
use crate::{logging, nomad};

/// Run beside one Redis node, and keep the cluster as its spec says.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache agent --cluster cache --redis-addr 10.0.0.5:6379 --listen 10.0.0.5:8080

The counts are never flags: they are read from service/NAME/scaling in Consul.")]
pub struct Args {
    /// This agent's node
    #[arg(long, env = "ATTACHE_REDIS_ADDR", value_name = "HOST:PORT")]
    redis_addr: Address,
    /// Where other agents and nodes reach the node [default: --redis-addr]
    #[arg(long, env = "ATTACHE_ADVERTISE_ADDR", value_name = "HOST:PORT")]
    advertise_addr: Option<Address>,
    /// Where to serve health, status, metrics and the page [default: nowhere]
    #[arg(long, env = "ATTACHE_LISTEN", value_name = "HOST:PORT")]
    listen: Option<Address>,
    /// The allocation's index; a shrink empties the highest [default: NOMAD_ALLOC_INDEX]
    #[arg(long, env = "ATTACHE_INDEX", value_name = "N")]
    index: Option<u32>,
    /// The machine, so that a shard's copies go on different ones [default: its host name]
    #[arg(long, env = "ATTACHE_HOST", value_name = "NAME", value_parser = place)]
    host: Option<String>,
    /// The machine's zone
    #[arg(long, env = "ATTACHE_ZONE", value_name = "NAME", value_parser = place)]
    zone: Option<String>,
    /// Where the node keeps its data, so that `doctor` can say what a stop of the job costs
    #[arg(long, env = "ATTACHE_DISK", value_enum)]
    disk: Option<Disk>,
    /// The node's data folder as the agent sees it, so that `doctor` can warn of a disk that is filling
    #[arg(long, env = "ATTACHE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Make --data-dir a link to the allocation's host volume, whose path only Nomad's API tells
    #[arg(long, env = "ATTACHE_LINK_VOLUME", requires_all = ["data_dir", "nomad_addr"], value_parser = FalseyValueParser::new())]
    link_volume: bool,
    /// A file that exists while the agent runs, so that Redis's parent can hold a stop back for the handover
    #[arg(long, env = "ATTACHE_PRESENCE_FILE", value_name = "FILE")]
    presence_file: Option<PathBuf>,
    /// Nomad's API, as unix://PATH or http://HOST:PORT; the leader then steers the job, with NOMAD_TOKEN [default: off]
    #[arg(long, env = "ATTACHE_NOMAD_ADDR", value_name = "URL")]
    nomad_addr: Option<nomad::Endpoint>,
    /// How long a stopping agent waits for its handover; keep it under the job's kill_timeout [default: 25s]
    #[arg(long, env = "ATTACHE_STOP_TIMEOUT", value_name = "TIME", value_parser = time)]
    stop_timeout: Option<Duration>,
    /// How long a missing node is waited for, before a spare steps in or its slots count as lost [default: 30s]
    #[arg(long, env = "ATTACHE_GRACE", value_name = "TIME", value_parser = time)]
    grace: Option<Duration>,
    /// The job's min_healthy_time, so that a pause in an update is not taken for its end [default: 0s]
    #[arg(long, env = "ATTACHE_MIN_HEALTHY_TIME", value_name = "TIME", value_parser = humantime::parse_duration)]
    min_healthy_time: Option<Duration>,
    /// How slots are moved
    #[arg(long, env = "ATTACHE_MIGRATION", value_enum, default_value_t)]
    migration: Method,
    /// Exit if no valid spec has been read after this long [default: wait for ever]
    #[arg(long, env = "ATTACHE_SPEC_TIMEOUT", value_name = "TIME", value_parser = time)]
    spec_timeout: Option<Duration>,
    /// How log lines are written
    #[arg(long, env = "ATTACHE_LOG_FORMAT", value_enum, default_value_t)]
    log_format: logging::Format,
    /// The least that is logged: error, warn, info, debug or trace
    #[arg(long, env = "ATTACHE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: tracing::Level,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    retry: RetryFlags,
    #[command(flatten)]
    redis: RedisFlags,
    /// The `user`, `masteruser` and `masterauth` lines that Redis includes; the node is kept as they say, and has no other user
    #[arg(long, env = "ATTACHE_REDIS_USERS_FILE", value_name = "FILE", help_heading = "Redis")]
    redis_users_file: Option<PathBuf>,
    /// The user in that file as which the agent changes its own node's settings and users [default: --redis-username]
    #[arg(
        long,
        env = "ATTACHE_REDIS_CONFIG_USER",
        value_name = "USER",
        requires = "redis_users_file",
        help_heading = "Redis"
    )]
    redis_config_user: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Consul outages")]
struct RetryFlags {
    /// The first wait after a failed request [default: 250ms]
    #[arg(long, env = "ATTACHE_RETRY_INITIAL", value_name = "TIME", value_parser = time)]
    retry_initial: Option<Duration>,
    /// The longest wait [default: 3s]
    #[arg(long, env = "ATTACHE_RETRY_MAX", value_name = "TIME", value_parser = time)]
    retry_max: Option<Duration>,
    /// Exit, without a handover, after so many failures in a row [default: never]
    #[arg(long, env = "ATTACHE_RETRY_ATTEMPTS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    retry_attempts: Option<u32>,
    /// Exit, without a handover, after failing for this long [default: never]
    #[arg(long, env = "ATTACHE_RETRY_TIMEOUT", value_name = "TIME", value_parser = time)]
    retry_timeout: Option<Duration>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { retry, redis, .. } = args;
    let defaults = Config::new(args.target.store()?, redis.settings(), args.redis_addr);
    let config = Config {
        users_file: args.redis_users_file,
        config_user: args.redis_config_user,
        advertise: args.advertise_addr,
        listen: args.listen,
        index: args.index.or(defaults.index),
        host: args.host.filter(|host| !host.is_empty()).unwrap_or(defaults.host),
        zone: args.zone.filter(|zone| !zone.is_empty()),
        disk: args.disk,
        data_dir: args.data_dir,
        links_volume: args.link_volume,
        presence_file: args.presence_file,
        nomad: args.nomad_addr.map(nomad::Client::new).transpose().map_err(|error| Usage(error.to_string()))?,
        stop_timeout: args.stop_timeout.unwrap_or(defaults.stop_timeout),
        grace: args.grace.unwrap_or(defaults.grace),
        min_healthy_time: args.min_healthy_time.unwrap_or_default(),
        migration: args.migration,
        spec_timeout: args.spec_timeout,
        retry: RetryPolicy {
            initial: retry.retry_initial.unwrap_or(defaults.retry.initial),
            max: retry.retry_max.unwrap_or(defaults.retry.max),
            attempts: retry.retry_attempts,
            timeout: retry.retry_timeout,
        },
        ..defaults
    };
    dialable(config.address(), "give --advertise-addr, or the node's own address")?;
    logging::init(args.log_format, args.log_level);
    agent::run(config).await
}
