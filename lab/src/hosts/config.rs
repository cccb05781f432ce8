//! The configuration of Consul and Nomad on the hosts. Timings are the defaults, as a user would have them.

use serde_json::{Value, json};

use crate::nomad::config::{NO_CLOUD_PROBES, RARE_TELEMETRY, RAW_EXEC, ROOMY};

/// A Consul server or client agent that joins the servers at these addresses.
pub(super) fn consul(name: &str, ip: &str, servers: &[&str]) -> Value {
    let mut settings = json!({
        "node_name": name,
        "bind_addr": ip,
        "retry_join": servers,
        "retry_interval": "1s",
        "disable_update_check": true,
        "ports": { "serf_wan": -1, "dns": -1 },
    });
    if servers.contains(&ip) {
        settings["server"] = json!(true);
        settings["bootstrap_expect"] = json!(servers.len());
        settings["client_addr"] = json!(ip);
        // The default, 5, makes the first election take up to ten seconds.
        settings["performance"] = json!({ "raft_multiplier": 2 });
    }
    settings
}

fn nomad(name: &str, ip: &str) -> String {
    format!(
        r#"
        name                 = "{name}"
        bind_addr            = "{ip}"
        disable_update_check = true
        acl {{
          enabled = true
        }}
        consul {{
          auto_advertise   = false
          server_auto_join = false
          client_auto_join = false
        }}
        {RARE_TELEMETRY}
        "#
    )
}

pub(super) fn nomad_server(name: &str, ip: &str) -> String {
    nomad(name, ip) + "server {\n enabled = true\n bootstrap_expect = 1\n}\n"
}

/// A client with these `host_volume` blocks.
pub(super) fn nomad_client(name: &str, ip: &str, server: &str, volumes: &str) -> String {
    let client = format!(
        r#"
        client {{
          enabled           = true
          servers           = ["{server}"]
          network_interface = "eth0"
          {ROOMY}
          options = {{
            "driver.allowlist" = "raw_exec"
            {NO_CLOUD_PROBES}
          }}
          {volumes}
        }}
        {RAW_EXEC}
        "#
    );
    nomad(name, ip) + &client
}
