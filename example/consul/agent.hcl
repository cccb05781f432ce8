# The agents of the cluster "cache". They read the spec and cannot write it.
# These policies work with enable_key_list_policy on or off.

key_prefix "service/cache/" {
  policy = "list"
}

key_prefix "service/cache/attache/" {
  policy = "write"
}

# A session belongs to the Consul node that it was made on. Narrow this to the names of your Nomad clients.
session_prefix "" {
  policy = "write"
}
