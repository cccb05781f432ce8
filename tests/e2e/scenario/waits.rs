//! Waits with a short patience, or with a check that must hold meanwhile.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use lab::throughout;
use lab::wait::PATIENCE;

/// Well past the lab's grace period.
pub const A_WHILE: Duration = Duration::from_secs(4);

/// For what takes a few seconds if it happens at all.
pub const SOON: Duration = Duration::from_secs(30);

/// Waits for `goal`, for no longer than [`SOON`].
pub async fn soon<T>(what: &str, goal: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(SOON, goal).await.with_context(|| format!("waited {SOON:?} for {what}"))?
}

/// Waits for `goal`, and fails as soon as `check` does.
pub async fn meanwhile<T>(
    goal: impl Future<Output = Result<T>>,
    what: &str,
    check: impl AsyncFnMut() -> Result<()>,
) -> Result<T> {
    tokio::select! {
        reached = goal => reached,
        held = throughout(2 * PATIENCE, what, check) => held.and_then(|()| bail!("the wait never ended")),
    }
}
