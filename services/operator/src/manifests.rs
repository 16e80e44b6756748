//! What a Kubernetes cluster needs in order to join.

use outrigger_model::{
    kinds::{ClusterSpec, KubernetesKind},
    mirrored::plural,
};
use serde_json::{Value, json};

use crate::crds::{self, GROUP, KINDS};

const NAME: &str = "outrigger-operator";
const AGENT: &str = "outrigger-agent";
const ADMIN_PORT: u16 = 7494;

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
    /// The groups that callers of kubectl can be in. With none, kubectl is off.
    pub kubectl_groups: &'a [String],
}

/// A kind's group and plural, as RBAC names them.
fn resource_of(source: &KubernetesKind) -> (String, String) {
    (source.group().to_ascii_lowercase(), source.plural.clone().unwrap_or_else(|| plural(&source.kind)))
}

/// Leave to list and watch the mirrored kinds, to read their definitions, and to keep the finalizer and the status of our own.
pub fn rbac(namespace: &str, spec: &ClusterSpec) -> Vec<Value> {
    let resources = || spec.mirror.iter().map(resource_of);
    let rules = resources()
        .map(|(group, resource)| json!({"apiGroups": [group], "resources": [resource], "verbs": ["list", "watch"]}));
    // Only a group with a dot can be a custom one.
    let custom = resources().filter(|(group, _)| group.contains('.'));
    let definitions: Vec<_> = custom.map(|(group, resource)| format!("{resource}.{group}")).collect();
    // A rule with no names would give all.
    let rules = rules.chain((!definitions.is_empty()).then(|| {
        json!({
            "apiGroups": ["apiextensions.k8s.io"], "resources": ["customresourcedefinitions"],
            "resourceNames": definitions, "verbs": ["get"],
        })
    }));
    let own = KINDS.map(|kind| kind.plural().to_owned());
    let rules = rules.chain([
        // Its uid tells this cluster from any other.
        json!({"apiGroups": [""], "resources": ["namespaces"], "resourceNames": ["kube-system"], "verbs": ["get"]}),
        json!({"apiGroups": [GROUP], "resources": own, "verbs": ["list", "watch", "patch"]}),
        json!({"apiGroups": [GROUP], "resources": own.map(|plural| plural + "/status"), "verbs": ["patch"]}),
    ]);
    // One Kubernetes cluster may join several Outriggers, each from a namespace of its own.
    bound_role(&format!("{NAME}:{namespace}"), namespace, &rules.collect::<Vec<_>>())
}

/// With no groups the role is there and empty, so that to apply it takes back what an earlier one gave.
fn impersonation(namespace: &str, groups: &[String]) -> Vec<Value> {
    let rules = [
        json!({"apiGroups": [""], "resources": ["users"], "verbs": ["impersonate"]}),
        json!({"apiGroups": [""], "resources": ["groups"], "resourceNames": groups, "verbs": ["impersonate"]}),
    ];
    bound_role(&format!("{NAME}:{namespace}:kubectl"), namespace, if groups.is_empty() { &[] } else { &rules[..] })
}

/// A ClusterRole, and its binding to the operator.
fn bound_role(name: &str, namespace: &str, rules: &[Value]) -> Vec<Value> {
    let version = "rbac.authorization.k8s.io/v1";
    vec![
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules}),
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

fn operator_container(joining: &Joining<'_>) -> Value {
    let probe = |path: &str, period: u32, failures: u32| {
        json!({
            "httpGet": {"path": path, "port": "admin"},
            "periodSeconds": period, "timeoutSeconds": 5, "failureThreshold": failures,
        })
    };
    let mut container = json!({
        "name": "operator", "image": joining.image,
        "env": [
            {"name": "OUTRIGGER_CONFIG", "value": "/etc/outrigger/config.toml"},
            {"name": "OUTRIGGER_OPERATOR__ADMIN__LISTEN", "value": format!("0.0.0.0:{ADMIN_PORT}")},
        ],
        "ports": [{"name": "admin", "containerPort": ADMIN_PORT}],
        // Only readiness depends on Outrigger, so an outage there restarts nothing.
        "livenessProbe": probe("/livez", 10, 6),
        "readinessProbe": probe("/readyz", 5, 3),
    });
    if !joining.kubectl_groups.is_empty() {
        // The kubelet expands $(NAME) in arguments, and reads $$ as $.
        container["args"] = json!(["--kubectl", joining.kubectl_groups.join(",").replace('$', "$$")]);
    }
    container
}

pub fn all(namespace: &str, spec: &ClusterSpec, joining: &Joining<'_>) -> Vec<Value> {
    let object = |version: &str, kind: &str, name: &str, field: &str, value: Value| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}, field: value});
    let selector = |name: &str| json!({"matchLabels": {"app.kubernetes.io/name": name}});

    let mut operator = pod(NAME, operator_container(joining));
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
    all.extend(impersonation(namespace, joining.kubectl_groups));
    all.extend([
        object("v1", "Secret", NAME, "stringData", json!({"config.toml": joining.config})),
        object("apps/v1", "Deployment", NAME, "spec", operator),
        object("v1", "Secret", AGENT, "stringData", json!({"join-token": joining.join_token})),
        object("apps/v1", "StatefulSet", AGENT, "spec", agent),
    ]);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_rule_that_needs_names_is_ever_written_without_them() {
        let definitions = |mirror: Value| {
            let role = rbac("ns", &serde_json::from_value(json!({"mirror": mirror})).unwrap()).remove(0);
            let rule = role["rules"]
                .as_array()
                .unwrap()
                .iter()
                .find(|rule| rule["resources"][0] == "customresourcedefinitions");
            rule.map(|rule| rule["resourceNames"].clone())
        };
        let built_in = json!({"apiVersion": "apps/v1", "kind": "Deployment"});
        let custom = json!({"apiVersion": "example.com/v1", "kind": "Mouse", "plural": "mice"});
        assert_eq!(definitions(json!([built_in])), None);
        assert_eq!(definitions(json!([built_in, custom])), Some(json!(["mice.example.com"])));

        assert_eq!(impersonation("ns", &[])[0]["rules"], json!([]));
        assert_eq!(impersonation("ns", &["devs".to_owned()])[0]["rules"][1]["resourceNames"], json!(["devs"]));
    }
}
