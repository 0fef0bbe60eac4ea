apiVersion: 1
providers:
  - {name: espalier, type: file, options: {path: /etc/grafana/provisioning/dashboards}}
