//! Passwords and tokens that are made up on the spot.

use std::fs;
use std::io::Read;

use anyhow::Result;

/// A random password, in the form of a UUID so that Consul also takes it as a token.
pub fn password() -> Result<String> {
    let mut bytes = [0; 16];
    fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    let hex = format!("{:032x}", u128::from_ne_bytes(bytes));
    Ok([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
}
