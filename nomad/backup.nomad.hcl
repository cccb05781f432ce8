# Backs a cluster up on a schedule. docs/backup.md explains the variables.

# The cluster to back up. The job is named <cluster>-backup.
variable "cluster" { default = "redis" }

# s3://BUCKET/PREFIX, or a folder that every client shares. With docker, a folder must be under /backups, on `volume`.
variable "to" { type = string }

# How many backups to keep.
variable "keep" { default = 7 }

# When to take them, in UTC.
variable "cron" { default = "0 3 * * *" }

# These are as in redis.nomad.hcl.
variable "namespace" { default = "" }
variable "attache_command" { default = "attache" }
variable "attache_url" { default = "" }
variable "attache_checksum" { default = "" }
variable "attache_image" { default = "attache:0.1.0" }
variable "consul_addr" { default = "http://127.0.0.1:8500" }
variable "tls_server_name" { default = "" }

variable "datacenters" {
  type    = list(string)
  default = ["*"]
}

variable "driver" {
  type    = string
  default = "raw_exec"

  validation {
    condition     = var.driver == "raw_exec" || var.driver == "docker"
    error_message = "The driver must be raw_exec or docker."
  }
}

# A host volume. The job runs only on clients that have it, and docker mounts it at /backups.
variable "volume" { default = "" }

# About 80 MB, and 1 MB for each shard.
variable "memory_mb" { default = 256 }

# Further AWS_* and ATTACHE_* settings, such as AWS_REGION and AWS_ENDPOINT_URL. Secrets belong in `secrets`.
variable "env" {
  type    = map(string)
  default = {}
}

# The items of the Nomad variable nomad/jobs/<cluster>-backup. With redis_password it logs in as the user `backup`.
variable "secrets" {
  type    = list(string)
  default = []

  validation {
    condition = length([for item in var.secrets : item if !contains([
      "redis_password", "redis_ca", "redis_cert", "redis_key",
      "consul_token", "consul_ca", "consul_cert", "consul_key",
      "aws_access_key_id", "aws_secret_access_key",
    ], item)]) == 0
    error_message = "The items are redis_{password,ca,cert,key}, consul_{token,ca,cert,key}, aws_access_key_id and aws_secret_access_key."
  }
}

locals {
  name    = "${var.cluster}-backup"
  docker  = var.driver == "docker"
  volumes = var.volume == "" ? [] : ["backups"]
  path    = "nomad/jobs/${local.name}"
  files   = [for item in sort(var.secrets) : item if substr(item, 0, 4) != "aws_"]
  aws     = [for item in sort(var.secrets) : item if substr(item, 0, 4) == "aws_"]

  downloads  = var.attache_url != "" && !local.docker
  is_archive = regex_replace(var.attache_url, "\\.(tar\\.(gz|xz|bz2|zst)|tgz|zip)(\\?.*)?$", "") != var.attache_url

  env = merge(
    { ATTACHE_CLUSTER = var.cluster, ATTACHE_CONSUL_ADDR = var.consul_addr },
    # Parts wait there for a slow store, and the agent's image has no /tmp.
    { TMPDIR = "$${NOMAD_ALLOC_DIR}/tmp" },
    { ATTACHE_TO = var.to, ATTACHE_KEEP = "${var.keep}" },
    { for item in local.files : "ATTACHE_${upper(item)}_FILE" => "$${NOMAD_SECRETS_DIR}/attache_${item}" },
    { for item in local.files : "ATTACHE_REDIS_USERNAME" => "backup" if item == "redis_password" },
    { for item in local.files : "ATTACHE_REDIS_TLS_SERVER_NAME" => var.tls_server_name if item == "redis_ca" },
    var.env,
  )
}

job "backup" {
  id          = local.name
  name        = local.name
  type        = "batch"
  namespace   = var.namespace == "" ? null : var.namespace
  datacenters = var.datacenters

  periodic {
    crons            = [var.cron]
    prohibit_overlap = true
  }

  group "backup" {
    # The command outlasts a failover by itself. These are for a store or a Consul that is away for some minutes.
    restart {
      attempts = 2
      delay    = "5m"
      interval = "24h"
      mode     = "fail"
    }

    dynamic "volume" {
      for_each = local.volumes
      labels   = [volume.value]
      content {
        type   = "host"
        source = var.volume
      }
    }

    task "backup" {
      driver = var.driver
      env    = local.env

      dynamic "config" {
        for_each = local.docker ? [] : [1]
        content {
          command = local.downloads ? "$${NOMAD_TASK_DIR}/attache" : var.attache_command
          args    = ["backup"]
        }
      }

      dynamic "config" {
        for_each = local.docker ? [1] : []
        content {
          image        = var.attache_image
          network_mode = "host"
          args         = ["backup"]
        }
      }

      dynamic "artifact" {
        for_each = local.downloads ? [1] : []
        content {
          source      = var.attache_url
          destination = local.is_archive ? "local" : "local/attache"
          mode        = local.is_archive ? "dir" : "file"

          options {
            checksum = var.attache_checksum
          }
        }
      }

      dynamic "volume_mount" {
        for_each = local.docker ? local.volumes : []
        content {
          volume      = volume_mount.value
          destination = "/backups"
        }
      }

      dynamic "template" {
        for_each = local.files
        content {
          destination = "secrets/attache_${template.value}"
          change_mode = "noop"
          data        = format("{{ with nomadVar %q }}{{ .%s }}{{ end }}", local.path, template.value)
        }
      }

      dynamic "template" {
        for_each = local.aws
        content {
          destination = "secrets/${template.value}.env"
          change_mode = "noop"
          env         = true
          data = format(
            "{{ with nomadVar %q }}%s={{ .%s.Value | trimSpace | toJSON }}{{ end }}",
            local.path, upper(template.value), template.value,
          )
        }
      }

      # Time to remove what it has written, if it is stopped.
      kill_signal  = "SIGTERM"
      kill_timeout = "10s"

      resources {
        cpu    = 500
        memory = var.memory_mb
      }
    }
  }
}
