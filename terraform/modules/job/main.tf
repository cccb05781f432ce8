# Submits the job through the Nomad provider. The comments describe nomad/resource_job.go in its source.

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

  # A first deployment that failed while the provider waited would taint the job, and the next apply would stop it. A
  # later one would be saved as done.
  detach = true

  # Otherwise a stopped job is no change.
  rerun_if_dead = true

  hcl2 {
    vars = var.variables
  }

  lifecycle {
    replace_triggered_by = [terraform_data.name]
  }
}

resource "terraform_data" "submission" {
  lifecycle {
    replace_triggered_by = [nomad_job.this]
  }

  depends_on = [nomad_job.this]
}

resource "nomad_job" "backup" {
  count = var.backup_variables == null ? 0 : 1

  jobspec       = file(var.backup_file)
  rerun_if_dead = true

  hcl2 {
    vars = var.backup_variables
  }

  lifecycle {
    replace_triggered_by = [terraform_data.name]
  }
}
