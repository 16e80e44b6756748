apiVersion: apps/v1
kind: Deployment
metadata:
  name: control
  labels: {app.kubernetes.io/name: control}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: control}
  template:
    metadata:
      labels: {app.kubernetes.io/name: control}
    spec:
      containers:
        - name: control
          image: outrigger/control
          args: [--config, /etc/outrigger/config.toml]
          env:
            - {name: OUTRIGGER_CONTROL__GRPC__LISTEN, value: "0.0.0.0:7400"}
            - {name: OUTRIGGER_CONTROL__WEB__LISTEN, value: "0.0.0.0:7480"}
            - {name: OUTRIGGER_CONTROL__ADMIN__LISTEN, value: "0.0.0.0:7490"}
            - {name: OUTRIGGER_CONTROL__PEERS__WORKER_INGRESS, value: "worker-ingress:7401"}
            - {name: OUTRIGGER_CONTROL__PEERS__NODE_EDGE, value: "node-edge:7402"}
            - {name: OUTRIGGER_CONTROL__PEERS__WATCH, value: "watch:7403"}
          ports:
            - {name: control-grpc, containerPort: 7400}
            - {name: web, containerPort: 7480}
            - {name: admin, containerPort: 7490}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          # New connections come until every proxy has heard that the pod is going.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts:
            - {name: keys, mountPath: /etc/outrigger, readOnly: true}
            - {name: database-ca, mountPath: /etc/database, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: control, defaultMode: 0440}
        - name: database-ca
          configMap: {name: database-ca, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: control
  labels: {app.kubernetes.io/name: control}
spec:
  selector: {app.kubernetes.io/name: control}
  ports:
    - {name: grpc, port: 7400, targetPort: control-grpc}
    - {name: web, port: 7480, targetPort: web}
    - {name: admin, port: 7490, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: control
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: control}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: control
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: control}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [port: 7400, port: 7480]
  egress:
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: worker-ingress}}]
      ports: [port: 7401]
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: node-edge}}]
      ports: [port: 7402]
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: watch}}]
      ports: [port: 7403]
    - ports: [port: 5432]
    # Alerts: webhooks, and mail. Add the port of a target that has another.
    - ports: [port: 80, port: 443, port: 25, port: 465, port: 587]
