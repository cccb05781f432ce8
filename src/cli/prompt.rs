//! `attache cli`: runs redis-cli or valkey-cli on a live node, logged in.

use std::ffi::OsString;
use std::io::ErrorKind;

use anyhow::{Context, Result, bail, ensure};
use clap::builder::FalseyValueParser;
use tokio::process::Command;

use super::connect::Target;
use super::login::{self, SecretFiles};
use super::{credentials, interrupt, output, read};
use crate::deploy::{ClientLogin, ClientTls};
use crate::model::{Address, Standing};

const PROGRAMS: [&str; 2] = ["redis-cli", "valkey-cli"];

/// Run redis-cli or valkey-cli on a node of the cluster, with its password and its TLS.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  attache cli --cluster cache
  attache cli --cluster cache -- GET greeting
  attache cli --cluster cache --all -- DBSIZE")]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// The Redis user
    #[arg(long, env = "ATTACHE_USER", value_name = "NAME", default_value = "admin")]
    user: String,
    /// Run the command on every node in turn, replicas too
    #[arg(long, env = "ATTACHE_ALL", value_parser = FalseyValueParser::new(), requires = "arguments")]
    all: bool,
    /// What follows -- goes to redis-cli
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
}

pub async fn run(args: Args) -> Result<()> {
    let (site, login) = login::look_up(args.target.store()?, &args.user).await?;
    ensure!(site.is_running(), "the job of {} is stopped; run `attache up`", site.store.cluster);
    let status = read::report(&site.store, &site.contents)?.status;
    let mut nodes: Vec<_> = credentials::members(&status).collect();
    if !args.all {
        nodes.sort_by_key(|(node, _)| (node.leaving, node.role != Standing::Primary));
        nodes.truncate(1);
    }
    ensure!(!nodes.is_empty(), "no node of {} answers its leader; see `attache status`", status.cluster);

    let secret_files = SecretFiles::new()?;
    let mut flags = login.tls.as_ref().map_or(Ok(Vec::new()), |tls| tls_flags(tls, &secret_files))?;
    flags.extend(login.password.iter().flat_map(|_| ["--user".into(), args.user.clone().into()]));
    // Follow redirections, and let an error reply be a failure.
    flags.extend((!args.all).then(|| "-c".into()).into_iter().chain((!args.arguments.is_empty()).then(|| "-e".into())));
    flags.extend(args.arguments);

    // Ctrl-C is the program's to handle, and the keyring must still be removed.
    let (interrupted, mut failed) = (interrupt::catch()?, Vec::new());
    for (node, address) in nodes.into_iter().take_while(|_| !interrupted.is_cancelled()) {
        if args.all {
            output::say(format!(
                "# {address} {}{}",
                node.role,
                node.shard.map(|shard| format!(" of shard {shard}")).unwrap_or_default()
            ))?;
        }
        if !succeeds(address, &login, &flags).await? {
            failed.push(address.to_string());
        }
    }
    ensure!(failed.is_empty(), "the command failed on {}", failed.join(", "));
    Ok(())
}

fn tls_flags(tls: &ClientTls, secret_files: &SecretFiles) -> Result<Vec<OsString>> {
    let identity =
        tls.identity.iter().flat_map(|(certificate, key)| [("--cert", certificate.as_str()), ("--key", key.expose())]);
    let mut flags = vec!["--tls".into()];
    for (flag, contents) in [("--cacert", tls.ca.as_str())].into_iter().chain(identity) {
        flags.extend([flag.into(), secret_files.keep(flag.trim_start_matches('-'), contents)?.into()]);
    }
    Ok(flags)
}

/// The password goes in the environment, which other users cannot read, and not in the arguments, which they can.
async fn succeeds(address: &Address, login: &ClientLogin, flags: &[OsString]) -> Result<bool> {
    for program in PROGRAMS {
        let mut command = Command::new(program);
        command.args(["-h", &address.host, "-p", &address.port.to_string()]).args(flags);
        for name in ["REDISCLI_AUTH", "VALKEYCLI_AUTH"] {
            command.env_remove(name).envs(login.password.iter().map(|password| (name, password.expose())));
        }
        match command.status().await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            status => return Ok(status.with_context(|| format!("cannot run {program}"))?.success()),
        }
    }
    bail!("neither redis-cli nor valkey-cli is on PATH; install one, or give another client `attache credentials`")
}
