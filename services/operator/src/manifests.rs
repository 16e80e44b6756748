//! What a Kubernetes cluster needs in order to join.

use outrigger_model::{kinds::ClusterSpec, mirrored::plural};
use serde_json::{Value, json};

const NAME: &str = "outrigger-operator";

/// Leave to list and watch the mirrored kinds, and nothing else.
pub fn rbac(namespace: &str, spec: &ClusterSpec) -> Vec<Value> {
    let rules = spec.mirror.iter().map(|source| {
        let resource = source.plural.clone().unwrap_or_else(|| plural(&source.kind));
        json!({"apiGroups": [source.group().to_ascii_lowercase()], "resources": [resource], "verbs": ["list", "watch"]})
    });
    // One Kubernetes cluster may join several Outriggers, each from a namespace of its own.
    let (version, name) = ("rbac.authorization.k8s.io/v1", format!("{NAME}:{namespace}"));
    vec![
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules.collect::<Vec<_>>()}),
        json!({
            "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": namespace}],
        }),
    ]
}

/// `config` is the text of a client's config with the operator's token, and `token_id` that token's id.
pub fn all(namespace: &str, spec: &ClusterSpec, image: &str, config: &str, token_id: &str) -> Vec<Value> {
    let (metadata, labels) = (json!({"name": NAME, "namespace": namespace}), json!({"app.kubernetes.io/name": NAME}));
    let container = json!({
        "name": "operator", "image": image,
        "env": [{"name": "OUTRIGGER_CONFIG", "value": "/etc/outrigger/config.toml"}],
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}},
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "config", "mountPath": "/etc/outrigger", "readOnly": true}],
    });
    let pod = json!({
        "serviceAccountName": NAME, "enableServiceLinks": false, "containers": [container],
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532, "fsGroup": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "volumes": [{"name": "config", "secret": {"secretName": NAME, "defaultMode": 0o440}}],
    });
    let deployment = json!({
        // Two at once could write an object's versions out of order.
        "replicas": 1, "strategy": {"type": "Recreate"}, "selector": {"matchLabels": labels},
        // A new token makes a new pod.
        "template": {"metadata": {"labels": labels, "annotations": {"outrigger.dev/token": format!("token/{token_id}")}}, "spec": pod},
    });
    let first = [
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
    ];
    let last = [
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"config.toml": config}}),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment}),
    ];
    [&first[..], &rbac(namespace, spec), &last].concat()
}
