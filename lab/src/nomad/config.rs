//! The configuration of Nomad's server and client, which keeps both on loopback.

use anyhow::Result;

use crate::addr::Addr;
use crate::consul::{Consul, ConsulConfig};
use crate::pki::Identity;
use crate::ports;
use crate::vault::{AUDIENCE, Vault};

/// The name of the one client.
pub const HOST: &str = "lab-host";
/// The `zone` in that client's meta. Other clients have none, as on a new Nomad.
pub const ZONE: &str = "lab-zone";

/// A line for a client's `options`. These fingerprints would probe the cloud providers' metadata addresses.
pub(crate) const NO_CLOUD_PROBES: &str = r#""fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean""#;

/// Lines for a `client` block. Nothing enforces the job's reservations here, so it claims enough for any count; and it
/// keeps the folders of stopped allocations, for their logs.
pub(crate) const ROOMY: &str = "
    cpu_total_compute        = 100000
    memory_total_mb          = 100000
    gc_disk_usage_threshold  = 100
    gc_inode_usage_threshold = 100
";

pub(super) const ACLS: &str = "acl {\n enabled = true\n}\n";

/// By default, every task's executor reads the whole process table once a second.
pub(crate) const RARE_TELEMETRY: &str = r#"
    telemetry {
      collection_interval = "1m"
    }
"#;

pub(crate) const RAW_EXEC: &str = r#"
    plugin "raw_exec" {
      config {
        enabled = true
      }
    }
"#;

/// By default the driver removes images after use, and containers that another Nomad has started.
const DOCKER: &str = r#"
    plugin "docker" {
      config {
        gc {
          image = false
          dangling_containers {
            enabled = false
          }
        }
      }
    }
"#;

fn agent(name: &str, (http_port, rpc_port): (u16, u16), consul: &Addr, consul_access: &str) -> Result<String> {
    let serf_port = ports::one()?;
    Ok(format!(
        r#"
        name                 = "{name}"
        bind_addr            = "127.0.0.1"
        disable_update_check = true
        advertise {{
          http = "127.0.0.1"
          rpc  = "127.0.0.1"
          serf = "127.0.0.1"
        }}
        ports {{
          http = {http_port}
          rpc  = {rpc_port}
          serf = {serf_port}
        }}
        consul {{
          address          = "{consul}"
          auto_advertise   = false
          server_auto_join = false
          client_auto_join = false
          {consul_access}
        }}
        {RARE_TELEMETRY}
        "#
    ))
}

/// The server calls neither Consul nor Vault. It must know of a Vault to accept a job that uses one.
pub(super) fn server(http_port: u16, rpc_port: u16) -> Result<String> {
    let nowhere = Addr::loopback(ports::one()?);
    let server = format!(
        r#"
        server {{
          enabled          = true
          bootstrap_expect = 1
          # A busy machine must not pass for a lost client.
          heartbeat_grace = "10m"
        }}
        vault {{
          enabled = true
          address = "http://{nowhere}"
          default_identity {{
            aud = ["{AUDIENCE}"]
            ttl = "1h"
          }}
        }}
        "#
    );
    Ok(agent(HOST, (http_port, rpc_port), &nowhere, "")? + &server)
}

/// What a client adds for its tasks to log in to this Vault.
pub(super) fn vault(vault: &Vault) -> String {
    format!("vault {{\n enabled = true\n address = {:?}\n}}\n", vault.url())
}

/// The lines of the `consul` block with which Nomad gets in as the lab does.
fn consul_access(consul: &Consul) -> String {
    let ConsulConfig { tls, token, .. } = consul.config();
    let tls = tls.iter().map(|Identity { ca_file, cert_file, key_file }| {
        format!("ssl = true\nca_file = {ca_file:?}\ncert_file = {cert_file:?}\nkey_file = {key_file:?}\n")
    });
    tls.chain(token.iter().map(|token| format!("token = {token:?}\n"))).collect()
}

/// A client with this one driver and these `host_volume` blocks.
pub(super) fn client(name: &str, server_port: u16, consul: &Consul, driver: &str, volumes: &str) -> Result<String> {
    let plugin = if driver == "docker" { DOCKER } else { RAW_EXEC };
    let ports = ports::block()?;
    let (first, last) = (ports.start, ports.end - 1);
    let zone = if name == HOST { format!("zone = {ZONE:?}") } else { String::new() };
    let client = format!(
        r#"
        client {{
          enabled           = true
          servers           = ["127.0.0.1:{server_port}"]
          network_interface = "lo"
          min_dynamic_port  = {first}
          max_dynamic_port  = {last}
          {ROOMY}
          meta {{ {zone} }}
          options = {{
            "driver.allowlist" = "{driver}"
            {NO_CLOUD_PROBES}
          }}
          {volumes}
        }}
        {plugin}
        "#
    );
    Ok(agent(name, (ports::one()?, ports::one()?), consul.addr(), &consul_access(consul))? + &client)
}
