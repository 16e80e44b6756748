# One address for all four services, since `init` advertises one name. Each port reaches only the pods that have a
# port of that name.
apiVersion: v1
kind: Service
metadata:
  name: public
  labels: {app.kubernetes.io/part-of: outrigger}
spec:
  type: LoadBalancer
  # With Local, a node that has any of these pods would be sent the connections for all of them.
  externalTrafficPolicy: Cluster
  selector: {app.kubernetes.io/part-of: outrigger}
  ports:
    - {name: control, port: 7400, targetPort: control-grpc}
    - {name: worker-ingress, port: 7401, targetPort: ingress-grpc}
    - {name: node-edge, port: 7402, targetPort: edge-grpc}
    - {name: watch, port: 7403, targetPort: watch-grpc}
    - {name: web, port: 7480, targetPort: web}
    - {name: gateway, port: 7481, targetPort: gateway}
