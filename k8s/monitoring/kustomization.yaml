apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - podmonitor.yaml
  - rules.yaml
configMapGenerator:
  - name: stillhouse-dashboard
    files: [stillhouse.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
labels:
  - pairs:
      app.kubernetes.io/name: stillhouse
      release: kube-prometheus-stack # What your Prometheus selects monitors and rules by.
