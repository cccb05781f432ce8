//! What can be wrong with a `scaling` document.

/// Why a document is not a spec.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    #[error("the document has {0} bytes, over the limit of 64 KiB")]
    TooLarge(usize),
    #[error(
        "the document is nested over 32 deep, or has over 10,000 values or 1 MiB of text with its aliases written out"
    )]
    TooComplex,
    #[error("the document is not UTF-8 text")]
    NotText,
    #[error("the document is not YAML: {0}")]
    NotYaml(String),
    #[error("the document is not a set of \"name: value\" lines")]
    NotMapping,
    #[error("{written:?} is not a setting; did you mean {meant:?}?")]
    Misspelt { written: String, meant: &'static str },
    #[error("{0:?} is missing")]
    Missing(&'static str),
    #[error("{setting:?} is {value}, but must be {expected}")]
    BadValue { setting: &'static str, value: String, expected: &'static str },
    #[error("\"primary-count\" is 0, but must be at least 1")]
    NoPrimaries,
    #[error("the counts add up to {0} nodes, over the limit of 1000")]
    TooManyNodes(usize),
}

/// The start of a text that an error repeats.
pub fn clip(text: &str, most: usize) -> String {
    text.chars().take(most).collect()
}
