# Every operator command, for the cluster "cache". Terraform's destroy also needs to write service/cache/attache/.

key_prefix "service/cache/" {
  policy = "list"
}

# scale
key "service/cache/scaling" {
  policy = "write"
}

# config
key "service/cache/settings" {
  policy = "write"
}

# up. It needs more only to make the agents' token, and `down --delete-data` to remove their keys.
key "service/cache/job" {
  policy = "write"
}

# pause, resume
key "service/cache/attache/paused" {
  policy = "write"
}

# failover, recover
key "service/cache/attache/request" {
  policy = "write"
}

# `wait --for drained` counts the service's nodes, so as not to take a cluster whose keys are lost for a new one.
service "cache" {
  policy = "read"
}

node_prefix "" {
  policy = "read"
}
