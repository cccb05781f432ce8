//! Waiting on conditions. A check is an async closure that returns an error, saying why, for as long as it is unmet.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::time::{Instant, sleep, timeout_at};

/// How long a wait lasts before it fails. It is a guard against hangs, with room for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Repeats `check` until it passes, for at most [`PATIENCE`].
pub async fn eventually<T>(what: &str, check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    eventually_within(PATIENCE, what, check).await
}

/// Repeats `check` until it passes. After `limit` it fails with the last reason.
pub async fn eventually_within<T>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let mut reason = anyhow!("the check never returned");
    while start.elapsed() < limit {
        match timeout_at(start + limit, check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => reason = error,
            Err(_) => break,
        }
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(200))).await;
    }
    Err(reason.context(format!("waited {limit:?} for {what}")))
}

/// Repeats `check` for all of `span`, and fails as soon as it does. This is how a test shows that nothing happens.
pub async fn throughout(span: Duration, what: &str, mut check: impl AsyncFnMut() -> Result<()>) -> Result<()> {
    let start = Instant::now();
    loop {
        check().await.with_context(|| format!("expected that {what}, but after {:.1?}", start.elapsed()))?;
        if start.elapsed() >= span {
            return Ok(());
        }
        sleep(Duration::from_millis(200)).await;
    }
}
