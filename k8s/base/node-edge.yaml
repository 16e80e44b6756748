apiVersion: apps/v1
kind: Deployment
metadata:
  name: node-edge
  labels: {app.kubernetes.io/name: node-edge}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: node-edge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: node-edge}
    spec:
      containers:
        - name: node-edge
          image: outrigger/node-edge
          args: [--config, /etc/outrigger/config.toml]
          env:
            - {name: OUTRIGGER_NODE_EDGE__GRPC__LISTEN, value: "0.0.0.0:7402"}
            - {name: OUTRIGGER_NODE_EDGE__GATEWAY__LISTEN, value: "0.0.0.0:7481"}
            - {name: OUTRIGGER_NODE_EDGE__ADMIN__LISTEN, value: "0.0.0.0:7492"}
            - {name: OUTRIGGER_NODE_EDGE__CONTROL__ADDRESS, value: "control:7400"}
            - {name: OUTRIGGER_NODE_EDGE__WATCH__ADDRESS, value: "watch:7403"}
            - {name: OUTRIGGER_NODE_EDGE__PEERS__ADDRESS, value: "node-edge-replicas:7402"}
            # New connections come until every proxy has heard that the pod is going.
            - {name: OUTRIGGER_NODE_EDGE__GATEWAY__LINGER, value: "5s"}
          ports:
            - {name: edge-grpc, containerPort: 7402}
            - {name: gateway, containerPort: 7481}
            - {name: admin, containerPort: 7492}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            # Above the 512 MiB of prompts that it may hold, each of which it may have to copy.
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: keys, mountPath: /etc/outrigger, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: node-edge, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: node-edge
  labels: {app.kubernetes.io/name: node-edge}
spec:
  selector: {app.kubernetes.io/name: node-edge}
  ports:
    - {name: grpc, port: 7402, targetPort: edge-grpc}
    - {name: gateway, port: 7481, targetPort: gateway}
    - {name: admin, port: 7492, targetPort: admin}
---
# How the replicas find each other, also while one starts or drains.
apiVersion: v1
kind: Service
metadata:
  name: node-edge-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: node-edge}
  ports:
    - {name: grpc, port: 7402, targetPort: edge-grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: node-edge
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: node-edge}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: node-edge
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: node-edge}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [port: 7402, port: 7481]
  egress:
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: control}}]
      ports: [port: 7400]
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: node-edge}}]
      ports: [port: 7402]
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: watch}}]
      ports: [port: 7403]
