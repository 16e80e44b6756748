apiVersion: apps/v1
kind: Deployment
metadata:
  name: watch
  labels: {app.kubernetes.io/name: watch}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: watch}
  template:
    metadata:
      labels: {app.kubernetes.io/name: watch}
    spec:
      containers:
        - name: watch
          image: outrigger/watch
          args: [--config, /etc/outrigger/config.toml]
          env:
            - {name: OUTRIGGER_WATCH__GRPC__LISTEN, value: "0.0.0.0:7403"}
            - {name: OUTRIGGER_WATCH__ADMIN__LISTEN, value: "0.0.0.0:7493"}
            - {name: OUTRIGGER_WATCH__CONTROL__ADDRESS, value: "control:7400"}
          ports:
            - {name: watch-grpc, containerPort: 7403}
            - {name: admin, containerPort: 7493}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          # New connections come until every proxy has heard that the pod is going.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts:
            - {name: keys, mountPath: /etc/outrigger, readOnly: true}
            - {name: database-ca, mountPath: /etc/database, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: watch, defaultMode: 0440}
        - name: database-ca
          configMap: {name: database-ca, optional: true}
        # A large initial list waits here for its watcher.
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: watch
  labels: {app.kubernetes.io/name: watch}
spec:
  selector: {app.kubernetes.io/name: watch}
  ports:
    - {name: grpc, port: 7403, targetPort: watch-grpc}
    - {name: admin, port: 7493, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: watch
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: watch}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: watch
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: watch}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [port: 7403]
  egress:
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: control}}]
      ports: [port: 7400]
    - ports: [port: 5432]
