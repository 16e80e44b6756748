- op: replace
  path: /spec/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 2Gi}
