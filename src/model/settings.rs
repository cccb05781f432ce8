//! The `settings` document: Redis's own settings, which the agents keep on every node.

mod catalog;
mod error;
mod value;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::catalog::Tunable;
pub use self::error::SettingsError;
pub use self::value::memory_in_bytes;
use super::spec::document;

/// Each setting's name, and its value as `CONFIG SET` takes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RedisSettings(pub BTreeMap<String, String>);

/// The document as the leader last read it.
#[derive(Clone, Debug, Default)]
pub struct SettingsDocument {
    pub key: String,
    /// Its `ModifyIndex`.
    pub index: u64,
    /// `None` if the key does not exist.
    pub settings: Option<Result<RedisSettings, SettingsError>>,
}

/// One change of the document. A setting with no value is taken out.
pub type SettingChange = (String, Option<String>);

impl RedisSettings {
    pub fn parse(bytes: &[u8]) -> Result<Self, SettingsError> {
        Self::edited(bytes, &[])
    }

    /// What the document says after these changes. They may replace or take out a line that is wrong.
    pub fn edited(bytes: &[u8], changes: &[SettingChange]) -> Result<Self, SettingsError> {
        let mut lines: Vec<_> = document::read(bytes)?.into_iter().collect();
        for (name, value) in changes {
            lines.retain(|(other, _)| !catalog::is_same(name, other));
            lines.extend(value.as_deref().map(|value| (name.clone(), Value::from(value))));
        }
        let mut settings = BTreeMap::<String, String>::new();
        for (name, value) in lines {
            let tunable = Tunable::named(&name)?;
            if settings.keys().any(|other| catalog::is_same(other, &name)) {
                return Err(SettingsError::Twice(tunable.name));
            }
            settings.insert(tunable.name.to_owned(), value::read(tunable, &value)?);
        }
        Ok(Self(settings))
    }

    /// The changes that `NAME VALUE…` asks for. A value of several words, as `save` has, ends at the next name.
    pub fn changes_in(words: &[String]) -> Result<Vec<SettingChange>, SettingsError> {
        let (mut changes, mut rest) = (Vec::new(), words);
        while let Some((name, values)) = rest.split_first() {
            let tunable = Tunable::named(name)?;
            let is_more = |word: &&String| tunable.has_several_words() && value::is_part_of_a_list(word);
            let length = 1 + values.iter().skip(1).take_while(is_more).count();
            let (value, more) = values.split_at_checked(length).ok_or(SettingsError::NoValue(tunable.name))?;
            let value = value::read(tunable, &value.join(" ").into())?;
            changes.push((tunable.name.to_owned(), Some(value)));
            rest = more;
        }
        Ok(changes)
    }

    /// Those that a document could have given.
    pub fn allowed(&self) -> Self {
        let is_allowed = |(name, value): &(String, String)| {
            Tunable::named(name).is_ok_and(|tunable| value::read(tunable, &value.as_str().into()).as_ref() == Ok(value))
        };
        Self(self.0.clone().into_iter().filter(is_allowed).collect())
    }

    /// A document that says just this.
    pub fn document(&self) -> Result<String, SettingsError> {
        Ok(document::write(&self.0.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect())?)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests;
