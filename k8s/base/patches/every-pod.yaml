- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    # A Secret's files belong to root, so they are read through this group.
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
- {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
- {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
- {op: add, path: /spec/template/spec/containers/0/envFrom, value: [configMapRef: {name: settings}]}
# The base's names are those of a local build. Pulled, they would hand the keys to whoever has them at a public registry.
- {op: add, path: /spec/template/spec/containers/0/imagePullPolicy, value: Never}
- {op: add, path: /spec/template/spec/containers/0/terminationMessagePolicy, value: FallbackToLogsOnError}
