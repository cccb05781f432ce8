# Finds every agent of every cluster through Consul, by the tag and the metadata that the job in nomad/ registers.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: attache
    consul_sd_configs:
      # With ACLs, add a token that can read these services and their nodes. With TLS, add scheme and tls_config.
      - server: 127.0.0.1:8500
        tags: [attache]
    relabel_configs:
      # A Connect sidecar inherits its service's tags, and would be scraped as a second agent.
      - source_labels: [__meta_consul_service]
        regex: .*-sidecar-proxy
        action: drop
      - source_labels: [__meta_consul_service_metadata_cluster]
        target_label: cluster
      # Under Connect, /metrics is exposed on another port than the service's own.
      - source_labels: [__meta_consul_service_metadata_metrics_addr]
        regex: (.+)
        target_label: __address__
