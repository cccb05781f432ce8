//! An agent's read-only HTTP routes: health, status, metrics and the page.

mod health;
mod overview;
mod page;
mod server;

use std::sync::Arc;

use axum::extract::State as With;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::middleware::map_response;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use serde::Serialize;
pub use server::serve_router;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub use self::overview::OverviewCache;
use crate::clock;
use crate::metrics::Metrics;
use crate::model::{AgentStatus, Status};
use crate::report::Report;

/// What the routes answer from.
pub struct State {
    pub agent: watch::Receiver<AgentStatus>,
    /// The cluster's status, for as long as this agent leads.
    pub led: watch::Receiver<Option<Arc<Status>>>,
    pub metrics: Metrics,
    /// Read only for `/status` and the page.
    pub overviews: OverviewCache,
}

/// Serves the routes until the future is dropped.
pub async fn serve(listener: TcpListener, state: State) {
    let asset = |kind, text: &'static str| get(async move || ([(CONTENT_TYPE, kind)], text));
    let health = health::routes(state.agent.clone());
    let router = Router::new()
        .route("/", get(front_page))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page/page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page/page.js")))
        .route("/status", get(status))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(state))
        .merge(health)
        .layer(map_response(with_headers));
    serve_router(listener, router).await;
}

async fn with_headers(response: Response) -> impl IntoResponse {
    let policy = "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src data:";
    ([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (CONTENT_SECURITY_POLICY, policy)], response)
}

async fn front_page(With(state): With<Arc<State>>) -> Html<String> {
    let overview = state.overviews.read().await;
    let report = state.first_hand().or(overview.earlier).map(Ok).unwrap_or(overview.report);
    let agent = state.agent.borrow().clone();
    Html(page::render(&agent, &report, &overview.history).into_string())
}

async fn status(With(state): With<Arc<State>>) -> impl IntoResponse {
    #[derive(Serialize)]
    struct Document {
        #[serde(flatten)]
        agent: AgentStatus,
        cluster_status: Option<Report>,
    }
    let cluster_status = match state.first_hand() {
        Some(report) => Some(report),
        None => state.overviews.read().await.report.ok(),
    };
    Json(Document { agent: state.agent.borrow().clone(), cluster_status })
}

async fn metrics(With(state): With<Arc<State>>) -> impl IntoResponse {
    let State { agent, led, metrics, .. } = &*state;
    let led = led.borrow().clone();
    ([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], metrics.expose(&agent.borrow(), led.as_deref()))
}

impl State {
    fn first_hand(&self) -> Option<Report> {
        let status = self.led.borrow().clone()?;
        Some(Report::first_hand(status, clock::now()))
    }
}
