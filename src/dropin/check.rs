//! `attache-check`: one route, which asks the node each time and needs no Consul.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::any;
use clap::Parser;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::flags::{self, RedisFlags};
use crate::cli::run_to_exit;
use crate::model::Address;
use crate::redis::{self, Connection, Connector};
use crate::{http, logging};

/// Serves /clusterinfo/state/ok for one Redis node, with the flags of the Go attache. A flag takes one dash or two.
#[derive(Debug, Parser)]
#[command(name = "attache-check", version, args_override_self = true)]
struct Args {
    /// Where to serve HTTP
    #[arg(long, value_name = "HOST:PORT", value_parser = flags::listen_address)]
    check_serv_addr: Address,
    /// How long requests that are under way may delay the exit
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    shutdown_grace: Duration,
    #[command(flatten)]
    redis: RedisFlags,
}

/// The whole of `attache-check`.
pub fn check_main() -> ExitCode {
    let args = flags::parse();
    logging::init(logging::Format::Text, tracing::Level::INFO);
    run_to_exit(serve(args))
}

struct Node {
    connector: Connector,
    address: Address,
    /// Kept between checks, to spare the node a TLS handshake for each.
    idle: Mutex<Option<Connection>>,
    /// Each request that is under way holds a receiver.
    requests: watch::Sender<()>,
}

impl Node {
    async fn cluster_state(&self) -> Result<String, redis::Error> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = idle().take().filter(|connection| !connection.is_closed());
        let connection = match kept {
            Some(connection) => connection,
            None => self.connector.connect(&self.address).await?,
        };
        let state = connection.cluster_state().await?;
        *idle() = Some(connection);
        Ok(state)
    }
}

async fn serve(Args { check_serv_addr: address, shutdown_grace, redis }: Args) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let listener = TcpListener::bind((address.host.as_str(), address.port)).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}, the -check-serv-addr"))?;
    let node = Arc::new(Node {
        connector: Connector::new(redis.settings(), crate::redis::Caller::Unnamed),
        address: redis.redis_node_addr,
        idle: Mutex::default(),
        requests: watch::Sender::new(()),
    });
    let router = Router::new().route("/clusterinfo/state/ok", any(state_ok)).with_state(node.clone());
    tokio::spawn(http::serve_router(listener, router));
    tracing::info!("listening on {address}");
    tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    _ = tokio::time::timeout(shutdown_grace, node.requests.closed()).await;
    Ok(())
}

async fn state_ok(State(node): State<Arc<Node>>) -> (StatusCode, String) {
    let _under_way = node.requests.subscribe();
    match node.cluster_state().await {
        Ok(state) if state == "ok" => (StatusCode::OK, state),
        Ok(state) => (StatusCode::SERVICE_UNAVAILABLE, state),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
    }
}
