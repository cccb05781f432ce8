variable "cluster" {
  description = "Names the job, its services and its keys. Changing it stops the cluster and makes an empty one."
  type        = string
  default     = "redis"
  nullable    = false

  validation {
    condition     = can(regex("^[a-z0-9]([a-z0-9-]{0,53}[a-z0-9])?$", var.cluster))
    error_message = "cluster must be 1 to 55 lower-case letters, digits and inner dashes: it becomes a DNS label."
  }
}

variable "primary_count" {
  description = "The number of shards."
  type        = number
  default     = 3
  nullable    = false

  validation {
    condition     = var.primary_count >= 1 && floor(var.primary_count) == var.primary_count
    error_message = "primary_count must be a whole number, 1 or more."
  }
}

variable "replica_count" {
  description = "The number of replicas in all, not per primary."
  type        = number
  default     = 3
  nullable    = false

  validation {
    condition     = var.replica_count >= 0 && floor(var.replica_count) == var.replica_count
    error_message = "replica_count must be a whole number, 0 or more."
  }

  validation {
    condition     = var.primary_count + var.replica_count <= 1000
    error_message = "primary_count and replica_count may add up to 1000 at most."
  }
}

variable "on_data_loss" {
  description = "When every copy of a shard is gone: wait for an operator, or recreate the shard empty."
  type        = string
  default     = "wait"
  nullable    = false

  validation {
    condition     = contains(["wait", "recreate"], var.on_data_loss)
    error_message = "on_data_loss must be wait or recreate."
  }
}

variable "max_keys_per_second" {
  description = "A limit on the speed of slot moves, or null for none."
  type        = number
  default     = null

  validation {
    condition     = var.max_keys_per_second == null || can(regex("^[1-9][0-9]*$", var.max_keys_per_second))
    error_message = "max_keys_per_second must be a whole number, 1 or more, or null."
  }
}

variable "when_full" {
  description = "When moved keys would not fit their target: wait, or let it evict."
  type        = string
  default     = "wait"
  nullable    = false

  validation {
    condition     = contains(["wait", "evict"], var.when_full)
    error_message = "when_full must be wait or evict."
  }
}

variable "balance" {
  description = "What the shards have equal shares of: slots or memory."
  type        = string
  default     = "slots"
  nullable    = false

  validation {
    condition     = contains(["slots", "memory"], var.balance)
    error_message = "balance must be slots or memory."
  }
}

variable "when_unlike" {
  description = "When a node lacks a user or a module of the others: wait, or proceed to give it slots and the primary role."
  type        = string
  default     = "wait"
  nullable    = false

  validation {
    condition     = contains(["wait", "proceed"], var.when_unlike)
    error_message = "when_unlike must be wait or proceed."
  }
}

variable "host_timeout" {
  description = "How long a primary's host may be silent before its replica takes over, such as 1s. Null leaves that to Redis."
  type        = string
  default     = null

  validation {
    condition = var.host_timeout == null || var.host_timeout == "off" || try(
      abs(tonumber(regex("^([0-9]{1,5})ms$", var.host_timeout)[0]) - 30250) <= 29750,
      abs(tonumber(regex("^([0-9]{1,2}(?:\\.[0-9]{1,3})?)s$", var.host_timeout)[0]) - 30.25) <= 29.75,
      false,
    )
    error_message = "host_timeout must be from 500ms to 60s, written with one of those two units, or off."
  }
}

variable "redis_settings" {
  description = "Redis's settings, which change with no restart, such as { maxmemory-policy = \"allkeys-lru\" }. {} takes all back; null leaves them to `attache config`."
  type        = map(string)
  default     = null
}

variable "stability_window" {
  description = "How long the cluster must stay converged for an apply to succeed."
  type        = string
  default     = "30s"
  nullable    = false

  validation {
    condition     = can(regex("^[1-9][0-9]*[smh]$", var.stability_window))
    error_message = "stability_window must be a duration such as 30s or 2m."
  }
}

variable "timeout" {
  description = "The limit on each of the two waits: for the drain, and for convergence and its window."
  type        = string
  default     = "10m"
  nullable    = false

  validation {
    condition     = can(regex("^[1-9][0-9]*[smh]$", var.timeout))
    error_message = "timeout must be a duration such as 10m or 2h."
  }

  validation {
    condition = try(timecmp(
      timeadd("2000-01-01T00:00:00Z", var.timeout),
      timeadd("2000-01-01T00:00:00Z", var.stability_window),
    ) > 0, true)
    error_message = "timeout must be longer than stability_window."
  }
}

variable "job_variables" {
  description = "Variables of nomad/redis.nomad.hcl, other than cluster and count. Passwords and volumes are on unless insecure or ephemeral is set."
  type        = any
  default     = {}
  nullable    = false

  validation {
    condition     = try(length(setintersection(keys(var.job_variables), ["cluster", "count"])) == 0, false)
    error_message = "job_variables must be an object without cluster or count, which follow from the other variables."
  }
}

variable "backup" {
  description = "Variables of nomad/backup.nomad.hcl, such as { to = \"s3://backups/cache\" }, or null for no backups."
  type        = any
  default     = null

  validation {
    condition     = var.backup == null || try(var.backup.to != "" && !contains(keys(var.backup), "cluster"), false)
    error_message = "backup must be null, or an object with `to` and without cluster."
  }
}
