# A Redis Cluster: `count` allocations, each one Redis and its attache agent. Every variant comes from this one file.
# `attache up` carries a copy of it, makes its passwords and volumes, and runs it. docs/deploying.md has the variables.

# Names the job, its Consul services and its keys under service/<cluster>/.
variable "cluster" { default = "redis" }

# primary-count plus replica-count. Without `steer`, lower it only after `attache wait --for drained`.
variable "count" { type = number }

# Let the leader keep the count at the spec's total, make the volumes, and even the hosts out. With ACLs, it needs
# example/nomad/steer.hcl.
variable "steer" { default = true }

# Let anyone in who can reach a node. Where there is a secret redis_conf, that decides, and `attache up` edits it to match.
variable "insecure" { default = false }

# Do without volumes. A stop of the job then loses every key.
variable "ephemeral" { default = false }

# By default Nomad's own choice: NOMAD_NAMESPACE with the `nomad` command, and otherwise "default".
variable "namespace" { default = "" }

# Any new value replaces the allocations one at a time. Use it in place of `nomad job restart`, which waits for nothing.
variable "revision" { default = "" }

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

# Redis 7 or later, or Valkey. With docker, redis_command is looked up in the image and attache_command is not used.
variable "redis_command" { default = "redis-server" }
variable "attache_command" { default = "attache" }

# With raw_exec, have each client download the agent, in place of attache_command: the program itself, or an archive
# that has it at the top. The checksum is that of the download, as in sha256:HEX.
variable "attache_url" { default = "" }
variable "attache_checksum" { default = "" }

# With docker. The agent's image is built from the Dockerfile.
variable "redis_image" { default = "redis:8.4" }
variable "attache_image" { default = "attache:0.1.0" }

# Consul as an allocation reaches it.
# If every client is on loopback, `attache up` sets this to its own address for Consul.
variable "consul_addr" { default = "http://127.0.0.1:8500" }

# Takes the place of the constraint that Nomad adds to a group with services.
variable "min_consul_version" { default = "1.8.0" }

# The key in a client's meta that names its zone.
variable "zone_meta" { default = "zone" }

# Refuse, rather than avoid, two allocations on one client.
variable "distinct_hosts" { default = false }

# maxmemory is 60 % of the task's memory: the rest is for forks and replication buffers.
variable "redis_memory_mb" { default = 512 }
variable "redis_cpu" { default = 500 }
variable "disk_mb" { default = 1024 }

# Any agent may come to lead, and the leader of over 500 nodes needs more.
variable "agent_memory_mb" { default = 128 }

# Hand each allocation's disk to its replacement. Only a shard with neither a replica nor a volume needs that, and it has
# a price: an allocation cannot be moved to another client, and its replacement waits for a silent client's disk.
variable "sticky_disk" { default = false }

# Keep allocation N's data on the volume named <volume>[N], where it outlives the job.
variable "volume" { default = "" }

# raw_exec cannot mount a volume, so Redis uses the folder <volume_dir>/N. By default that is /srv/<volume>/N if it
# exists, and otherwise, with `steer`, wherever Nomad says that the volume lies.
variable "volume_dir" { default = "" }

# With docker, start Redis by a script, which gives the volume to the image's user and holds a stop back for the
# handover. Turn it off for an image that has no shell.
variable "volume_chown" { default = true }

variable "volume_type" {
  type    = string
  default = "host"

  validation {
    condition     = var.volume_type == "host" || var.volume_type == "csi"
    error_message = "The volume type must be host or csi."
  }
}

# Redis's port on every client, with the cluster bus 10,000 above it. A client then takes only one allocation.
variable "port" {
  type    = number
  default = 0

  validation {
    condition     = var.port >= 0 && var.port <= 55535
    error_message = "The port must be at most 55535, since the cluster bus listens 10,000 above it."
  }
}

# Fixed ports for several allocations on a client: these three digits, and then the index, as in 6370 to 6379 and 63710
# to 63799. Nomad can join two numbers here but not add them. Not used with `port` or `connect`.
variable "port_prefix" {
  type    = number
  default = 0

  validation {
    condition     = var.port_prefix == 0 || (var.port_prefix >= 103 && var.port_prefix <= 654)
    error_message = "The port prefix must be from 103 to 654."
  }
}

# How long a silent client's allocations may come back and go on. Empty for Nomad 1.7, which has no `disconnect` block.
# "auto" is 12h, or 5m on volumes that attache makes.
variable "lost_after" { default = "auto" }

