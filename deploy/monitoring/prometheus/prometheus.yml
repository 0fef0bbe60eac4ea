global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

# Each name resolves to all its replicas: it is a service in Compose, and a headless one in Kubernetes.
scrape_configs:
  - job_name: espalier-worker
    dns_sd_configs: [{names: [worker], type: A, port: 9101, refresh_interval: 10s}]
  - job_name: espalier-builder
    dns_sd_configs: [{names: [builder], type: A, port: 9100, refresh_interval: 10s}]
  - job_name: espalier-trainer
    dns_sd_configs: [{names: [trainer], type: A, port: 9102, refresh_interval: 10s}]
