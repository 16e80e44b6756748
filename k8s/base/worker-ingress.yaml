apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-ingress
  labels: {app.kubernetes.io/name: worker-ingress}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: worker-ingress}
  template:
    metadata:
      labels: {app.kubernetes.io/name: worker-ingress}
    spec:
      containers:
        - name: worker-ingress
          image: outrigger/worker-ingress
          args: [--config, /etc/outrigger/config.toml]
          env:
            - {name: OUTRIGGER_WORKER_INGRESS__GRPC__LISTEN, value: "0.0.0.0:7401"}
            - {name: OUTRIGGER_WORKER_INGRESS__ADMIN__LISTEN, value: "0.0.0.0:7491"}
            - {name: OUTRIGGER_WORKER_INGRESS__CONTROL__ADDRESS, value: "control:7400"}
          ports:
            - {name: ingress-grpc, containerPort: 7401}
            - {name: admin, containerPort: 7491}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          # New connections come until every proxy has heard that the pod is going.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          volumeMounts:
            - {name: keys, mountPath: /etc/outrigger, readOnly: true}
            - {name: database-ca, mountPath: /etc/database, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: worker-ingress, defaultMode: 0440}
        - name: database-ca
          configMap: {name: database-ca, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: worker-ingress
  labels: {app.kubernetes.io/name: worker-ingress}
spec:
  selector: {app.kubernetes.io/name: worker-ingress}
  ports:
    - {name: grpc, port: 7401, targetPort: ingress-grpc}
    - {name: admin, port: 7491, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker-ingress
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: worker-ingress}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker-ingress
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: worker-ingress}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [port: 7401]
  egress:
    - to: [podSelector: {matchLabels: {app.kubernetes.io/name: control}}]
      ports: [port: 7400]
    - ports: [port: 5432]
