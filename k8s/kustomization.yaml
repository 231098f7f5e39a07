apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - driver.yaml
  - monitoring # Needs the Prometheus operator's CRDs. Without them, remove this line.
