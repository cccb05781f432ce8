//! The operator's wish, and the `scaling` document that holds it.

pub(super) mod document;
mod error;

use std::fmt;
use std::num::NonZeroU32;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::document::Settings;
pub use self::error::SpecError;
use self::error::clip;
use super::HostTimeout;

/// The most nodes that a spec may ask for, which is also Redis's advice.
pub const MAX_NODES: usize = 1_000;

const PRIMARIES: &str = "primary-count";
const REPLICAS: &str = "replica-count";
const ON_DATA_LOSS: &str = "on-data-loss";
const RATE: &str = "max-keys-per-second";
const BALANCE: &str = "balance";
const WHEN_FULL: &str = "when-full";
const WHEN_UNLIKE: &str = "when-unlike";
const HOST_TIMEOUT: &str = "host-timeout";

/// The desired counts, and how to get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    #[serde(deserialize_with = "stored_count::<1, _>")]
    pub primaries: usize,
    /// In total, not per primary.
    #[serde(deserialize_with = "stored_count::<0, _>")]
    pub replicas: usize,
    #[serde(default)]
    pub on_data_loss: OnDataLoss,
    /// Over all moves together.
    #[serde(default)]
    pub max_keys_per_second: Option<NonZeroU32>,
    #[serde(default)]
    pub when_full: WhenFull,
    #[serde(default)]
    pub when_unlike: WhenUnlike,
    #[serde(default)]
    pub balance: Balance,
    #[serde(default)]
    pub host_timeout: Option<HostTimeout>,
}

fn stored_count<'de, const LEAST: usize, D: serde::Deserializer<'de>>(source: D) -> Result<usize, D::Error> {
    let count = usize::deserialize(source)?;
    (LEAST..=MAX_NODES).contains(&count).then_some(count).ok_or_else(|| serde::de::Error::custom("count out of range"))
}

/// A spec that came back with a restore of Consul and is not obeyed, and the one that is kept instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RestoredSpec {
    /// The `ModifyIndex` of the doubted document. Any new write ends the doubt.
    pub index: u64,
    pub keep: Spec,
}

/// What to do when every copy of some slots is gone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnDataLoss {
    #[default]
    Wait,
    Recreate,
}

/// What the shards have equal shares of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Balance {
    #[default]
    Slots,
    Memory,
}

/// Whether a move may make its target evict keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenFull {
    #[default]
    Wait,
    Evict,
}

/// Whether a node that lacks a user or a module of the others may get slots, or be promoted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WhenUnlike {
    #[default]
    Wait,
    Proceed,
}

impl Spec {
    /// A spec of these counts, with every other setting at its default.
    pub fn new(primaries: usize, replicas: usize) -> Result<Self, SpecError> {
        match primaries.saturating_add(replicas) {
            _ if primaries == 0 => Err(SpecError::NoPrimaries),
            total if total > MAX_NODES => Err(SpecError::TooManyNodes(total)),
            _ => {
                let (on_data_loss, max_keys_per_second, when_full, when_unlike, balance, host_timeout) =
                    Default::default();
                Ok(Self {
                    primaries,
                    replicas,
                    on_data_loss,
                    max_keys_per_second,
                    when_full,
                    when_unlike,
                    balance,
                    host_timeout,
                })
            }
        }
    }

    /// Reads a `scaling` document. Keys that resemble none of ours are the operator's own, and are passed over.
    pub fn parse(bytes: &[u8]) -> Result<Self, SpecError> {
        Self::from_settings(&document::read(bytes)?)
    }

    /// The document `bytes` with new counts and its other keys kept, checked as an agent would read it.
    pub fn rewrite(bytes: &[u8], primaries: usize, replicas: usize) -> Result<String, SpecError> {
        let mut settings = document::read(bytes)?;
        settings.insert(PRIMARIES.into(), primaries.into());
        settings.insert(REPLICAS.into(), replicas.into());
        let text = document::write(&settings)?;
        Self::parse(text.as_bytes()).map(|_| text)
    }

    /// A document that says just this.
    pub fn document(&self) -> Result<String, SpecError> {
        let values = |spec: &Self| {
            [
                (PRIMARIES, json!(spec.primaries)),
                (REPLICAS, json!(spec.replicas)),
                (ON_DATA_LOSS, json!(spec.on_data_loss)),
                (RATE, json!(spec.max_keys_per_second)),
                (WHEN_FULL, json!(spec.when_full)),
                (WHEN_UNLIKE, json!(spec.when_unlike)),
                (BALANCE, json!(spec.balance)),
                (HOST_TIMEOUT, json!(spec.host_timeout)),
            ]
        };
        let defaults = values(&Self::new(self.primaries, self.replicas)?);
        let is_said = |setting: &(&str, Value)| defaults[..2].contains(setting) || !defaults.contains(setting);
        document::write(&values(self).into_iter().filter(is_said).map(|(name, value)| (name.into(), value)).collect())
    }

