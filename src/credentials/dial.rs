//! Lets an HTTP client expect one name in a certificate and dial another host.

use std::sync::Arc;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// Resolves the name that the certificate must have to the host that is to be dialled.
pub struct FixedHostResolver(String);

impl FixedHostResolver {
    pub fn host_of(address: &url::Url) -> Arc<Self> {
        Arc::new(Self(address.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned()))
    }
}

impl Resolve for FixedHostResolver {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}
