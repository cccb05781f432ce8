//! TLS, passwords and least rights.

mod mismatched_peers;
mod tls_and_acls;