    pub fn total(&self) -> usize {
        self.primaries + self.replicas
    }

    /// How many copies every shard gets, its primary included. Uneven counts give some shards one more.
    pub fn copies(&self) -> usize {
        1 + self.replicas / self.primaries
    }

    /// The copies of the shards that get the most.
    pub fn most_copies(&self) -> usize {
        1 + self.replicas.div_ceil(self.primaries)
    }

    fn from_settings(settings: &Settings) -> Result<Self, SpecError> {
        settings.keys().map(String::as_str).try_for_each(check_spelling)?;
        let count =
            |setting: &'static str| whole_number(setting, settings.get(setting).ok_or(SpecError::Missing(setting))?);
        let optional = |setting: &str| settings.get(setting).filter(|value| !value.is_null());
        let mut spec = Self::new(count(PRIMARIES)? as usize, count(REPLICAS)? as usize)?;
        spec.on_data_loss = choice(settings, ON_DATA_LOSS, r#""wait" or "recreate""#)?;
        spec.when_full = choice(settings, WHEN_FULL, r#""wait" or "evict""#)?;
        spec.when_unlike = choice(settings, WHEN_UNLIKE, r#""wait" or "proceed""#)?;
        spec.balance = choice(settings, BALANCE, r#""slots" or "memory""#)?;
        if let Some(value) = optional(RATE) {
            spec.max_keys_per_second = NonZeroU32::new(whole_number(RATE, value)?);
        }
        if let Some(value) = optional(HOST_TIMEOUT) {
            spec.host_timeout = host_timeout(value)?;
        }
        Ok(spec)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let primaries = if self.primaries == 1 { "primary" } else { "primaries" };
        let replicas = if self.replicas == 1 { "replica" } else { "replicas" };
        write!(f, "{} {primaries}, {} {replicas}", self.primaries, self.replicas)
    }
}

/// Fails on a key that is likely a slip for one of ours. The short names allow for less, since they resemble more words.
fn check_spelling(written: &str) -> Result<(), SpecError> {
    // Each key, and how many letters a word may differ from it to pass for a misspelling.
    const KEYS: [(&str, usize); 8] = [
        (PRIMARIES, 3),
        (REPLICAS, 3),
        (ON_DATA_LOSS, 3),
        (RATE, 3),
        (WHEN_FULL, 1),
        (WHEN_UNLIKE, 1),
        (BALANCE, 1),
        (HOST_TIMEOUT, 1),
    ];
    if KEYS.iter().any(|(name, _)| *name == written) {
        return Ok(());
    }
    let letters = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
    let plain = letters(written);
    let lookalikes = [("primaries", PRIMARIES), ("replicas", REPLICAS)];
    let meant = KEYS
        .into_iter()
        .find(|(name, slips)| plain.len() < 32 && strsim::damerau_levenshtein(&plain, &letters(name)) <= *slips)
        .map(|(name, _)| name)
        .or_else(|| lookalikes.into_iter().find_map(|(word, name)| (plain == word).then_some(name)));
    meant.map_or(Ok(()), |meant| Err(SpecError::Misspelt { written: clip(written, 60), meant }))
}

/// A setting that is one of a few words, in any case.
fn choice<T: DeserializeOwned + Default>(
    settings: &Settings,
    setting: &'static str,
    expected: &'static str,
) -> Result<T, SpecError> {
    let Some(value) = settings.get(setting).filter(|value| !value.is_null()) else { return Ok(T::default()) };
    let word = value.as_str().map(|word| Value::from(word.trim().to_lowercase()));
    word.and_then(|word| T::deserialize(word).ok()).ok_or_else(|| bad_value(setting, value, expected))
}

/// A bare number is refused, since Redis counts such times in milliseconds and most people in seconds.
fn host_timeout(value: &Value) -> Result<Option<HostTimeout>, SpecError> {
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_lowercase());
    if ["off", "false", "no", "0", "0s", "0ms", ""].contains(&text.as_str()) {
        return Ok(None);
    }
    text.try_into().map(Some).map_err(|expected| bad_value(HOST_TIMEOUT, value, expected))
}

fn whole_number(setting: &'static str, value: &Value) -> Result<u32, SpecError> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse::<u32>().ok().map(f64::from));
    number
        .filter(|number| number.fract() == 0.0 && (0.0..=f64::from(u32::MAX)).contains(number))
        .map(|number| number as u32)
        .ok_or_else(|| bad_value(setting, value, "a whole number that is not negative"))
}

fn bad_value(setting: &'static str, value: &Value, expected: &'static str) -> SpecError {
    let value = match value {
        Value::Null => "empty".to_owned(),
        _ => clip(&serde_json::to_string(value).unwrap_or_default(), 60),
    };
    SpecError::BadValue { setting, value, expected }
}

#[cfg(test)]
mod tests;
