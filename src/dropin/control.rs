//! `attache-control`: the agent, set up from the Go tool's flags.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use tracing::Level;
use url::Url;

use super::flags::{self, RedisFlags};
use crate::agent::{self, Config, GoTool};
use crate::cli::{dialable, place, run_to_exit, time};
use crate::consul::{self, Store, Token};
use crate::credentials::{Secret, TlsFiles};
use crate::logging;
use crate::model::{Address, ClusterName};

/// Runs the attache agent beside one Redis node, with the flags of the Go attache. A flag takes one dash or two.
#[derive(Parser)]
#[command(name = "attache-control", version, args_override_self = true)]
struct Args {
    /// The Consul service of the cluster's nodes, and the cluster's name: the spec is service/<NAME>/scaling
    #[arg(long, value_name = "NAME")]
    dest_service_name: ClusterName,
    /// The Consul service of the nodes that wait to join
    #[arg(long, value_name = "NAME")]
    await_service_name: ClusterName,
    /// The Go tool's lock, which is held while the cluster is changed
    #[arg(long, value_name = "KEY", default_value = "service/attache/leader")]
    lock_kv_path: String,
    /// The longest wait between attempts to reach Consul
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = time)]
    attempt_interval: Duration,
    /// trace, debug, info, warn or error
    #[arg(long, value_name = "LEVEL", default_value = "info", value_parser = level)]
    log_level: Level,
    #[command(flatten)]
    redis: RedisFlags,
    #[command(flatten)]
    consul: ConsulFlags,
    #[command(flatten)]
    added: Added,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Consul")]
