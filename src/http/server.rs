//! Accepts connections, with bounds on their number, size and time, so that no client can keep out a health check.

use std::collections::VecDeque;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

const MOST_CONNECTIONS: usize = 128;
const MOST_HEAD_BYTES: usize = 32 * 1024;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// Covers a client that does not read its answer.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(15);
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Serves `router` until the future is dropped, one request to a connection.
///
/// At the limit, the oldest connection makes way for the newest. Turning the newest away instead would let idle
/// clients hold every place.
pub async fn serve_router(listener: TcpListener, router: Router) {
    let mut tasks = JoinSet::new();
    let mut open = VecDeque::<AbortHandle>::new();
    loop {
        let accepted = listener.accept().await;
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        // A failure to accept is most often a lack of file descriptors, which the same remedy eases.
        if let Some(oldest) = (open.len() >= MOST_CONNECTIONS || accepted.is_err()).then(|| open.pop_front()).flatten()
        {
            oldest.abort();
        }
        match accepted {
            Ok((stream, _)) => open.push_back(tasks.spawn(answer(stream, router.clone()))),
            Err(error) => {
                tracing::debug!(%error, "cannot accept an HTTP connection");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
        // A request that has arrived is answered before a burst of connections behind it can push it out.
        tokio::task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, router: Router) {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MOST_HEAD_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    if let Ok(Err(error)) = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await {
        tracing::debug!(%error, "an HTTP connection failed");
    }
}
