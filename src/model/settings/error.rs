//! What can be wrong with a `settings` document. The value of a setting that is refused by name is never repeated.

use crate::model::SpecError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingsError {
    #[error(transparent)]
    Document(#[from] SpecError),
    #[error("{0} is a secret, and Consul is no place for one; it belongs in the item redis_conf of the job's secret")]
    Secret(String),
    #[error("{0} names a path, which only the job may choose; it belongs in the job's variable redis_config")]
    Path(String),
    #[error(
        "{0} is the job's to set, since the cluster or its data depends on it; see the job's variable redis_config"
    )]
    OfTheJob(String),
    #[error("{0} changes only with a restart; it belongs in the job's variable redis_config")]
    NeedsRestart(String),
    #[error(
        "{written:?} is not a setting that attache changes; the nearest is {nearest}. Any other belongs in the job's variable redis_config"
    )]
    Unknown { written: String, nearest: &'static str },
    #[error("{0} is given twice")]
    Twice(&'static str),
    #[error("{0} has no value; write \"\" for an empty one")]
    NoValue(&'static str),
    #[error("{setting} is {value:?}, but must be {expected}")]
    BadValue { setting: &'static str, value: String, expected: String },
}
