# Every operator command, and Terraform, for the cluster "cache".

key_prefix "service/cache/" {
  policy = "list"
}

# scale
key "service/cache/scaling" {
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