# Lines for the end of redis.conf.
variable "redis_config" {
  type    = list(string)
  default = []
}

# Further ATTACHE_* settings.
variable "agent_env" {
  type    = map(string)
  default = {}
}

# The items at secrets_path. Each becomes a file, and turns on the setting that reads it.
variable "secrets" {
  type    = list(string)
  default = []

  validation {
    condition = length([for item in var.secrets : item if !contains([
      "redis_conf", "redis_password", "redis_ca", "redis_cert", "redis_key",
      "consul_token", "consul_ca", "consul_cert", "consul_key",
    ], item)]) == 0
    error_message = "The items are redis_{conf,password,ca,cert,key} and consul_{token,ca,cert,key}."
  }

  validation {
    condition = contains([0, 3], length([
      for item in ["redis_ca", "redis_cert", "redis_key"] : item if contains(var.secrets, item)
    ]))
    error_message = "TLS to Redis needs all of redis_ca, redis_cert and redis_key."
  }
}

# Under TLS: the name in the nodes' certificate, if it does not have their addresses; and Redis's tls-auth-clients.
variable "tls_server_name" { default = "" }
# `attache up --tls` makes it "optional".
variable "tls_auth_clients" { default = "yes" }

variable "secrets_from" {
  type    = string
  default = "nomad"

  validation {
    condition     = var.secrets_from == "nomad" || var.secrets_from == "vault"
    error_message = "Secrets come from nomad or vault."
  }
}

# By default nomad/jobs/<cluster> in Nomad. In Vault (KV version 2) it is secret/data/<namespace>/<cluster>, which the
# policy of `nomad setup vault` allows, or secret/data/<cluster> while `namespace` is not set.
variable "secrets_path" { default = "" }

# With docker and Vault: the clients' alloc_dir. Without it, an edit of the secret takes up to 5 minutes to arrive.
variable "alloc_dir" { default = "" }

# The role to log in to Vault with, and Vault Enterprise's namespace. By default those of Nomad's configuration.
variable "vault_role" { default = "" }
variable "vault_namespace" { default = "" }

# Have Nomad get the agent's Consul token by workload identity. The item consul_token wins over it.
variable "consul_identity" { default = false }

# Put the agent's HTTP port in the Consul service mesh, and expose only its checks and metrics.
variable "connect" { default = false }

# Also register <cluster>-primary and <cluster>-replica. Every node fails the check of one of the two.
variable "role_services" { default = false }

# The time for a handover. The client's max_kill_timeout must be at least 5 s more.
variable "stop_seconds" { default = 25 }

# The time a new allocation has to join and sync, and how long it must then stay ready before an update goes on.
variable "ready_minutes" { default = 15 }
variable "min_healthy_time" { default = "10s" }

