//! What an agent serves: health checks, metrics and the page.

mod monitoring;
mod page;
mod routes;
