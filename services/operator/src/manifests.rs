//! What a Kubernetes cluster needs in order to join.

use outrigger_model::{kinds::ClusterSpec, mirrored::plural};
use serde_json::{Value, json};

use crate::crds::{self, GROUP, KINDS};

const NAME: &str = "outrigger-operator";
const AGENT: &str = "outrigger-agent";

/// What the two pods are made from.
pub struct Joining<'a> {
    pub cluster: &'a str,
    pub image: &'a str,
    pub agent_image: &'a str,
    /// The text of a client's config with the operator's token.
    pub config: &'a str,
    pub token_id: &'a str,
    /// For the agent.
    pub join_token: &'a str,
}

/// Leave to list and watch the mirrored kinds, and to keep the finalizer and the status of our own.
pub fn rbac(namespace: &str, spec: &ClusterSpec) -> Vec<Value> {
    let rules = spec.mirror.iter().map(|source| {
        let resource = source.plural.clone().unwrap_or_else(|| plural(&source.kind));
        json!({"apiGroups": [source.group().to_ascii_lowercase()], "resources": [resource], "verbs": ["list", "watch"]})
    });
    let own = KINDS.map(|kind| kind.plural().to_owned());
    let rules = rules.chain([
        json!({"apiGroups": [GROUP], "resources": own, "verbs": ["list", "watch", "patch"]}),
        json!({"apiGroups": [GROUP], "resources": own.map(|plural| plural + "/status"), "verbs": ["patch"]}),
    ]);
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

/// One that a restricted namespace takes, with the Secret of its own name in /etc/outrigger.
fn pod(name: &str, mut container: Value) -> Value {
    container["securityContext"] =
        json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}});
    container["resources"] = json!({"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "1Gi"}});
    container["terminationMessagePolicy"] = json!("FallbackToLogsOnError");
    let mounts = [
        json!({"name": "secret", "mountPath": "/etc/outrigger", "readOnly": true}),
        json!({"name": "tmp", "mountPath": "/tmp"}),
    ];
    container["volumeMounts"] =
        mounts.into_iter().chain(container["volumeMounts"].as_array().cloned().unwrap_or_default()).collect();
    json!({"metadata": {"labels": {"app.kubernetes.io/name": name}}, "spec": {
        "serviceAccountName": name, "enableServiceLinks": false, "containers": [container],
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532, "seccompProfile": {"type": "RuntimeDefault"},
            "fsGroup": 65532, "fsGroupChangePolicy": "OnRootMismatch",
        },
        "volumes": [{"name": "secret", "secret": {"secretName": name, "defaultMode": 0o440}}, {"name": "tmp", "emptyDir": {}}],
    }})
}

pub fn all(namespace: &str, spec: &ClusterSpec, joining: &Joining<'_>) -> Vec<Value> {
    let object = |version: &str, kind: &str, name: &str, field: &str, value: Value| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, field: value});
    let selector = |name: &str| json!({"matchLabels": {"app.kubernetes.io/name": name}});

    let env = json!([{"name": "OUTRIGGER_CONFIG", "value": "/etc/outrigger/config.toml"}]);
    let mut operator = pod(NAME, json!({"name": "operator", "image": joining.image, "env": env}));
    // A new token makes a new pod.
    operator["metadata"]["annotations"] = json!({"outrigger.dev/token": format!("token/{}", joining.token_id)});
    // Two at once could write an object's versions out of order.
    let operator =
        json!({"replicas": 1, "strategy": {"type": "Recreate"}, "selector": selector(NAME), "template": operator});

    // An architecture's placement cannot leave its cluster. The volume has the agent's keys and the working directories.
    let name = format!("{}-agent", joining.cluster[..joining.cluster.len().min(57)].trim_end_matches('-'));
    let flags = [
        "--dir",
        "/var/lib/outrigger/agent",
        "--join-file",
        "/etc/outrigger/join-token",
        "--name",
        &name,
        "--roles",
        "worker",
    ];
    let home = json!([{"name": "home", "mountPath": "/var/lib/outrigger"}]);
    let claim = json!({"metadata": {"name": "home"}, "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}});
    let agent = pod(AGENT, json!({"name": "agent", "image": joining.agent_image, "args": flags, "volumeMounts": home}));
    let agent = json!({"replicas": 1, "serviceName": AGENT, "selector": selector(AGENT), "template": agent, "volumeClaimTemplates": [claim]});

    let mut all = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})];
    all.extend(KINDS.map(crds::definition));
    all.extend(
        [NAME, AGENT].map(|name| object("v1", "ServiceAccount", name, "automountServiceAccountToken", true.into())),
    );
    all.extend(rbac(namespace, spec));
    all.extend([
        object("v1", "Secret", NAME, "stringData", json!({"config.toml": joining.config})),
        object("apps/v1", "Deployment", NAME, "spec", operator),
        object("v1", "Secret", AGENT, "stringData", json!({"join-token": joining.join_token})),
        object("apps/v1", "StatefulSet", AGENT, "spec", agent),
    ]);
    all
}
