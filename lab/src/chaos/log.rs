//! The chaos run's own log.

use std::fmt;

/// With the wall-clock time, to be laid beside the agents' logs.
pub(super) fn log(line: fmt::Arguments) {
    println!("{} {line}", humantime::format_rfc3339_millis(std::time::SystemTime::now()));
}
