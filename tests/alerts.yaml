# For `promtool test rules`. Each alert has a series for which it must fire, and one for which it must not.
rule_files: [../packaging/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="bootstrap-agent", instance="bad"}', values: 0x240 }
      - { series: 'up{job="bootstrap-agent", instance="good"}', values: 1x240 }
      - { series: 'bootstrap_agent_ready{instance="bad"}', values: 0x240 }
      - { series: 'bootstrap_agent_ready{instance="good"}', values: 1x235 0x4 }
      - { series: 'bootstrap_agent_finding_seconds{instance="bad", code="addon-failing"}', values: 0+60x240 }
      - { series: 'bootstrap_agent_finding_seconds{instance="good", code="config-pending"}', values: 0+60x240 }
      - { series: 'bootstrap_agent_certificate_expiry_timestamp_seconds{instance="bad"}', values: 864000x240 }
      - { series: 'bootstrap_agent_certificate_expiry_timestamp_seconds{instance="good"}', values: 8640000x240 }
      - { series: 'bootstrap_agent_newest_backup_timestamp_seconds{instance="bad", etcd_cluster="events"}', values: 0x240 }
      - { series: 'bootstrap_agent_newest_backup_timestamp_seconds{instance="follower", etcd_cluster="main"}', values: 0x240 }
      - { series: 'bootstrap_agent_newest_backup_timestamp_seconds{instance="leader", etcd_cluster="main"}', values: 0+60x240 }
      - { series: 'up{job="etcd", instance="bad"}', values: 0x240 }
      - { series: 'up{job="etcd", instance="good"}', values: 1x240 }
      - { series: 'etcd_server_has_leader{instance="bad"}', values: 0x240 }
      - { series: 'etcd_server_has_leader{instance="good"}', values: 1x240 }
      - { series: 'etcd_mvcc_db_total_size_in_use_in_bytes{instance="bad"}', values: 90x240 }
      - { series: 'etcd_mvcc_db_total_size_in_use_in_bytes{instance="good"}', values: 70x240 }
      - { series: 'etcd_server_quota_backend_bytes{instance="bad"}', values: 100x240 }
      - { series: 'etcd_server_quota_backend_bytes{instance="good"}', values: 100x240 }
      - { series: 'etcd_disk_wal_fsync_duration_seconds_bucket{instance="bad", le="0.064"}', values: 0x240 }
      - { series: 'etcd_disk_wal_fsync_duration_seconds_bucket{instance="bad", le="1.024"}', values: 0+9x240 }
      - { series: 'etcd_disk_wal_fsync_duration_seconds_bucket{instance="bad", le="+Inf"}', values: 0+9x240 }
      - { series: 'etcd_disk_wal_fsync_duration_seconds_bucket{instance="good", le="0.064"}', values: 0+9x240 }
      - { series: 'etcd_disk_wal_fsync_duration_seconds_bucket{instance="good", le="+Inf"}', values: 0+9x240 }
    promql_expr_test:
      - expr: count by (alertname, instance, etcd_cluster) (ALERTS{alertstate="firing"})
        eval_time: 4h
        exp_samples:
          - { labels: '{alertname="BootstrapAgentDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="BootstrapAgentNodeNotReady", instance="bad"}', value: 1 }
          - { labels: '{alertname="BootstrapAgentFinding", instance="bad"}', value: 1 }
          - { labels: '{alertname="BootstrapAgentCertificateExpires", instance="bad"}', value: 1 }
          - { labels: '{alertname="EtcdBackupOld", etcd_cluster="events"}', value: 1 }
          - { labels: '{alertname="EtcdMemberDown", instance="bad"}', value: 1 }
          - { labels: '{alertname="EtcdNoLeader", instance="bad"}', value: 1 }
          - { labels: '{alertname="EtcdNearlyFull", instance="bad"}', value: 1 }
          - { labels: '{alertname="EtcdDiskSlow", instance="bad"}', value: 1 }
