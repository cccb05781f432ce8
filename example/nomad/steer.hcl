# What the agents need to steer their job. Name the job's namespace here and in the command:
#
#   nomad acl policy apply -namespace default -job cache -group node -task attache attache-cache steer.hcl
#
# Nomad grants these for a whole namespace, so give the job one of its own.

namespace "default" {
  capabilities = [
    "read-job",        # the count, the allocations, the deployment, and why an allocation is pending
    "scale-job",       # the count follows the spec
    "alloc-lifecycle", # a replica moves to an emptier host
  ]
}

# Which hosts take allocations.
node {
  policy = "read"
}
