# One apply: check the change and make its passwords and volumes, write the spec, wait until the surplus nodes are empty,
# run the job, wait until all is stable. A destroy runs it backwards, and leaves the volumes and the passwords.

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

  is_steered   = try(tobool(var.job_variables.steer), true)
  is_ephemeral = try(tobool(var.job_variables.ephemeral), false) && try(var.job_variables.volume, "") == ""
  is_insecure  = try(tobool(var.job_variables.insecure), false)

  # A shard with no replica has only its disk to carry its keys through an update, unless it has a volume.
  needs_its_disk = var.replica_count < var.primary_count && local.is_ephemeral

  job_defaults = merge(
    local.needs_its_disk ? { sticky_disk = true } : {},
    local.is_ephemeral ? {} : { volume = var.cluster },
    local.is_insecure ? {} : { secrets = ["redis_conf", "redis_password"] },
  )

  # Nomad takes a string as it stands, and reads anything else as an expression.
  job_variables = {
    for name, value in merge(local.job_defaults, var.job_variables, { cluster = var.cluster, count = local.count }) :
    name => try(tostring(value), jsonencode(value))
  }

  # The backup job runs where and as the cluster's does, unless it is told otherwise.
  shared_names = [
    "cluster", "namespace", "datacenters", "driver", "attache_command", "attache_url", "attache_checksum",
    "attache_image", "consul_addr", "tls_server_name",
  ]
  backup_secrets = [for item in try(jsondecode(local.job_variables.secrets), []) : item if item != "redis_conf"]
  backup_own = var.backup == null ? {} : merge(
    try(var.job_variables.secrets_from, "nomad") == "nomad" ? { secrets = jsonencode(local.backup_secrets) } : {},
    { for name, value in var.backup : name => try(tostring(value), jsonencode(value)) },
  )
  backup_variables = var.backup == null ? null : merge(
    { for name, value in local.job_variables : name => value if contains(local.shared_names, name) },
    local.backup_own,
  )

  # `attache up` has the backup job's variables under a prefix.
  prepared = merge(
    { for name, value in local.job_variables : name => value if !contains(["cluster", "count"], name) },
    { for name, value in local.backup_own : "backup_${name}" => value if !contains(local.shared_names, name) },
  )
}

# Refuses a change that would lose keys or lock clients out, before anything else has changed. The passwords that it
# makes go straight to Nomad, and so are in no state.
resource "terraform_data" "prepared" {
  triggers_replace = [var.cluster, local.count, local.prepared, filesha256(local.job_file)]

  # An argument list, so that no shell reads the values.
  provisioner "local-exec" {
    environment = merge(local.wait_environment, { NOMAD_NAMESPACE = "" })
    interpreter = concat(
      ["attache", "up", "--prepare", "--primaries=${var.primary_count}", "--replicas=${var.replica_count}"],
      ["--timeout=${var.timeout}"], [for name, value in local.prepared : "--var=${name}=${value}"],
    )
    command = "--cluster=${var.cluster}"
  }
}

# The keys that the agents write. Left behind, their record would make a later cluster of this name report lost data.
resource "terraform_data" "agent_keys" {
  triggers_replace = "${local.prefix}/attache/"

  # A steered job gets its first replicas before it is submitted again. If that turned the default for sticky_disk off,
  # Nomad would replace a primary while its replica was still syncing.
  lifecycle {
    precondition {
      condition     = !(local.needs_its_disk && local.is_steered && !can(var.job_variables.sticky_disk))
      error_message = "With steer and fewer replicas than primaries, set job_variables.sticky_disk, or leave out ephemeral. Turn sticky_disk off only in an apply after the one that adds the replicas."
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

  depends_on = [terraform_data.prepared]
}

resource "consul_keys" "settings" {
  count = var.redis_settings == null ? 0 : 1

  key {
    path   = "${local.prefix}/settings"
    value  = yamlencode(var.redis_settings)
    delete = true
  }

  lifecycle {
    replace_triggered_by = [terraform_data.agent_keys]
  }

  depends_on = [terraform_data.prepared]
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

  depends_on = [terraform_data.prepared, terraform_data.drained, consul_keys.settings]
}

# Apart from the job's own resource, which a failed deployment would taint or leave saved as done. If this one fails,
# the next apply only waits again.
resource "terraform_data" "converged" {
  triggers_replace = concat([terraform_data.drained.id, module.job.submission], var.redis_settings == null ? [] : [jsonencode(var.redis_settings)])

  depends_on = [consul_keys.settings]

  provisioner "local-exec" {
    environment = { NOMAD_NAMESPACE = lookup(local.job_variables, "namespace", "default") }
    interpreter = ["sh", "${path.module}/await-deployment.sh"]
    command     = var.cluster
  }

  provisioner "local-exec" {
    environment = local.wait_environment
    command     = "attache wait --cluster ${var.cluster} --for converged --stable ${var.stability_window} --fail-on-lapse --timeout ${var.timeout}"
  }
}
