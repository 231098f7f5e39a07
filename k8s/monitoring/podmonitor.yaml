apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stillhouse
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stillhouse
  podMetricsEndpoints:
    - port: metrics
      interval: 10s # A finished job waits 30 s for its last scrape.
