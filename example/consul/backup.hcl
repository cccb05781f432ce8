# backup and restore, for the cluster "cache". `recover --from` needs operator.hcl too.

key_prefix "service/cache/" {
  policy = "list"
}

# Keeps moves and planned failovers from starting.
key "service/cache/attache/hold" {
  policy = "write"
}

key "service/cache/attache/last-backup" {
  policy = "write"
}

# The periodic job can do without this one.
key "service/cache/attache/restore" {
  policy = "write"
}

# A session belongs to the Consul node that it was made on. Narrow this to the names of those that the commands use.
session_prefix "" {
  policy = "write"
}
