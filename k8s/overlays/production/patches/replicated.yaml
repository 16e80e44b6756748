- {op: add, path: /spec/replicas, value: 2}
- op: add
  path: /spec/template/spec/topologySpreadConstraints
  value:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/part-of: outrigger}}
      matchLabelKeys: [app.kubernetes.io/name, pod-template-hash]
    - topologyKey: topology.kubernetes.io/zone
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector: {matchLabels: {app.kubernetes.io/part-of: outrigger}}
      matchLabelKeys: [app.kubernetes.io/name, pod-template-hash]