locals {
  docker       = var.driver == "docker"
  network_mode = var.connect ? "" : "host"
  volumes      = var.volume == "" ? [] : ["data"]
  vault        = var.secrets_from == "vault" && length(var.secrets) > 0
  tls          = contains(var.secrets, "redis_ca")
  roles        = var.role_services ? ["primary", "replica"] : []

  # A port by index is not one of Nomad's, so it has no label and no variables. The bus's label gives the address.
  by_index      = var.port_prefix != 0 && var.port == 0 && !var.connect
  indexed_port  = "${var.port_prefix}$${NOMAD_ALLOC_INDEX}"
  redis_addr    = local.by_index ? "$${NOMAD_HOST_IP_bus}:${local.indexed_port}" : "$${NOMAD_HOST_ADDR_redis}"
  service_port  = local.by_index ? local.indexed_port : "redis"
  service_ip    = local.by_index ? "$${NOMAD_HOST_IP_bus}" : ""
  port_template = local.by_index ? "print `${var.port_prefix}` (env `NOMAD_ALLOC_INDEX`)" : "env `NOMAD_HOST_PORT_redis`"
  static_ports  = var.port == 0 ? {} : { redis = var.port, bus = var.port + 10000 }

  # A variable's validation cannot look at another, so a function that fails says these.
  refusals = compact([
    var.insecure || contains(var.secrets, "redis_conf") ? "" : "This job would let anyone in. Run it with `attache up`, which makes its passwords, or set insecure=true.",
    var.ephemeral || var.volume != "" ? "" : "This job would lose every key when it is stopped. Run it with `attache up`, which makes its volumes, or set ephemeral=true.",
    var.attache_url == "" || var.attache_checksum != "" ? "" : "attache_url needs attache_checksum, as in sha256:HEX.",
  ])
  count = length(local.refusals) == 0 ? var.count : parseint(join(" ", local.refusals), 10)

  volume_dir   = var.volume_dir == "" ? "/srv/${var.volume}" : var.volume_dir
  links_volume = var.volume != "" && !local.docker && var.steer && var.volume_dir == ""
  data_dir = (var.volume == "" ? "{{ env `NOMAD_ALLOC_DIR` }}/data"
    : local.docker ? "/data"
    : local.links_volume ? "{{ env `NOMAD_ALLOC_DIR` }}/volume" : "${local.volume_dir}/{{ env `NOMAD_ALLOC_INDEX` }}"
  )

  # Nomad tries just once to replace a silent client's allocation, after the reschedule delay, and then not before
  # lost_after (updateByReschedulable in its scheduler/reconciler/filters.go). The leader needs 10 s to have a volume ready.
  moves_volumes    = var.volume == var.cluster && var.volume_type == "host" && var.steer && var.volume_dir == ""
  reschedule_delay = local.moves_volumes ? "20s" : "5s"
  lost_after       = var.lost_after != "auto" ? var.lost_after : local.moves_volumes ? "5m" : "12h"

  has_script = !local.docker || var.volume_chown
  redis_command = concat(
    local.has_script ? [local.docker ? "sh" : "/bin/sh", "$${NOMAD_TASK_DIR}/start.sh"] : [],
    [var.redis_command, "$${NOMAD_TASK_DIR}/redis.conf"],
  )

  downloads  = var.attache_url != "" && !local.docker
  is_archive = regex_replace(var.attache_url, "\\.(tar\\.(gz|xz|bz2|zst)|tgz|zip)(\\?.*)?$", "") != var.attache_url

  # Envoy gives each exposed path a port of its own, and reaches the agent on a fixed one.
  mesh_port = 8080
  exposed = merge(
    { live = "/live", ready = "/ready", state = "/clusterinfo/state/ok", metrics = "/metrics" },
    { for role in local.roles : role => "/${role}" },
  )

  # Nomad's stock policy is command/asset/vault-wi-default-policy.hcl in its source.
  vault_path   = join("/", compact(["secret/data", var.namespace, var.cluster]))
  default_path = local.vault ? local.vault_path : "nomad/jobs/${var.cluster}"
  secrets_path = var.secrets_path == "" ? local.default_path : var.secrets_path

  # Nomad reads a secret again only after 5 minutes, or for another `version`, and Vault takes a negative one for the latest.
  # Each new clock file makes Nomad run the templates, and so write the next. The first `secret` waits until there is one.
  clocks = local.vault && (!local.docker || var.alloc_dir != "") ? ["secrets/clock"] : []
  clock = (local.docker
    ? "print `${var.alloc_dir}/` (env `NOMAD_ALLOC_ID`) `/` (env `NOMAD_TASK_NAME`) `/secrets/clock`"
    : "print (env `NOMAD_SECRETS_DIR`) `/clock`"
  )
  secret_template = (!local.vault ? "{{ with nomadVar %q }}{{ .%s.Value }}%s{{ end }}"
    : length(local.clocks) == 0 ? "{{ with secret %q }}{{ .Data.data.%s }}%s{{ end }}"
    : join("", [
      "{{ if secret %[1]q }}{{ with file (${local.clock}) }}",
      "{{ with secret (print %[1]q `?version=-` (parseInt . | divide 5000)) }}{{ .Data.data.%[2]s }}%[3]s{{ end }}",
      "{{ end }}{{ end }}",
    ])
  )

  # By this line the agents tell whether every node has an edit.
  endings = { redis_conf = "\n# revision {{ ${local.vault ? ".Data.metadata.version" : ".redis_conf.Metadata.ModifyIndex"} }}\n" }

  # Sorted, so that a change of order alone replaces no allocation.
  secrets       = sort(var.secrets)
  redis_items   = ["redis_conf", "redis_ca", "redis_cert", "redis_key"]
  redis_secrets = [for item in local.secrets : item if contains(local.redis_items, item)]
  agent_secrets = [for item in local.secrets : item if item != "redis_conf" || local.keeps_users]

  # An agent removes the users that its file lacks, so it gets none where redis.conf has users of its own.
  own_config  = lower(join("\n", var.redis_config))
  keeps_users = regex_replace(local.own_config, "(?m)^\\s*(user|requirepass|aclfile|include|(master|primary)(user|auth))\\s", "") == local.own_config

  # Nomad gives a workload's token as CONSUL_TOKEN from 1.7 on, and as secrets/consul_token, which only the client's user
  # can read. It writes that file at every start, so ours have a prefix (client/allocrunner/taskrunner/consul_hook.go).
  agent_files = merge(
    var.consul_identity ? { consul_token = "{{ env `CONSUL_TOKEN` }}" } : {},
    { for item in local.agent_secrets : item => format(local.secret_template, local.secrets_path, item, lookup(local.endings, item, "")) },
  )

  agent_env = merge(
    {
      ATTACHE_CLUSTER        = var.cluster
      ATTACHE_CONSUL_ADDR    = var.consul_addr
      ATTACHE_REDIS_ADDR     = var.connect ? "127.0.0.1:$${NOMAD_PORT_redis}" : local.redis_addr
      ATTACHE_ADVERTISE_ADDR = local.redis_addr
      ATTACHE_LISTEN         = var.connect ? "127.0.0.1:${local.mesh_port}" : "$${NOMAD_HOST_ADDR_http}"
      ATTACHE_HOST           = "$${node.unique.name}"
      ATTACHE_STOP_TIMEOUT   = "${var.stop_seconds}s"
      ATTACHE_DISK           = var.volume != "" ? "volume" : var.sticky_disk ? "sticky" : "ephemeral"
    },
    { ATTACHE_MIN_HEALTHY_TIME = var.min_healthy_time },
    local.has_script ? { ATTACHE_PRESENCE_FILE = "$${NOMAD_ALLOC_DIR}/tmp/attache" } : {},
    local.tls && var.tls_server_name != "" ? { ATTACHE_REDIS_TLS_SERVER_NAME = var.tls_server_name } : {},
    # With docker the volume is mounted for Redis alone, so that the agent cannot read the data.
    var.volume == "" ? { ATTACHE_DATA_DIR = "$${NOMAD_ALLOC_DIR}/data" } : {},
    var.volume != "" && !local.docker ? { ATTACHE_DATA_DIR = "${local.volume_dir}/$${NOMAD_ALLOC_INDEX}" } : {},
    local.links_volume ? { ATTACHE_DATA_DIR = "$${NOMAD_ALLOC_DIR}/volume", ATTACHE_LINK_VOLUME = "true" } : {},
    var.steer ? { ATTACHE_NOMAD_ADDR = "unix://$${NOMAD_SECRETS_DIR}/api.sock" } : {},
    { for item in keys(local.agent_files) : "ATTACHE_${upper(item == "redis_conf" ? "redis_users" : item)}_FILE" => "$${NOMAD_SECRETS_DIR}/attache_${item}" },
    { for item in local.agent_secrets : "ATTACHE_REDIS_USERNAME" => "attache" if item == "redis_password" },
    { for item in local.agent_secrets : "ATTACHE_REDIS_CONFIG_USER" => "attache-config" if item == "redis_conf" },
    var.agent_env,
  )
}

