#!/bin/sh
# Deletes the prefix $1 from Consul once its agents have gone. Nomad reports a job stopped while its tasks still run,
# and a running agent would write its keys again.
set -eu
prefix=${1-}

case $prefix in
service/?*/attache/) ;;
*)
    echo "Usage: $0 service/CLUSTER/attache/" >&2
    exit 2
    ;;
esac

for _ in $(seq 300); do
    members=$(consul kv get -recurse "${prefix}members/")
    if [ -z "$members" ]; then
        exec consul kv delete -recurse "$prefix"
    fi
    sleep 1
done

echo "Agents are still listed under ${prefix}members/ after five minutes. Stop them, then destroy again." >&2
exit 1
