apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: outrigger
labels:
  - pairs: {app.kubernetes.io/part-of: outrigger}
    includeTemplates: true
resources:
  - namespace.yaml
  - migrate.yaml
  - control.yaml
  - worker-ingress.yaml
  - node-edge.yaml
  - watch.yaml
  - dns-and-monitoring.yaml
configMapGenerator:
  - name: settings
patches:
  - {path: patches/every-pod.yaml, target: {kind: Deployment|Job}}
  - {path: patches/every-service.yaml, target: {kind: Deployment}}
