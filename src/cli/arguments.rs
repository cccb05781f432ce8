//! Reads the flags and variables of all three programs, and repeats none that could be a secret.

use std::ffi::OsString;
use std::net::IpAddr;
use std::time::Duration;

use clap::Parser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use humantime::parse_duration;

use super::Usage;
use crate::model::Address;

/// Longer than any flag's name, and shorter than a Consul token.
const LONGEST_REPEATED: usize = 30;

/// Reads a command line and the variables, or exits with their fault.
pub fn parse<T: Parser>(words: impl IntoIterator<Item = OsString>) -> T {
    let matches = with_variables(T::command()).try_get_matches_from(words);
    matches.and_then(|matches| T::from_arg_matches(&matches)).unwrap_or_else(|error| without_secrets(error).exit())
}

/// Keeps the variables' values out of the help, and passes over an empty one, which in a job template means "not set".
fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_subcommands(with_variables).mut_args(|arg| match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => arg.env(None),
        Some(_) if arg.get_action().takes_values() => arg.hide_env_values(true),
        _ => arg,
    })
}

/// clap quotes what it refuses, which may be a URL with a password, or a token that has lost its flag.
fn without_secrets(mut error: clap::Error) -> clap::Error {
    let quoted = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    if matches!(error.get(quoted), Some(ContextValue::String(text)) if !is_plain_word(text)) {
        error.insert(quoted, ContextValue::String("(not shown)".to_owned()));
        // The tips quote it too.
        error.remove(ContextKind::Suggested);
    }
    error
}

fn is_plain_word(text: &str) -> bool {
    text.len() <= LONGEST_REPEATED && text.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

/// A duration that is neither zero nor so long that adding it to a clock overflows.
pub fn time(text: &str) -> Result<Duration, String> {
    let usable = Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 3600);
    let time = parse_duration(text).map_err(|error| error.to_string())?;
    usable.contains(&time).then_some(time).ok_or_else(|| "expected a time from 1ms to 365days".to_owned())
}

/// Every node's host and zone must fit in the record and the status.
pub fn place(text: &str) -> Result<String, String> {
    (text.len() <= 253).then(|| text.trim().to_owned()).ok_or_else(|| "expected at most 253 bytes".to_owned())
}

/// Refuses 0.0.0.0 and `::` as a node's address: each other node would dial itself.
pub fn dialable(address: &Address, remedy: &str) -> Result<(), Usage> {
    match address.host.parse::<IpAddr>() {
        Ok(ip) if ip.is_unspecified() => Err(Usage(format!("other nodes cannot dial {address}; {remedy}"))),
        _ => Ok(()),
    }
}
