# Submits the job through the `nomad` command, where the provider cannot be had. It does not notice changes made by hand.
# Like the provider, it takes the namespace from the job's variable alone.

resource "terraform_data" "job" {
  triggers_replace = var.name
  input            = lookup(var.variables, "namespace", "")

  # A job that never got registered is no reason to fail a destroy. Nomad then offers to stop another whose name
  # starts the same, which the `n` declines.
  provisioner "local-exec" {
    when        = destroy
    environment = { JOB = self.triggers_replace, JOB_NAMESPACE = self.input == null ? "" : self.input }
    command     = <<-SH
      export NOMAD_NAMESPACE="$${JOB_NAMESPACE:-default}"
      said=$(echo n | nomad job stop -detach "$JOB" 2>&1) && exit
      echo "$said"
      echo "$said" | grep -q 'No job'
    SH
  }
}

resource "terraform_data" "run" {
  triggers_replace = [terraform_data.job.id, filesha256(var.file), var.variables]

  # An argument list, so that no shell reads the values.
  provisioner "local-exec" {
    environment = { NOMAD_NAMESPACE = "default" }
    interpreter = concat(["nomad", "job", "run", "-detach"], [for name, value in var.variables : "-var=${name}=${value}"])
    command     = var.file
  }
}

resource "terraform_data" "backup" {
  count = var.backup_variables == null ? 0 : 1

  triggers_replace = [filesha256(var.backup_file), var.backup_variables]
  input            = { job = "${var.name}-backup", namespace = lookup(var.backup_variables, "namespace", "") }

  provisioner "local-exec" {
    environment = { NOMAD_NAMESPACE = "default" }
    interpreter = concat(["nomad", "job", "run"], [for name, value in var.backup_variables : "-var=${name}=${value}"])
    command     = var.backup_file
  }

  # It is made again on any change, so a failure to stop it must not stand in the way.
  provisioner "local-exec" {
    when        = destroy
    on_failure  = continue
    environment = { JOB = self.input.job, JOB_NAMESPACE = self.input.namespace }
    command     = "export NOMAD_NAMESPACE=\"$${JOB_NAMESPACE:-default}\"; echo n | nomad job stop -detach \"$JOB\""
  }
}
