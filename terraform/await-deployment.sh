#!/bin/sh
# Waits until Nomad has deployed the latest version of the job $1, and fails if that deployment has. The job's own
# deadlines end one that is stuck.
set -eu
job=${1:?Usage: $0 JOB}

idle=0
while [ "$idle" -lt 60 ]; do
    # Nomad calls a version stable once its deployment has succeeded, and remembers that for longer than the deployment.
    latest=$(nomad job inspect -t '{{ .Stable }} {{ .Version }}' "$job")
    [ "${latest% *}" = false ] || exit 0
    newest_first="{{ range . }}{{ if eq .JobVersion ${latest#* } }}{{ .Status }} {{ end }}{{ end }}"
    statuses=$(nomad job deployments -t "$newest_first" "$job")
    case ${statuses%% *} in
    failed) break ;;
    '' | cancelled | successful) idle=$((idle + 1)) ;;
    *) idle=0 ;;
    esac
    sleep 1
done

echo "The deployment of $job has not succeeded. Find the cause with \`nomad job status $job\` and mend it." >&2
echo "Then change job_variables.revision, so that Nomad tries again." >&2
exit 1
