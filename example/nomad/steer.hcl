# What the agents need to steer their job. `attache up` applies it. By hand, name the job's namespace here and in:
#
#   nomad acl policy apply -namespace default -job cache -group node -task attache attache-cache steer.hcl
#
# Nomad grants these for a whole namespace, so give the job one of its own.

namespace "default" {
  capabilities = [
    "read-job",           # the count, the allocations, the deployment, and why an allocation is pending
    "scale-job",          # the count follows the spec
    "alloc-lifecycle",    # a replica moves to an emptier host
    "host-volume-create", # a new allocation, or one that must change hosts, gets a volume; Nomad 1.10 and later
    "host-volume-delete", # the volume that it has left goes
  ]
}

# Which hosts take allocations, and where a volume lies.
node {
  policy = "read"
}
