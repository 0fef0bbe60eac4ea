# The Compose file's Prometheus and Grafana, for a cluster that has none.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: espalier
resources: [kubernetes.yaml]
configMapGenerator:
  - {name: prometheus, files: [prometheus/prometheus.yml, prometheus/alerts.yml]}
  - {name: grafana, envs: [grafana/settings.env]}
  - {name: datasources, files: [grafana/datasources/prometheus.yml]}
  - {name: dashboards, files: [grafana/dashboards/provider.yml, grafana/dashboards/espalier.json]}
