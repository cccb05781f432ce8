# status, wait, plan, history and doctor, for the cluster "cache".

key_prefix "service/cache/" {
  policy = "list"
}
