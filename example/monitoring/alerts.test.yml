# promtool test rules alerts.test.yml
# In each case the cluster "ill" has the trouble, and "well" has something like it that must page nobody.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: lost slots page at once, and say how many
    interval: 1m
    input_series:
      - { series: 'attache_cluster_lost_slots{cluster="ill"}', values: 0 5461 }
      - { series: 'attache_cluster_lost_slots{cluster="well"}', values: 0 0 }
    alert_rule_test:
      - eval_time: 1m
        alertname: AttacheSlotsLost
        exp_alerts:
          - exp_labels: { cluster: ill, severity: critical }
            exp_annotations:
              summary: ill has no copy left of 5461 slots
              runbook_url: docs/runbook.md#attacheslotslost

  - name: an outage pages whatever its reason turns into, and a quick failover does not
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="primary-down", severity="blocking"}', values: 1 stale }
      - { series: 'attache_conditions{cluster="ill", reason="no-quorum", severity="blocking"}', values: _ 1 }
      - { series: 'attache_conditions{cluster="well", reason="primary-down", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: &firing count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="AttacheShardDown", cluster="ill"}', value: 1 }

  - name: a cluster whose agents have all left the catalog pages, and one that replaced an agent does not
    interval: 1m
    input_series:
      - { series: 'up{job="attache", cluster="ill", instance="a"}', values: 1 1 stale }
      - { series: 'up{job="attache", cluster="well", instance="a"}', values: 1 1 stale }
      - { series: 'up{job="attache", cluster="well", instance="b"}', values: _ _ 1x10 }
      - { series: 'attache_cluster_status_timestamp_seconds{cluster="well"}', values: 0+60x12 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="AttacheClusterGone", cluster="ill"}', value: 1 }

  - name: a leader that hangs counts as none, and a change of leader does not
    interval: 1m
    input_series:
      - { series: 'up{job="attache", cluster="ill", instance="a"}', values: 1x10 }
      - { series: 'up{job="attache", cluster="ill", instance="b"}', values: 0x10 }
      - { series: 'attache_cluster_status_timestamp_seconds{cluster="ill"}', values: 0x10 }
      - { series: 'up{job="attache", cluster="well", instance="a"}', values: 1x10 }
      - { series: 'attache_cluster_status_timestamp_seconds{cluster="well", instance="a"}', values: 0+60x4 stale }
      - { series: 'attache_cluster_status_timestamp_seconds{cluster="well", instance="b"}', values: _x6 360+60x4 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="AttacheNoLeader", cluster="ill"}', value: 1 }
          - { labels: '{alertname="AttacheAgentDown", cluster="ill"}', value: 1 }

  - name: trouble with Consul or the spec is one alert for all agents, once it lasts
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", instance="a", reason="consul-denied"}', values: 1x10 }
      - { series: 'attache_conditions{cluster="ill", instance="b", reason="consul-denied"}', values: 1x10 }
      - { series: 'attache_conditions{cluster="ill", instance="a", reason="spec-invalid"}', values: 1x10 }
      - { series: 'attache_conditions{cluster="ill", instance="b", reason="spec-invalid"}', values: 1x10 }
      - { series: 'attache_conditions{cluster="well", reason="consul-unreachable"}', values: _x3 1x3 }
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - { labels: '{alertname="AttacheConsulUnusable", cluster="ill"}', value: 1 }
          - { labels: '{alertname="AttacheSpecRejected", cluster="ill"}', value: 1 }

  - name: a cluster is stuck across a change of leader, but not while it moves keys or is paused
    interval: 1m
    input_series:
      - { series: 'attache_cluster_converged{cluster="ill", instance="a"}', values: 0x8 stale }
      - { series: 'attache_cluster_converged{cluster="ill", instance="b"}', values: _x10 0x10 }
      - { series: 'attache_moved_keys_total{cluster="ill"}', values: 500x20 }
      - { series: 'attache_moved_slots_total{cluster="ill"}', values: 5x20 }
      - { series: 'attache_cluster_converged{cluster="well"}', values: 0x20 }
      - { series: 'attache_moved_keys_total{cluster="well"}', values: 0+1000x20 }
      - { series: 'attache_moved_slots_total{cluster="well"}', values: 5x20 }
      - { series: 'attache_cluster_converged{cluster="paused"}', values: 0x20 }
      - { series: 'attache_cluster_paused{cluster="paused"}', values: 1x20 }
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="AttacheStuck", cluster="ill"}', value: 1 }

  - name: replicas that stay missing and steps that keep failing alert, and a replacement or one failure does not
    interval: 1m
    input_series:
      - { series: 'attache_cluster_desired_nodes{cluster="ill", role="replica"}', values: 3x20 }
      - { series: 'attache_cluster_serving_nodes{cluster="ill", role="replica"}', values: 2x20 }
      - { series: 'attache_steps_total{cluster="ill", kind="move", outcome="failed"}', values: 0+1x20 }
      - { series: 'attache_cluster_desired_nodes{cluster="well", role="replica"}', values: 3x20 }
      - { series: 'attache_cluster_serving_nodes{cluster="well", role="replica"}', values: 3x10 2x10 }
      - { series: 'attache_steps_total{cluster="well", kind="move", outcome="failed"}', values: 0x3 1x17 }
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="AttacheReplicasMissing", cluster="ill"}', value: 1 }
          - { labels: '{alertname="AttacheStepsFailing", cluster="ill"}', value: 1 }

  - name: a cluster that stays one host from an outage alerts, and one whose host is being patched does not
    interval: 1m
    input_series:
      - { series: 'attache_cluster_fatal_hosts{cluster="ill"}', values: 1x20 }
      - { series: 'attache_cluster_fatal_hosts{cluster="well"}', values: 1x10 0x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="AttacheOneHostFromOutage", cluster="ill"}', value: 1 }

  - name: a forgotten pause, full memory and an old certificate alert before they hurt
    interval: 1m
    input_series:
      - { series: 'attache_cluster_paused{cluster="ill"}', values: 1x250 }
      - { series: 'attache_cluster_memory_usage_ratio{cluster="ill"}', values: 0.9x250 }
      - { series: 'attache_certificate_expiry_timestamp_seconds{cluster="ill"}', values: 500000x250 }
      - { series: 'attache_cluster_paused{cluster="well"}', values: 0x100 1x150 }
      - { series: 'attache_cluster_memory_usage_ratio{cluster="well"}', values: 0.8x250 }
      - { series: 'attache_certificate_expiry_timestamp_seconds{cluster="well"}', values: 700000x250 }
    promql_expr_test:
      - expr: *firing
        eval_time: 245m
        exp_samples:
          - { labels: '{alertname="AttacheLeftPaused", cluster="ill"}', value: 1 }
          - { labels: '{alertname="AttacheMemoryNearLimit", cluster="ill"}', value: 1 }
          - { labels: '{alertname="AttacheCertificateExpiring", cluster="ill"}', value: 1 }

  - name: memory-full alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="memory-full", severity="blocking"}', values: 1x1 }
      - { series: 'attache_conditions{cluster="well", reason="memory-full", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="AttacheWritesRefused", cluster="ill"}', value: 1 }

  - name: node-busy alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="node-busy", severity="blocking"}', values: 1x1 }
      - { series: 'attache_conditions{cluster="well", reason="node-busy", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="AttacheClientsRefused", cluster="ill"}', value: 1 }

  - name: sync-failing alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="sync-failing", severity="blocking"}', values: 1x2 }
      - { series: 'attache_conditions{cluster="well", reason="sync-failing", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="AttacheSyncFailing", cluster="ill"}', value: 1 }

  - name: cannot-persist alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="cannot-persist", severity="warning"}', values: 1x10 }
      - { series: 'attache_conditions{cluster="well", reason="cannot-persist", severity="warning"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="AttacheNodeUnwell", cluster="ill"}', value: 1 }

  - name: nodes-differ alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="nodes-differ", severity="warning"}', values: 1x30 }
      - { series: 'attache_conditions{cluster="well", reason="nodes-differ", severity="warning"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="AttacheNodesDiffer", cluster="ill"}', value: 1 }

  - name: a node that stays behind a change alerts, and one that catches up does not
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="node-behind", severity="warning"}', values: 1x5 }
      - { series: 'attache_conditions{cluster="well", reason="node-behind", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="AttacheNodesBehind", cluster="ill"}', value: 1 }

  - name: stalled alerts when it lasts, and not when it passes
    interval: 1m
    input_series:
      - { series: 'attache_conditions{cluster="ill", reason="stalled", severity="blocking"}', values: 1x2 }
      - { series: 'attache_conditions{cluster="well", reason="stalled", severity="blocking"}', values: 1 stale }
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="AttacheStalled", cluster="ill"}', value: 1 }

  - name: a daily backup that is two hours late alerts
    interval: 1m
    input_series:
      - { series: 'attache_cluster_last_backup_timestamp_seconds{cluster="ill"}', values: -94000x10 }
      - { series: 'attache_cluster_last_backup_timestamp_seconds{cluster="well"}', values: -86400x10 }
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="AttacheBackupOld", cluster="ill"}', value: 1 }
