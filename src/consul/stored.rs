//! The form of attache's own values: a JSON object with a `version`, whose unknown fields are passed over.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Raised only for a change that this release would misread. Adding a field is no such change.
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    value: T,
}

pub(super) fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    serde_json::to_vec(&Versioned { version: VERSION, value }).expect("stored types are structs with text keys")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let corrupt = |error: serde_json::Error| format!("it is corrupt ({:.200})", error.to_string());
    match serde_json::from_slice::<Header>(bytes).map_err(corrupt)?.version {
        VERSION => serde_json::from_slice(bytes).map_err(corrupt),
        other => Err(format!("it has format version {other}, and this release reads version {VERSION}")),
    }
}

#[cfg(test)]
mod tests;
