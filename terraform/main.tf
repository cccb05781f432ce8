# One apply: write the spec, wait until the surplus nodes are empty, set the job's count, wait until all is stable.
# Only this order makes a shrink safe. A destroy runs it backwards.

locals {
  prefix   = "service/${var.cluster}"
  count    = var.primary_count + var.replica_count
  job_file = "${path.module}/../nomad/redis.nomad.hcl"

  spec = yamlencode(merge(
    { primary-count = var.primary_count, replica-count = var.replica_count },
    var.on_data_loss == "wait" ? {} : { on-data-loss = var.on_data_loss },
    var.max_keys_per_second == null ? {} : { max-keys-per-second = var.max_keys_per_second },
    var.when_full == "wait" ? {} : { when-full = var.when_full },
    var.balance == "slots" ? {} : { balance = var.balance },
    var.when_unlike == "wait" ? {} : { when-unlike = var.when_unlike },
    coalesce(var.host_timeout, "off") == "off" ? {} : { host-timeout = var.host_timeout },
  ))

  # The waits must read the Consul that the provider writes to, which only the CONSUL_* variables name.
  wait_environment = { ATTACHE_CONSUL_ADDR = "", ATTACHE_CONSUL_DATACENTER = "" }

  # A shard with no replica has only its disk to carry its keys through an update, unless it has a volume.
  needs_its_disk = var.replica_count < var.primary_count && try(var.job_variables.volume, "") == ""
  job_defaults   = local.needs_its_disk ? { sticky_disk = true } : {}

  is_steered = try(tobool(var.job_variables.steer), false)

  # Nomad takes a string as it stands, and reads anything else as an expression.
  job_variables = {
    for name, value in merge(local.job_defaults, var.job_variables, { cluster = var.cluster, count = local.count }) :
    name => try(tostring(value), jsonencode(value))
  }

  # The backup job runs where and as the cluster's does, unless it is told otherwise.
  shared_names = ["cluster", "namespace", "datacenters", "driver", "attache_command", "attache_image", "consul_addr"]
  backup_variables = var.backup == null ? null : merge(
    { for name, value in local.job_variables : name => value if contains(local.shared_names, name) },
    { for name, value in var.backup : name => try(tostring(value), jsonencode(value)) },
  )
}

# The keys that the agents write. Left behind, their record would make a later cluster of this name report lost data.
resource "terraform_data" "agent_keys" {
  triggers_replace = "${local.prefix}/attache/"

  # A steered job gets its first replicas before it is submitted again. If that turned the default for sticky_disk off,
  # Nomad would replace a primary while its replica was still syncing.
  lifecycle {
    precondition {
      condition     = !(local.needs_its_disk && local.is_steered && !can(var.job_variables.sticky_disk))
      error_message = "With steer and fewer replicas than primaries, set job_variables.sticky_disk or job_variables.volume. Turn sticky_disk off only in an apply after the one that adds the replicas."
    }
  }

  provisioner "local-exec" {
    when        = destroy
    interpreter = ["sh", "${path.module}/remove-agent-keys.sh"]
    command     = self.triggers_replace
  }
}

resource "consul_keys" "spec" {
  key {
    path   = "${local.prefix}/scaling"
    value  = local.spec
    delete = true
  }

  lifecycle {
    replace_triggered_by = [terraform_data.agent_keys]
  }
}

resource "terraform_data" "drained" {
  triggers_replace = local.spec

  provisioner "local-exec" {
    environment = local.wait_environment
    command     = "attache wait --cluster ${var.cluster} --for drained --timeout ${var.timeout}"
  }

  # On every write of the key, also one that only undoes a change made by hand.
  lifecycle {
    replace_triggered_by = [consul_keys.spec]
  }
}

module "job" {
  source = "./modules/job"

  name      = var.cluster
  file      = local.job_file
  variables = local.job_variables

  backup_file      = "${path.module}/../nomad/backup.nomad.hcl"
  backup_variables = local.backup_variables

  depends_on = [terraform_data.drained]
}

# Apart from the job's own resource, which a failed deployment would taint or leave saved as done. If this one fails,
# the next apply only waits again.
resource "terraform_data" "converged" {
  triggers_replace = [terraform_data.drained.id, module.job.submission]

  provisioner "local-exec" {
    environment = { JOB_NAMESPACE = lookup(local.job_variables, "namespace", module.job.default_namespace) }
    interpreter = ["sh", "${path.module}/await-deployment.sh"]
    command     = var.cluster
  }

  provisioner "local-exec" {
    environment = local.wait_environment
    command     = "attache wait --cluster ${var.cluster} --for converged --stable ${var.stability_window} --fail-on-lapse --timeout ${var.timeout}"
  }
}
