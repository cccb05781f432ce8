# What every Nomad client that runs the job should add to its configuration.

client {
  # At least stop_seconds + 5. Nomad cuts a longer kill_timeout short without saying so.
  max_kill_timeout = "30s"

  # With connect = true, the leader must reach its own node through the host's port.
  bridge_network_hairpin_mode = true

  # By default a template gives up after 12 attempts, about five minutes, and Nomad then kills its task. An outage of
  # Vault or of Nomad's servers would so stop every node (client/config/config.go and
  # client/allocrunner/taskrunner/template/template.go in Nomad's source). Zero means no limit.
  template {
    vault_retry {
      attempts = 0
    }

    nomad_retry {
      attempts = 0
    }
  }
}
