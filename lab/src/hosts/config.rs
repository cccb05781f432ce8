//! The configuration of Consul and Nomad on the hosts. Timings are the defaults, as a user would have them.

use serde_json::{Value, json};

use crate::nomad::NO_CLOUD_PROBES;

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
        # By default, every task's executor reads the whole process table once a second.
        telemetry {{
          collection_interval = "1m"
        }}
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
          # Nothing enforces the job's reservations here, so claim enough for any count.
          cpu_total_compute = 100000
          memory_total_mb   = 100000
          # Keep the folders of stopped allocations, for their logs.
          gc_disk_usage_threshold  = 100
          gc_inode_usage_threshold = 100
          options = {{
            "driver.allowlist" = "raw_exec"
            {NO_CLOUD_PROBES}
          }}
          {volumes}
        }}
        plugin "raw_exec" {{
          config {{
            enabled = true
          }}
        }}
        "#
    );
    nomad(name, ip) + &client
}
