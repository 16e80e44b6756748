apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: outrigger
resources:
  - ../../base
  - public.yaml
images:
  - {name: outrigger/control, newName: registry.example.com/outrigger/control, newTag: 0.2.0}
  - {name: outrigger/worker-ingress, newName: registry.example.com/outrigger/worker-ingress, newTag: 0.2.0}
  - {name: outrigger/node-edge, newName: registry.example.com/outrigger/node-edge, newTag: 0.2.0}
  - {name: outrigger/watch, newName: registry.example.com/outrigger/watch, newTag: 0.2.0}
  - {name: outrigger/cli, newName: registry.example.com/outrigger/cli, newTag: 0.2.0}
configMapGenerator:
  # Every pod gets these variables, so they must hold no secret.
  - name: settings
    behavior: merge
    literals:
      - OUTRIGGER_CONTROL__LOG__FORMAT=json
      - OUTRIGGER_WORKER_INGRESS__LOG__FORMAT=json
      - OUTRIGGER_NODE_EDGE__LOG__FORMAT=json
      - OUTRIGGER_WATCH__LOG__FORMAT=json
      # - OTEL_EXPORTER_OTLP_ENDPOINT=http://otel-collector.monitoring:4317
patches:
  - {path: patches/replicated.yaml, target: {kind: Deployment}}
  - {path: patches/resources.yaml, target: {kind: Deployment}}
  - {path: patches/pull.yaml, target: {kind: Deployment|Job}}
