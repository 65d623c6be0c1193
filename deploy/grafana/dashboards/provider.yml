apiVersion: 1
providers:
  - { name: callboard, type: file, options: { path: /etc/grafana/provisioning/dashboards } }
