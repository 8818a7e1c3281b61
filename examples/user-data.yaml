#cloud-config
write_files:
  - path: /etc/bootstrap-agent/agent.toml
    content: |
      store = "s3://example-state/demo"
      group = "control-plane"
runcmd:
  - [systemctl, enable, --now, --no-block, bootstrap-agent]