struct ConsulFlags {
    /// Where Consul serves HTTPS
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8501", value_parser = https)]
    consul_addr: Url,
    /// The datacenter; empty for that of the Consul agent
    #[arg(long, value_name = "NAME", default_value = "dev-general")]
    consul_dc: String,
    /// The ACL token. CONSUL_HTTP_TOKEN_FILE wins over it, and it wins over CONSUL_HTTP_TOKEN
    #[arg(long, value_name = "TOKEN")]
    consul_acl_token: Option<String>,
    /// The authorities that sign Consul's certificate
    #[arg(long, value_name = "FILE")]
    consul_tls_ca_cert: PathBuf,
    /// The certificate to present
    #[arg(long, value_name = "FILE")]
    consul_tls_cert: PathBuf,
    /// Its key
    #[arg(long, value_name = "FILE")]
    consul_tls_key: PathBuf,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Not in the Go tool")]
struct Added {
    /// Where to serve the health routes, the metrics and the status page
    #[arg(long, env = "ATTACHE_LISTEN", value_name = "HOST:PORT", value_parser = flags::listen_address)]
    listen: Option<Address>,
    /// This node's host, so that copies are spread [default: the machine's host name]
    #[arg(long, env = "ATTACHE_HOST", value_name = "NAME", value_parser = place)]
    host: Option<String>,
    /// This node's zone
    #[arg(long, env = "ATTACHE_ZONE", value_name = "NAME", value_parser = place)]
    zone: Option<String>,
    /// The time for a handover. Keep it over 1s under the task's kill_timeout, which is 5s by default
    #[arg(long, env = "ATTACHE_STOP_TIMEOUT", value_name = "TIME", default_value = "3.5s", value_parser = time)]
    stop_timeout: Duration,
    /// How long a missing node is waited for [default: as for `attache agent`]
    #[arg(long, env = "ATTACHE_GRACE", value_name = "TIME", value_parser = time)]
    grace: Option<Duration>,
}

/// The whole of `attache-control`.
pub fn control_main() -> ExitCode {
    let args: Args = flags::parse();
    logging::init(logging::Format::Text, args.log_level);
    let config = args.into_config();
    run_to_exit(async {
        dialable(config.address(), "give the node's own address as -redis-node-addr")?;
        agent::run(config).await
    })
}

impl Args {
    fn into_config(self) -> Config {
        let services = vec![self.dest_service_name.to_string(), self.await_service_name.to_string()];
        let client = consul::Client::new(self.consul.into_settings(|name| std::env::var(name).ok()));
        let store = Store { client, cluster: self.dest_service_name };
        let mut config = Config::new(store, self.redis.settings(), self.redis.redis_node_addr);
        config.go_tool = Some(GoTool { lock: self.lock_kv_path, services });
        config.retry.max = self.attempt_interval;
        let Added { listen, host, zone, stop_timeout, grace } = self.added;
        let [host, zone] = [host, zone].map(|name| name.filter(|name| !name.is_empty()));
        let (host, grace) = (host.unwrap_or(config.host), grace.unwrap_or(config.grace));
        Config { listen, host, zone, stop_timeout, grace, ..config }
    }
}

impl ConsulFlags {
    fn into_settings(self, variable: impl Fn(&str) -> Option<String>) -> consul::Settings {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let file = given(variable("CONSUL_HTTP_TOKEN_FILE")).map(|path| Token::File(path.into()));
        let value = given(self.consul_acl_token).or_else(|| given(variable("CONSUL_HTTP_TOKEN")));
        consul::Settings {
            address: self.consul_addr,
            datacenter: given(Some(self.consul_dc)),
            token: file.or(value.map(|value| Token::Value(Secret::new(&value)))),
            tls: TlsFiles {
                authorities: vec![self.consul_tls_ca_cert],
                identity: Some((self.consul_tls_cert, self.consul_tls_key)),
                server_name: None,
            },
        }
    }
}

/// The Go tool speaks HTTPS whichever of the two schemes is written.
fn https(text: &str) -> Result<Url, String> {
    let address = text.trim_start_matches("https://").trim_start_matches("http://");
    let url = Url::parse(&format!("https://{address}")).ok();
    url.filter(|url| url.path() == "/" && consul::Settings::is_public(url))
        .ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:8501".to_owned())
}

/// Takes the names of logrus, which the Go tool logs with.
fn level(text: &str) -> Result<Level, String> {
    match text.to_lowercase().as_str() {
        "panic" | "fatal" => Ok(Level::ERROR),
        "warning" => Ok(Level::WARN),
        name => name.parse().map_err(|_| "expected trace, debug, info, warn or error".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUIRED: &str = "attache-control --dest-service-name=cache --await-service-name=cache-await \
        --redis-node-addr=127.0.0.1:6379 --redis-auth-username=u --redis-auth-password-file=p --redis-tls-ca-cert=a \
        --redis-tls-cert-file=c --redis-tls-key-file=k --consul-tls-ca-cert=a --consul-tls-cert=c --consul-tls-key=k";

    fn parse(more: &str) -> Result<Args, clap::Error> {
        Args::try_parse_from(REQUIRED.split(' ').chain(more.split_whitespace()))
    }

    #[test]
    fn the_defaults_are_the_go_tools_and_fit_nomads_kill_timeout() {
        let consul = parse("").unwrap().consul.into_settings(|_| None);
        assert_eq!(consul.address.as_str(), "https://127.0.0.1:8501/");
        assert_eq!(consul.datacenter.as_deref(), Some("dev-general"));
        let config = parse("").unwrap().into_config();
        assert!(config.stop_timeout < Duration::from_secs(5));
        assert_eq!(config.retry.max, Duration::from_secs(3));
        assert_eq!(config.go_tool.unwrap().lock, "service/attache/leader");
    }

    #[test]
    fn values_are_read_as_go_reads_them() {
        let args =
            parse("--consul-dc=x --consul-dc= --consul-addr=http://c:1 --log-level=WARNING --attempt-interval=1m1.5s");
        let args = args.unwrap();
        assert_eq!((args.log_level, args.attempt_interval), (Level::WARN, Duration::from_millis(61_500)));
        let consul = args.consul.into_settings(|_| None);
        assert_eq!((consul.address.as_str(), consul.datacenter), ("https://c:1/", None));
        for bad in ["--attempt-interval=0s", "--attempt-interval=3", "--log-level=loud", "--consul-addr=unix:///socket"]
        {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn an_empty_host_or_zone_counts_as_not_given() {
        let config = parse("--host= --zone=").unwrap().into_config();
        assert!(!config.host.is_empty() && config.zone.is_none());
    }

    #[test]
    fn a_token_file_wins_over_the_flag_and_the_flag_over_the_variable() {
        let token = |flag, variable: &str| match parse(flag)
            .unwrap()
            .consul
            .into_settings(|name| (name == variable).then(|| name.into()))
            .token?
        {
            Token::Value(value) => Some(value.expose().to_owned()),
            Token::File(path) => Some(path.display().to_string()),
        };
        assert_eq!(token("--consul-acl-token=flag", "CONSUL_HTTP_TOKEN_FILE").unwrap(), "CONSUL_HTTP_TOKEN_FILE");
        assert_eq!(token("--consul-acl-token=flag", "CONSUL_HTTP_TOKEN").unwrap(), "flag");
        assert_eq!(token("--consul-acl-token=", "CONSUL_HTTP_TOKEN").unwrap(), "CONSUL_HTTP_TOKEN");
        assert_eq!(token("", "NONE"), None);
    }
}
