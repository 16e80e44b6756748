apiVersion: batch/v1
kind: Job
metadata:
  name: migrate
  labels: {app.kubernetes.io/name: migrate}
spec:
  backoffLimit: 4
  template:
    metadata:
      labels: {app.kubernetes.io/name: migrate}
    spec:
      restartPolicy: Never
      containers:
        - name: migrate
          image: outrigger/cli
          args: [migrate, --config, /etc/outrigger/migrate.toml]
          resources:
            requests: {cpu: 100m, memory: 64Mi}
            limits: {memory: 256Mi}
          volumeMounts:
            - {name: keys, mountPath: /etc/outrigger, readOnly: true}
            - {name: database-ca, mountPath: /etc/database, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: migrate
            defaultMode: 0440
            # migrate.toml names files in folders, and a Secret's key cannot hold a slash.
            items:
              - {key: migrate.toml, path: migrate.toml}
              - {key: database-owner.url, path: database-owner.url}
              - {key: database-superuser.url, path: database-superuser.url}
              - {key: control.url, path: control/database.url}
              - {key: worker-ingress.url, path: worker-ingress/database.url}
              - {key: watch.url, path: watch/database.url}
        - name: database-ca
          configMap: {name: database-ca, optional: true}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: migrate
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: migrate}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [port: 5432]
