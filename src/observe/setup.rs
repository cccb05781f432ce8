//! Keeps what is known of a node's setup fresh, at a cost that stays small.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::model::Setup;
use crate::redis::{Connection, Connector, Vitals};

/// A right that was refused is tried again after this long.
const REFUSAL_STANDS: Duration = Duration::from_secs(600);
/// The libraries' code is read this often even if their size has not changed.
const CODE_STANDS: Duration = Duration::from_secs(30);

/// A node's setup, and when its parts were read.
#[derive(Clone)]
pub struct SetupReading {
    pub setup: Arc<Setup>,
    at: Instant,
    rights_at: Instant,
    code_at: Instant,
    library_bytes: u64,
    was_outside: bool,
}

/// Reads the setup again if it is older than `interval`, or if the vitals show a change. A failure leaves it as it was.
pub async fn refresh(
    last: &mut Option<SetupReading>,
    connector: &Connector,
    connection: &Connection,
    vitals: &Vitals,
    interval: Duration,
    is_outside: bool,
) {
    let (now, signs) = (Instant::now(), &vitals.signs);
    let has_same_libraries =
        |last: &&SetupReading| (last.setup.library_count, last.library_bytes) == (signs.libraries, signs.library_bytes);
    let same = last.as_ref().filter(has_same_libraries);
    if same.is_some_and(|last| now - last.at < interval && (last.was_outside || !is_outside)) {
        return;
    }
    let code = same.filter(|last| now - last.code_at < CODE_STANDS);
    let rights = last.as_ref().filter(|last| now - last.rights_at < REFUSAL_STANDS);
    let denied = rights.map(|last| last.setup.denied.clone()).unwrap_or_default();
    let libraries = code.and_then(|last| last.setup.libraries.clone());
    if let Ok(mut setup) = connection.setup(vitals, denied, libraries, is_outside).await {
        // A login that was asked for stands as long as a refusal, since the server counts each try as an error.
        if rights.is_none_or(|last| last.setup.is_open) {
            let before = last.as_ref().is_some_and(|last| last.setup.is_open);
            setup.is_open = connector.is_open(connection.address()).await.unwrap_or(before);
        }
        *last = Some(SetupReading {
            setup: Arc::new(setup),
            at: now,
            rights_at: rights.map_or(now, |last| last.rights_at),
            code_at: code.map_or(now, |last| last.code_at),
            library_bytes: signs.library_bytes,
            was_outside: is_outside,
        });
    }
}
