- op: add
  path: /spec/strategy
  value: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
# Longer than preStop and stop.drain_timeout together.
- {op: add, path: /spec/template/spec/terminationGracePeriodSeconds, value: 35}
- op: add
  path: /spec/template/spec/containers/0/readinessProbe
  value: {httpGet: {path: /readyz, port: admin}, periodSeconds: 2, timeoutSeconds: 2}
# It opens before the database is asked, and holds through an outage, so no startup probe is needed.
- op: add
  path: /spec/template/spec/containers/0/livenessProbe
  value: {httpGet: {path: /livez, port: admin}, periodSeconds: 10, timeoutSeconds: 5}
