apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dns-and-monitoring
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: outrigger}
  policyTypes: [Ingress, Egress]
  ingress:
    # The admin ports ask for no credential.
    - from: [namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}]
      ports: [{port: 7490, endPort: 7493}]
  egress:
    - to: [namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}]
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to: [namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}]
      ports: [port: 4317]
