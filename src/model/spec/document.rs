//! The documents that an operator writes, as YAML, within limits that keep any document from hurting an agent.

use indexmap::IndexMap;
use serde_json::Value;
use serde_saphyr::{Error, NonFiniteFloatPolicy};

use super::error::{SpecError, clip};

pub const MAX_BYTES: usize = 64 * 1024;
const MAX_DEPTH: usize = 32;
/// An alias counts as all that it stands for.
const MAX_VALUES: usize = 10_000;
const MAX_EXPANDED_BYTES: usize = 1024 * 1024;

/// The document's top-level keys, in their order.
pub type Settings = IndexMap<String, Value>;

pub fn read(bytes: &[u8]) -> Result<Settings, SpecError> {
    if bytes.len() > MAX_BYTES {
        return Err(SpecError::TooLarge(bytes.len()));
    }
    let text = str::from_utf8(bytes).map_err(|_| SpecError::NotText)?;
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            flow_nesting_limit: MAX_DEPTH + 1,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_EXPANDED_BYTES,
            max_recorded_anchor_events: 4 * MAX_VALUES,
            max_recorded_anchor_bytes: 4 * MAX_EXPANDED_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        strict_booleans: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options::<Option<Settings>>(text, options).map(Option::unwrap_or_default).map_err(cause)
}

pub fn write(settings: &Settings) -> Result<String, SpecError> {
    serde_saphyr::to_string(settings).map_err(|error| SpecError::NotYaml(error.to_string()))
}

fn cause(error: Error) -> SpecError {
    let words = error.to_string();
    match error.original_error() {
        _ if error.budget_breach().is_some() || words.contains("recursion limit") => SpecError::TooComplex,
        Error::Unexpected { .. } => SpecError::NotMapping,
        _ => SpecError::NotYaml(clip(&words, 200)),
    }
}
