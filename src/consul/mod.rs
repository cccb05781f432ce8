//! The only place that knows Consul: the HTTP client, sessions, and attache's keys.

mod acl;
mod client;
mod error;
mod fenced;
mod kv;
mod large_status;
mod retry;
mod service;
mod session;
mod store;
mod stored;

pub use acl::Grant;
pub use client::{Client, Settings, Token};
pub use error::Error;
pub use kv::{Entry, Listing};
pub use large_status::StoredStatus;
pub use retry::{Retry, RetryPolicy};
pub use session::Session;
pub use store::{Contents, Key, Store, Stored};
