# Prometheus rules for the agent, which is scraped as the job `bootstrap-agent`, and for etcd, as the job `etcd`.
groups:
  - name: bootstrap-agent
    rules:
      - alert: BootstrapAgentDown
        expr: up{job="bootstrap-agent"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so nothing repairs that node."
      - alert: BootstrapAgentNodeNotReady
        expr: bootstrap_agent_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is not ready. `agent cluster status` says why."
      - alert: BootstrapAgentFinding
        expr: bootstrap_agent_finding_seconds{code!="config-pending"} > 1800
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a lasting finding. Run `agent explain {{ $labels.code }}`."
      - alert: BootstrapAgentCertificateExpires
        expr: bootstrap_agent_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: critical }
        annotations:
          summary: "The certificate {{ $labels.certificate }} on {{ $labels.instance }} expires within 30 days."
  - name: etcd
    rules:
      # For backups every hour. Only the leader's figure is current, so the newest of all counts.
      - alert: EtcdBackupOld
        expr: time() - max by (etcd_cluster) (bootstrap_agent_newest_backup_timestamp_seconds) > 3 * 3600
        labels: { severity: critical }
        annotations:
          summary: "The newest backup of etcd cluster {{ $labels.etcd_cluster }} is over three hours old."
      - alert: EtcdMemberDown
        expr: up{job="etcd"} == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The etcd member {{ $labels.instance }} does not answer."
      - alert: EtcdNoLeader
        expr: etcd_server_has_leader == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The etcd member {{ $labels.instance }} has no leader, and takes no writes."
      - alert: EtcdNearlyFull
        expr: etcd_mvcc_db_total_size_in_use_in_bytes / etcd_server_quota_backend_bytes > 0.8
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The data of the etcd member {{ $labels.instance }} takes over 80% of its quota."
      - alert: EtcdDiskSlow
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The volume of the etcd member {{ $labels.instance }} takes over half a second to sync."
