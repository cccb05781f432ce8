# Runs the job through the Nomad provider, and waits for its deployment.

terraform {
  required_providers {
    nomad = {
      source  = "registry.terraform.io/hashicorp/nomad"
      version = "2.5.2"
    }
  }
}

resource "terraform_data" "name" {
  triggers_replace = var.name
}

resource "nomad_job" "this" {
  jobspec = file(var.file)
  detach  = false

  hcl2 {
    vars = var.variables
  }

  # An update replaces one allocation at a time. The job's own deadlines end a deployment that is stuck.
  timeouts {
    create = "24h"
    update = "24h"
  }

  lifecycle {
    replace_triggered_by = [terraform_data.name]
  }
}
