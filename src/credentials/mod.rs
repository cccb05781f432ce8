//! Passwords, tokens and certificates, read from their files at each use so that rotation needs no restart.

mod chain;
mod dial;
mod tls;
pub mod users;

use std::fmt;
use std::path::{Path, PathBuf};

pub use chain::Chain;
pub use dial::FixedHostResolver;
pub use tls::{Tls, TlsFiles, tls_cause, unused_tls};

/// A file that could not be used. It never quotes the contents.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct FileError {
    path: PathBuf,
    cause: String,
}

impl FileError {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// A password or token. It cannot be printed by accident.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Takes `text` without the line end or byte-order mark that editors and templates add.
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
    }

    /// 128 bits in hexadecimal, if the system gives random numbers.
    pub fn random() -> Option<Self> {
        let bytes: [u8; 16] = ring::rand::generate(&ring::rand::SystemRandom::new()).ok()?.expose();
        Some(Self(hex::encode(bytes)))
    }

    pub fn read(path: &Path) -> Result<Self, FileError> {
        std::fs::read_to_string(path).map(|text| Self::new(&text)).map_err(|error| FileError::new(path, error))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}
