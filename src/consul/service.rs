//! Consul's service catalog, where the Go tool's nodes are to be found.

use reqwest::Method;
use serde::Deserialize;

use super::client::Request;
use super::{Client, Error};
use crate::model::Address;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Instance {
    address: String,
    service_address: String,
    service_port: u16,
}

impl Client {
    /// The address of every instance of a service, healthy or not.
    pub async fn service_addresses(&self, service: &str) -> Result<Vec<Address>, Error> {
        let request = Request::new(Method::GET, format!("catalog/service/{service}"));
        // A hidden node could be the one that shows that a cluster exists.
        let reply = self.send(&format!("the service {service}"), request).await?.complete()?;
        let instances: Option<Vec<Instance>> = reply.json()?;
        let address = |instance: Instance| {
            let host = if instance.service_address.is_empty() { instance.address } else { instance.service_address };
            format!("{host}:{}", instance.service_port).parse().ok()
        };
        Ok(instances.into_iter().flatten().filter_map(address).collect())
    }
}
