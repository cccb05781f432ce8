//! Each port of the model is an IP address of its own, as under a bridge network.

use crate::model::Address;

/// A server's place in the network. Unlike its ID and its port, it never changes.
pub type At = usize;

/// Stands for a server's address.
pub type Port = usize;

pub const CLIENT_PORT: u16 = 6379;

pub fn address(port: Port) -> Address {
    Address { host: format!("10.0.{}.{}", port / 256, port % 256), port: CLIENT_PORT }
}

pub fn port_of(address: &Address) -> Port {
    let [.., high, low] = address.host.parse::<std::net::Ipv4Addr>().unwrap().octets();
    usize::from(high) * 256 + usize::from(low)
}
