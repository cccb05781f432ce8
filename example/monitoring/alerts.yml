# Critical: clients are failing now. Warning: it can wait for the morning.
# Put the address at which you publish docs/ in front of each runbook_url.
groups:
  - name: attache
    rules:
      - alert: AttacheSlotsLost
        expr: max by (cluster) (attache_cluster_lost_slots) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} has no copy left of {{ $value }} slots"
          runbook_url: docs/runbook.md#attacheslotslost

      - alert: AttacheShardDown
        expr: |
          max by (cluster) (
            attache_conditions{reason=~"slots-unavailable|stale-primary|no-quorum|primary-down|cluster-down", severity="blocking"}
          ) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.cluster }} is not serving some of its slots"
          runbook_url: docs/runbook.md#attachesharddown

      - alert: AttacheWritesRefused
        expr: max by (cluster, reason) (attache_conditions{reason=~"cannot-persist|memory-full|min-replicas|writes-paused", severity="blocking"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A shard of {{ $labels.cluster }} takes no writes ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachewritesrefused

      - alert: AttacheClientsRefused
        expr: max by (cluster, reason) (attache_conditions{reason=~"clients-refused|node-busy", severity="blocking"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A node of {{ $labels.cluster }} turns clients away ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attacheclientsrefused

      # Stopped agents leave Consul's catalog, so this compares with the last hour.
      - alert: AttacheClusterGone
        expr: |
          group by (cluster) (max_over_time(up{job="attache"}[1h]))
          unless group by (cluster) (up{job="attache"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No agent of {{ $labels.cluster }} answers"
          runbook_url: docs/runbook.md#attacheclustergone

      - alert: AttacheNoLeader
        expr: |
          group by (cluster) (up{job="attache"} == 1)
          unless group by (cluster) (timestamp(attache_cluster_status_timestamp_seconds)
            - attache_cluster_status_timestamp_seconds < 60)
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "No leader is looking after {{ $labels.cluster }}"
          runbook_url: docs/runbook.md#attachenoleader

      - alert: AttacheAgentDown
        expr: up{job="attache"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The agent of {{ $labels.cluster }} at {{ $labels.instance }} does not answer"
          runbook_url: docs/runbook.md#attacheagentdown

      - alert: AttacheConsulUnusable
        expr: max by (cluster, reason) (attache_conditions{reason=~"consul-.*|unreadable-value"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Agents of {{ $labels.cluster }} cannot use Consul ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attacheconsulunusable

      - alert: AttacheSpecRejected
        expr: max by (cluster, reason) (attache_conditions{reason=~"spec-.*"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The spec of {{ $labels.cluster }} is not being followed ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachespecrejected

      # The two minutes bridge a change of leader. A long move that makes headway is no trouble.
      - alert: AttacheStuck
        expr: |
          max by (cluster) (max_over_time(attache_cluster_converged[2m])) == 0
          unless max by (cluster) (attache_cluster_paused) == 1
          unless sum by (cluster) (rate(attache_moved_keys_total[5m]) + rate(attache_moved_slots_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} has not converged, and nothing is moving"
          runbook_url: docs/runbook.md#attachestuck

      - alert: AttacheReplicasMissing
        expr: |
          max by (cluster) (last_over_time(attache_cluster_desired_nodes{role="replica"}[2m]))
          - max by (cluster) (last_over_time(attache_cluster_serving_nodes{role="replica"}[2m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} is short of replicas in sync, by {{ $value }}"
          runbook_url: docs/runbook.md#attachereplicasmissing

      - alert: AttacheSyncFailing
        expr: max by (cluster, reason) (attache_conditions{reason=~"sync-failing", severity="blocking"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A replica of {{ $labels.cluster }} does not get in sync ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachesyncfailing

      - alert: AttacheNodeUnwell
        expr: max by (cluster, reason) (attache_conditions{reason=~"cannot-persist|clients-refused|node-loading"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A node of {{ $labels.cluster }} is not well ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachenodeunwell

      - alert: AttacheNodesDiffer
        expr: max by (cluster, reason) (attache_conditions{reason=~"nodes-differ|libraries-differ"}) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The nodes of {{ $labels.cluster }} are not alike ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachenodesdiffer

      - alert: AttacheNodesBehind
        expr: max by (cluster, reason) (attache_conditions{reason=~"node-behind|settings-invalid|users-invalid"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A change of settings, users or certificate has not reached all of {{ $labels.cluster }} ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachenodesbehind

      - alert: AttacheStalled
        expr: max by (cluster, reason) (attache_conditions{reason=~"stalled", severity="blocking"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A step of {{ $labels.cluster }} makes no progress ({{ $labels.reason }})"
          runbook_url: docs/runbook.md#attachestalled

      - alert: AttacheOneHostFromOutage
        expr: max by (cluster) (last_over_time(attache_cluster_fatal_hosts[2m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The loss of one host would stop {{ $labels.cluster }}"
          runbook_url: docs/runbook.md#attacheonehostfromoutage

      - alert: AttacheStepsFailing
        expr: sum by (cluster, kind) (increase(attache_steps_total{outcome="failed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Steps of the kind {{ $labels.kind }} keep failing in {{ $labels.cluster }}"
          runbook_url: docs/runbook.md#attachestepsfailing

      - alert: AttacheLeftPaused
        expr: max by (cluster) (max_over_time(attache_cluster_paused[2m])) == 1
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.cluster }} has been paused for hours, and is not being healed"
          runbook_url: docs/runbook.md#attacheleftpaused

      - alert: AttacheMemoryNearLimit
        expr: max by (cluster) (attache_cluster_memory_usage_ratio) >= 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A node of {{ $labels.cluster }} uses {{ $value | humanizePercentage }} of its maxmemory"
          runbook_url: docs/runbook.md#attachememorynearlimit

      # For daily backups. It stays quiet until the first one.
      - alert: AttacheBackupOld
        expr: time() - max by (cluster) (last_over_time(attache_cluster_last_backup_timestamp_seconds[2m])) > 26 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The latest backup of {{ $labels.cluster }} is over a day old"
          runbook_url: docs/runbook.md#attachebackupold

      # With short-lived certificates, lower the week to a part of their life.
      - alert: AttacheCertificateExpiring
        expr: min by (cluster) (attache_certificate_expiry_timestamp_seconds) - time() < 7 * 24 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A certificate of {{ $labels.cluster }} has less than a week left"
          runbook_url: docs/runbook.md#attachecertificateexpiring
