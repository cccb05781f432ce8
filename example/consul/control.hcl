# What attache-control needs besides agent.hcl, with the dest service "cache" and the await service "cache-await".

# -lock-kv-path
key "service/attache/leader" {
  policy = "write"
}

service "cache" {
  policy = "read"
}

service "cache-await" {
  policy = "read"
}

# Consul hides the instances of a service on nodes that the token cannot read.
node_prefix "" {
  policy = "read"
}