job "redis" {
  id          = var.cluster
  name        = var.cluster
  namespace   = var.namespace == "" ? null : var.namespace
  datacenters = var.datacenters

  group "node" {
    # Nothing else may depend on the counts: a change inside a task would replace every allocation.
    count = local.count

    meta {
      revision = var.revision
    }

    constraint {
      attribute = "${attr.consul.version}"
      operator  = "semver"
      value     = ">= ${var.min_consul_version}"
    }

    dynamic "constraint" {
      for_each = var.distinct_hosts ? [1] : []
      content {
        operator = "distinct_hosts"
        value    = "true"
      }
    }

    # The leader dials every node at its announced address, its own too. A bridge allows that only in hairpin mode
    # (bridge_network_hairpin_mode on the client; client/fingerprint/bridge_linux.go in Nomad's source).
    dynamic "constraint" {
      for_each = var.connect ? [1] : []
      content {
        attribute = "${attr.nomad.bridge.hairpin_mode}"
        value     = "true"
      }
    }

    spread {
      attribute = "${node.unique.id}"
      weight    = 100
    }

    spread {
      attribute = format("$${meta.%s}", var.zone_meta)
      weight    = 50
    }

    # No canary, which would double an index, and no revert, which could stop a new shard that already has slots.
    update {
      max_parallel      = 1
      health_check      = "checks"
      min_healthy_time  = var.min_healthy_time
      healthy_deadline  = "${var.ready_minutes}m"
      progress_deadline = "${var.ready_minutes + 5}m"
    }

    # A drain counts an allocation that has missed its deadline as a healthy one, and stops the next (handleTaskGroup in
    # Nomad's nomad/drainer/watch_jobs.go). So this deadline is one that nobody waits for.
    migrate {
      max_parallel     = 1
      health_check     = "checks"
      min_healthy_time = var.min_healthy_time
      healthy_deadline = "720h"
    }

    # By default a replacement waits 30 s, and then ever longer.
    reschedule {
      delay          = local.reschedule_delay
      delay_function = "exponential"
      max_delay      = "1m"
      unlimited      = true
    }

    # A silent client's allocations are replaced at once. Without this block it would kill them when it returns, though
    # they may have served all along, or hold a shard's only copy. On attache's volumes there is a replacement only if the
    # leader has found the original not to be needed, and has made it a volume.
    dynamic "disconnect" {
      for_each = compact([local.lost_after])
      content {
        lost_after = disconnect.value
        replace    = true
        reconcile  = local.moves_volumes ? "keep_replacement" : "keep_original"
      }
    }

    ephemeral_disk {
      size    = var.disk_mb
      sticky  = var.sticky_disk
      migrate = var.sticky_disk
    }

    dynamic "volume" {
      for_each = local.volumes
      labels   = [volume.value]
      content {
        type            = var.volume_type
        source          = var.volume
        per_alloc       = true
        access_mode     = var.volume_type == "csi" ? "single-node-writer" : ""
        attachment_mode = var.volume_type == "csi" ? "file-system" : ""
      }
    }

    network {
      mode = var.connect ? "bridge" : "host"

      dynamic "port" {
        for_each = concat(local.by_index ? ["bus"] : ["redis", "bus"], var.connect ? keys(local.exposed) : ["http"])
        labels   = [port.value]
        content {
          static = lookup(local.static_ports, port.value, 0)
        }
      }
    }

    # Clients find nodes here. Only /ready may gate a deployment: this check also fails for other shards' faults.
    service {
      name    = var.cluster
      address = local.service_ip
      port    = local.service_port

      check {
        name      = "cluster state"
        type      = "http"
        port      = var.connect ? "state" : "http"
        path      = "/clusterinfo/state/ok"
        interval  = "2s"
        timeout   = "2s"
        on_update = "ignore"
      }
    }

    dynamic "service" {
      for_each = local.roles
      iterator = role
      content {
        name    = "${var.cluster}-${role.value}"
        address = local.service_ip
        port    = local.service_port

        check {
          name      = role.value
          type      = "http"
          port      = var.connect ? role.value : "http"
          path      = "/${role.value}"
          interval  = "2s"
          timeout   = "2s"
          on_update = "ignore"
        }
      }
    }

    service {
      name = "${var.cluster}-agent"
      port = var.connect ? "${local.mesh_port}" : "http"
      tags = ["attache"]

      # A change of `insecure` must be one of the job, or Nomad would keep the earlier variables. Here it restarts nothing.
      meta {
        cluster      = var.cluster
        insecure     = var.insecure
        metrics_addr = var.connect ? "${NOMAD_HOST_ADDR_metrics}" : "${NOMAD_HOST_ADDR_http}"
      }

      check {
        name     = "ready"
        type     = "http"
        port     = var.connect ? "ready" : "http"
        path     = "/ready"
        interval = "2s"
        timeout  = "2s"
      }

      check {
        name      = "live"
        type      = "http"
        port      = var.connect ? "live" : "http"
        path      = "/live"
        interval  = "10s"
        timeout   = "2s"
        on_update = "ignore"
      }

      dynamic "connect" {
        for_each = var.connect ? [1] : []
        content {
          sidecar_service {
            proxy {
              expose {
                dynamic "path" {
                  for_each = local.exposed
                  content {
                    path            = path.value
                    protocol        = "http"
                    local_path_port = local.mesh_port
                    listener_port   = path.key
                  }
                }
              }
            }
          }
        }
      }
    }

    task "redis" {
      driver = var.driver

      # Starts before the agent and stops after it, so that the agent can hand the role over.
      lifecycle {
        hook    = "prestart"
        sidecar = true
      }

      dynamic "config" {
        for_each = local.docker ? [] : [1]
        content {
          command = local.redis_command[0]
          args    = slice(local.redis_command, 1, length(local.redis_command))
        }
      }

      dynamic "config" {
        for_each = local.docker ? [1] : []
        content {
          image        = var.redis_image
          network_mode = local.network_mode
          command      = local.redis_command[0]
          args         = slice(local.redis_command, 1, length(local.redis_command))
        }
      }

      # Redis's parent. The agent must not be that, or its crash would take Redis down.
      template {
        destination = "local/start.sh"
        change_mode = "noop"
        data        = <<-SH
          # Runs a test every tenth of a second until it fails. Succeeds if that happens within $1 seconds.
          outlast() {
            tenths=$(($1 * 10)) && shift
            while "$@"; do
              [ $((tenths -= 1)) -ge 0 ] || return 1
              sleep 0.1
            done
          }
          server=$1 && shift
          trap exit TERM INT

          %{if local.links_volume}
          link=$NOMAD_ALLOC_DIR/volume folder="${local.volume_dir}/$NOMAD_ALLOC_INDEX"
          [ -L "$link" ] || [ ! -d "$folder" ] || ln -sn "$folder" "$link"
          if ! outlast 60 test ! -L "$link"; then
            echo "The agent has not linked $link to the volume. See its log, and that it is not of an older release." >&2
            exit 1
          fi
          %{endif}

          %{if var.volume != ""}
          # Nomad may start an allocation while the last on this volume is still stopping. Redis's own lock is lost when
          # it first rewrites nodes.conf. Redis inherits this one, and so holds it to its end.
          exec 9>>"${local.data_dir}/attache.lock"
          is_taken() { flock -n 9; [ $? = 1 ]; }
          if ! outlast ${2 * var.stop_seconds + 60} is_taken || ! flock -n 9; then
            echo "The volume cannot be locked. End the other Redis that uses it, or install flock." >&2
            exit 1
          fi
          %{endif}

          %{if local.docker}
          # The official images drop root's rights only for their server's own name, and take /data over only if they
          # know every file there, so not with ext4's lost+found (docker-entrypoint.sh in each).
          for user in redis valkey; do
            if [ "$(id -u)" = 0 ] && id $user >/dev/null 2>&1; then
              ${var.volume == "" ? "" : "chown $user /data"}
              case /$server in */redis-server | */valkey-server) server=$user-server ;; esac
            fi
          done
          set -- $(command -v docker-entrypoint.sh) "$server" "$@"
          %{else}
          set -- "$(command -v "$server" || echo "$server")" "$@"
          %{endif}

          stopping=
          trap stopping=yes TERM INT
          "$@" &
          pid=$!
          [ -n "$stopping" ] || wait $pid
          status=$?
          [ -n "$stopping" ] || exit $status

          # A restart signals both tasks at once. The agent's file is empty until it has heard, and gone when it has
          # handed over.
          trap '' TERM INT
          agent=$NOMAD_ALLOC_DIR/tmp/attache
          outlast 2 test -e "$agent" -a ! -s "$agent"
          outlast ${var.stop_seconds} test -s "$agent"
          kill $pid
          wait $pid
        SH
      }

      # A disk keeps nodes.conf but not the ports, so Redis announces them at every start, by cluster-announce-*.
      template {
        destination = "local/redis.conf"
        change_mode = "noop"
        data        = <<-CONF
          {{- $port := ${local.port_template} }}{{ $bus := env "NOMAD_HOST_PORT_bus" }}
          {{- $ip := env "NOMAD_HOST_IP_bus" }}{{ $secrets := env "NOMAD_SECRETS_DIR" -}}
          bind ${var.connect ? "0.0.0.0" : "{{ $ip }}"}
          protected-mode no
          %{if local.tls}
          port 0
          tls-port {{ $port }}
          cluster-announce-tls-port {{ $port }}
          tls-auth-clients ${var.tls_auth_clients}
          tls-cluster yes
          tls-replication yes
          tls-ca-cert-file "{{ $secrets }}/redis_ca"
          tls-cert-file "{{ $secrets }}/redis_cert"
          tls-key-file "{{ $secrets }}/redis_key"
          %{else}
          port {{ $port }}
          cluster-announce-port {{ $port }}
          %{endif}
          cluster-enabled yes
          cluster-port {{ $bus }}
          cluster-announce-ip {{ $ip }}
          cluster-announce-bus-port {{ $bus }}
          cluster-node-timeout 5000
          cluster-allow-replica-migration no
          cluster-require-full-coverage no
          repl-diskless-sync-delay 0
          dir "${local.data_dir}"
          appendonly yes
          maxmemory ${floor(var.redis_memory_mb * 0.6)}mb
          %{if contains(var.secrets, "redis_conf")}include "{{ $secrets }}/redis_conf"%{endif}
          ${join("\n", var.redis_config)}
        CONF
      }

      # No secret restarts a task: Nomad would restart every allocation in the same moment. By default it would also wait
      # 5 s before it writes an edit.
      dynamic "template" {
        for_each = local.redis_secrets
        content {
          destination = "secrets/${template.value}"
          change_mode = "noop"
          data        = format(local.secret_template, local.secrets_path, template.value, lookup(local.endings, template.value, ""))

          wait {
            min = "1s"
            max = "1s"
          }
        }
      }

      dynamic "template" {
        for_each = local.clocks
        content {
          destination = template.value
          change_mode = "noop"
          data        = "{{ timestamp `150405.000` | replaceAll `.` `` }}"

          wait {
            min = "5s"
            max = "5s"
          }
        }
      }

      dynamic "vault" {
        for_each = local.vault ? [1] : []
        content {
          role        = var.vault_role
          namespace   = var.vault_namespace
          change_mode = "noop"
          env         = false
        }
      }

      # With raw_exec, the group's claim on the volume only ties the allocation to the client that has it.
      dynamic "volume_mount" {
        for_each = local.docker ? local.volumes : []
        content {
          volume      = volume_mount.value
          destination = "/data"
        }
      }

      # The delay keeps a crashed primary down until its replica has taken over.
      restart {
        delay    = "10s"
        attempts = 5
        interval = "10m"
        mode     = "fail"
      }

      kill_signal  = "SIGTERM"
      kill_timeout = "${max(var.stop_seconds + 5, 30)}s"

      resources {
        cpu    = var.redis_cpu
        memory = var.redis_memory_mb
      }
    }

    task "attache" {
      driver = var.driver
      env    = local.agent_env

      dynamic "config" {
        for_each = local.docker ? [] : [1]
        content {
          command = local.downloads ? "$${NOMAD_TASK_DIR}/attache" : var.attache_command
          args    = ["agent"]
        }
      }

      dynamic "config" {
        for_each = local.docker ? [1] : []
        content {
          image        = var.attache_image
          network_mode = local.network_mode
          args         = ["agent"]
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

      # In `env`, a key that the client lacks would arrive as its own name, and put all such clients in one zone.
      template {
        destination = "local/zone.env"
        env         = true
        change_mode = "noop"
        data        = "{{ with env \"meta.${var.zone_meta}\" }}ATTACHE_ZONE={{ toJSON . }}{{ end }}\n"
      }

      dynamic "template" {
        for_each = local.agent_files
        content {
          destination = "secrets/attache_${template.key}"
          change_mode = "noop"
          data        = template.value

          wait {
            min = "1s"
            max = "1s"
          }
        }
      }

      dynamic "template" {
        for_each = local.clocks
        content {
          destination = template.value
          change_mode = "noop"
          data        = "{{ timestamp `150405.000` | replaceAll `.` `` }}"

          wait {
            min = "5s"
            max = "5s"
          }
        }
      }

      # The Task API wants a token even where ACLs are off.
      dynamic "identity" {
        for_each = var.steer ? [1] : []
        content {
          env = true
        }
      }

      # Only a task with this block is given an identity (handleConsulTask in Nomad's
      # nomad/job_endpoint_hook_implicit_identities.go).
      dynamic "consul" {
        for_each = var.consul_identity ? [1] : []
        content {}
      }

      dynamic "vault" {
        for_each = local.vault ? [1] : []
        content {
          role        = var.vault_role
          namespace   = var.vault_namespace
          change_mode = "noop"
          env         = false
        }
      }

      # Never `fail`: Nomad would stop Redis along with an agent that had failed for good.
      restart {
        delay    = "2s"
        attempts = 10
        interval = "1m"
        mode     = "delay"
      }

      kill_signal  = "SIGTERM"
      kill_timeout = "${var.stop_seconds + 5}s"

      resources {
        cpu    = 100
        memory = var.agent_memory_mb
      }
    }
  }
}
