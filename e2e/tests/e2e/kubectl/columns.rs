//! The fleet's columns and cells are those that a real kube-apiserver gives.

use jiff::{SignedDuration, Timestamp};
use outrigger_e2e::{KubeApiServer, until};
use outrigger_model::{MirroredKind, kinds::PrinterColumn};
use outrigger_tables::Table;
use serde_json::{Value, json};

/// Objects by collection and name. Each is laid over its collection's `base`, and one with a finalizer is then deleted.
/// What follows a `?` only tells two entries for one collection apart. `~90~` is the time 90 seconds ago.
const OBJECTS: &str = r#"
/api/v1/namespaces:
  leaving: {metadata: {finalizers: [a.dev/hold]}}
/api/v1/namespaces/default/serviceaccounts:
  default: {}
  keyed: {secrets: [{name: a}, {name: b}]}
/api/v1/namespaces/default/configmaps:
  empty: {}
  full: {data: {a: b, c: d}, binaryData: {e: AA==}}
/api/v1/namespaces/default/secrets:
  opaque: {data: {a: AA==}}
/api/v1/namespaces/default/pods:
  base: {spec: {containers: [{name: a, image: a}, {name: b, image: b}]}}
  pending: {}
  gated: {spec: {schedulingGates: [{name: a.dev/wait}]}}
  nominated: {status: {nominatedNodeName: far}}
  running:
    spec: {nodeName: near, readinessGates: [{conditionType: a.dev/a}, {conditionType: a.dev/b}]}
    status:
      phase: Running
      podIPs: [{ip: 10.0.0.1}, {ip: "fd00::1"}]
      conditions: [{type: a.dev/a, status: "True"}, {type: a.dev/b, status: "False"}]
      containerStatuses:
      - {name: a, ready: true, state: {running: {}}, restartCount: 2, lastState: {terminated: {finishedAt: "~303~"}}}
      - {name: b, state: {running: {}}, restartCount: 1, lastState: {terminated: {finishedAt: "~9000~"}}}
  crashing:
    status:
      containerStatuses:
      - {name: a, state: {waiting: {reason: CrashLoopBackOff}}, restartCount: 4}
      - {name: b, state: {terminated: {reason: Error, exitCode: 1}}}
  killed: {status: {containerStatuses: [{name: a, state: {terminated: {signal: 9, exitCode: 137}}}]}}
  exited:
    status: {containerStatuses: [{name: a, state: {terminated: {exitCode: 3}}, lastState: {terminated: {finishedAt: "~5~"}}}]}
  evicted: {status: {phase: Failed, reason: Evicted}}
  half-done:
    status:
      conditions: [{type: Ready, status: "True"}]
      containerStatuses: [{name: a, state: {terminated: {reason: Completed}}}, {name: b, ready: true, state: {running: {}}}]
  half-ready:
    status:
      containerStatuses: [{name: a, state: {terminated: {reason: Completed}}}, {name: b, ready: true, state: {running: {}}}]
  half-failed:
    status:
      containerStatuses:
      - {name: a, state: {terminated: {reason: Completed}}}
      - {name: b, state: {terminated: {reason: OOMKilled, exitCode: 137}}}
  leaving: {metadata: {finalizers: [a.dev/hold]}, status: {phase: Running}}
  leaving-done: {metadata: {finalizers: [a.dev/hold]}, status: {phase: Succeeded}}
  lost: {metadata: {finalizers: [a.dev/hold]}, status: {phase: Running, reason: NodeLost}}
/api/v1/namespaces/default/pods?with=init:
  base:
    spec:
      containers: [{name: a, image: a}]
      initContainers: [{name: i, image: i}, {name: s, image: s, restartPolicy: Always}]
  init-waits: {status: {initContainerStatuses: [{name: i, state: {waiting: {reason: PodInitializing}}}]}}
  init-pulls: {status: {initContainerStatuses: [{name: i, state: {waiting: {reason: ErrImagePull}}}]}}
  init-killed: {status: {initContainerStatuses: [{name: i, state: {terminated: {signal: 9, exitCode: 137}}}]}}
  init-fails:
    status:
      initContainerStatuses:
      - {name: i, state: {terminated: {reason: Error, exitCode: 1}}, restartCount: 3, lastState: {terminated: {finishedAt: "~70~"}}}
      - {name: s, restartCount: 10}
      containerStatuses: [{name: a, state: {waiting: {reason: PodInitializing}}, restartCount: 100}]
  sidecar-starts:
    status: {initContainerStatuses: [{name: i, state: {terminated: {}}, restartCount: 1}, {name: s, state: {running: {}}, restartCount: 2}]}
  sidecar-runs:
    status:
      phase: Running
      initContainerStatuses:
      - {name: i, state: {terminated: {}}, restartCount: 1, lastState: {terminated: {finishedAt: "~10~"}}}
      - {name: s, started: true, ready: true, state: {running: {}}, restartCount: 2, lastState: {terminated: {finishedAt: "~700~"}}}
      containerStatuses: [{name: a, ready: true, state: {running: {}}, restartCount: 4}]
  sidecar-crashes:
    status:
      conditions: [{type: Initialized, status: "True"}]
      initContainerStatuses:
      - {name: i, state: {terminated: {}}, restartCount: 1}
      - {name: s, state: {waiting: {reason: CrashLoopBackOff}}, restartCount: 2}
      containerStatuses: [{name: a, ready: true, state: {running: {}}}]
/apis/apps/v1/namespaces/default/deployments:
  base: {spec: {selector: {matchLabels: {app: a}}, template: POD}}
  new: {}
  rolling:
    spec:
      replicas: 5
      selector:
        matchExpressions:
        - {key: tier, operator: In, values: [web, db]}
        - {key: gone, operator: DoesNotExist}
        - {key: app-b, operator: NotIn, values: [b]}
        - {key: zone, operator: Exists}
    status: {replicas: 6, readyReplicas: 3, updatedReplicas: 4, availableReplicas: 2}
/apis/apps/v1/namespaces/default/statefulsets:
  db: {spec: {replicas: 3, selector: {matchLabels: {app: a}}, template: POD}, status: {replicas: 2, readyReplicas: 1}}
/apis/apps/v1/namespaces/default/replicasets:
  web: {spec: {replicas: 3, selector: {matchLabels: {app: a}}, template: POD}, status: {replicas: 2, readyReplicas: 1}}
/apis/apps/v1/namespaces/default/daemonsets:
  base: {spec: {selector: {matchLabels: {app: a}}, template: POD}}
  new: {}
  some:
    spec: {template: {spec: {nodeSelector: {os: linux, disk: ssd}}}}
    status: {desiredNumberScheduled: 5, currentNumberScheduled: 4, numberReady: 3, updatedNumberScheduled: 2, numberAvailable: 1}
/apis/batch/v1/namespaces/default/jobs:
  base: {spec: {template: ONCE}}
  new: {}
  wide: {spec: {parallelism: 3}, status: {startTime: "~200~", succeeded: 1}}
  single: {spec: {parallelism: 1}}
  paused: {spec: {suspend: true}, status: {conditions: [{type: Suspended, status: "True"}]}}
  failing: {status: {startTime: "~200~", conditions: [{type: FailureTarget, status: "True"}]}}
  passing: {status: {startTime: "~200~", conditions: [{type: SuccessCriteriaMet, status: "True"}]}}
  failed: {status: {startTime: "~200~", conditions: [{type: FailureTarget, status: "True"}, {type: Failed, status: "True"}]}}
  leaving: {metadata: {finalizers: [a.dev/hold]}}
  done:
    metadata: {finalizers: [a.dev/hold]}
    spec: {completions: 2}
    status:
      startTime: "~4000~"
      completionTime: "~3850~"
      succeeded: 2
      conditions: [{type: SuccessCriteriaMet, status: "True"}, {type: Complete, status: "True"}]
/apis/batch/v1/namespaces/default/cronjobs:
  base: {spec: {schedule: "0 * * * *", jobTemplate: {spec: {template: ONCE}}}}
  new: {}
  busy: {spec: {suspend: true, timeZone: Etc/UTC}, status: {lastScheduleTime: "~600~", active: [{name: a}]}}
/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers:
  base: {spec: {maxReplicas: 9, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}}
  new: {}
  resources:
    spec:
      minReplicas: 2
      metrics:
      - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}
      - {type: ContainerResource, containerResource: {name: memory, container: a, target: {type: AverageValue, averageValue: 1Gi}}}
      - {type: Pods, pods: {metric: {name: a}, target: {type: AverageValue, averageValue: 1k}}}
    status:
      currentReplicas: 3
      currentMetrics:
      - {type: Resource, resource: {name: cpu, current: {averageUtilization: 45}}}
      - {type: ContainerResource, containerResource: {name: memory, container: a, current: {averageValue: 300Mi}}}
  averages:
    spec:
      metrics:
      - {type: Pods, pods: {metric: {name: a}, target: {type: AverageValue, averageValue: 1k}}}
      - {type: External, external: {metric: {name: a}, target: {type: AverageValue, averageValue: "30"}}}
    status: {currentMetrics: [{type: Pods, pods: {metric: {name: a}, current: {averageValue: 500m}}}]}
  object:
    spec: {metrics: [{type: Object, object: {describedObject: {kind: Service, name: a}, metric: {name: a}, target: {type: Value, value: "7"}}}]}
    status: {currentMetrics: [{type: Object, object: {metric: {name: a}, current: {value: "5"}}}]}
/apis/autoscaling/v1/namespaces/kube-public/horizontalpodautoscalers:
  old:
    spec: {maxReplicas: 9, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}, targetCPUUtilizationPercentage: 60}
    status: {currentCPUUtilizationPercentage: 45}
/apis/policy/v1/namespaces/default/poddisruptionbudgets:
  least: {spec: {minAvailable: 2}, status: {disruptionsAllowed: 1}}
  most: {spec: {maxUnavailable: "25%"}}
/api/v1/namespaces/default/services:
  base: {spec: {ports: [{name: a, port: 80}, {name: b, port: 53, protocol: UDP}]}}
  inner: {spec: {selector: {tier: web, app: a}, externalIPs: [192.0.2.1, 192.0.2.2]}}
  headless: {spec: {clusterIP: None, ports: []}}
  node: {spec: {type: NodePort}}
  alias: {spec: {type: ExternalName, externalName: a.example}}
  waiting: {spec: {type: LoadBalancer}}
  balanced:
    spec: {type: LoadBalancer, externalIPs: [192.0.2.1]}
    status: {loadBalancer: {ingress: [{hostname: long-name.a.example}, {ip: 192.0.2.9, hostname: b.example}, {ip: 192.0.2.9}]}}
/api/v1/namespaces/default/endpoints:
  empty: {}
  unready: {subsets: [{notReadyAddresses: [{ip: 10.0.0.1}], ports: [{port: 80}]}]}
  portless: {subsets: [{addresses: [{ip: 10.0.0.1}, {ip: "fd00::1"}]}]}
  many: {subsets: [{addresses: [{ip: 10.0.0.1}, {ip: "fd00::1"}], ports: [{name: a, port: 80}, {name: b, port: 81}, {name: c, port: 82}]}]}
/apis/discovery.k8s.io/v1/namespaces/default/endpointslices:
  empty: {addressType: IPv6}
  many:
    addressType: IPv4
    ports: [{name: a, port: 80}, {name: b}, {}, {name: d, port: 83}]
    endpoints: [{addresses: [10.0.0.1, 10.0.0.2]}, {addresses: [10.0.0.3, 10.0.0.4, 10.0.0.5]}]
/apis/networking.k8s.io/v1/namespaces/default/ingresses:
  base: {spec: {defaultBackend: {service: {name: a, port: {number: 80}}}}}
  any: {}
  few: {spec: {rules: [{host: a.example}, {}, {host: b.example}, {host: c.example}]}}
  many:
    spec: {ingressClassName: edge, tls: [{}], rules: [{host: a.example}, {}, {host: b.example}, {host: c.example}, {host: d.example}]}
    status: {loadBalancer: {ingress: [{hostname: long-name.a.example}, {ip: 192.0.2.9}]}}
/apis/networking.k8s.io/v1/namespaces/default/networkpolicies:
  all: {spec: {}}
  some: {spec: {podSelector: {matchLabels: {app: a}}}}
/api/v1/nodes:
  new: {}
  down: {status: {conditions: [{type: Ready, status: Unknown}]}}
  cordoned:
    metadata: {labels: {node-role.kubernetes.io/worker: "", node-role.kubernetes.io/edge: "", kubernetes.io/role: gpu}}
    spec: {unschedulable: true}
    status:
      conditions: [{type: DiskPressure, status: "False"}, {type: Ready, status: "True"}]
      addresses: [{type: ExternalIP, address: 192.0.2.1}, {type: InternalIP, address: 10.0.0.1}, {type: InternalIP, address: 10.0.0.2}]
      nodeInfo: {kubeletVersion: v1.34.0, osImage: Debian, kernelVersion: 6.1.0, architecture: amd64, containerRuntimeVersion: "crun://1"}
/api/v1/persistentvolumes:
  base: {spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOncePod], csi: {driver: a.dev, volumeHandle: a}}}
  free: {}
  leaving: {metadata: {finalizers: [a.dev/hold], annotations: {volume.beta.kubernetes.io/storage-class: old}}}
  bound:
    spec:
      accessModes: [ReadWriteMany, ReadWriteOnce, ReadOnlyMany]
      claimRef: {namespace: default, name: bound}
      storageClassName: fast
      volumeAttributesClassName: gold
    status: {phase: Failed, reason: Broken}
/api/v1/namespaces/default/persistentvolumeclaims:
  base: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}}
  new: {}
  named: {spec: {volumeName: free}}
  leaving: {metadata: {finalizers: [a.dev/hold]}}
  bound:
    spec: {volumeName: bound, storageClassName: fast, volumeMode: Block, volumeAttributesClassName: gold}
    status: {phase: Bound, capacity: {storage: 2Gi}, accessModes: [ReadWriteMany]}
/apis/storage.k8s.io/v1/storageclasses:
  plain: {provisioner: a.dev/disk}
  fast: {provisioner: a.dev/disk, reclaimPolicy: Retain, volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true}
/api/v1/namespaces/default/events:
  base: {involvedObject: {kind: Pod, namespace: default}, type: Warning, reason: Failed, message: " it broke\n"}
  bare: {}
  once: {firstTimestamp: "~400~", source: {component: kubelet}}
  often:
    involvedObject: {name: web, fieldPath: "spec.containers{a}"}
    source: {component: kubelet, host: near}
    firstTimestamp: "~4000~"
    lastTimestamp: "~30~"
    count: 7
  series:
    eventTime: "2020-01-01T00:00:00.000000Z"
    series: {count: 4, lastObservedTime: "2024-01-01T00:00:00.000000Z"}
    action: Bind
    reportingComponent: a.dev/scheduler
    reportingInstance: first
/apis/rbac.authorization.k8s.io/v1/namespaces/default/rolebindings:
  team:
    roleRef: {kind: Role, name: reader}
    subjects: [{kind: User, name: b}, {kind: User, name: a}, {kind: Group, name: g}, {kind: ServiceAccount, name: s}]
/apis/rbac.authorization.k8s.io/v1/clusterrolebindings:
  nobody: {roleRef: {kind: ClusterRole, name: view}}
/apis/coordination.k8s.io/v1/namespaces/default/leases:
  free: {}
  held: {spec: {holderIdentity: me}}
/apis/apiextensions.k8s.io/v1/customresourcedefinitions:
  base: {spec: {group: a.dev, scope: Cluster}}
  plains.a.dev: {spec: {names: {plural: plains, kind: Plain}, versions: [{name: v1, served: true, storage: true, schema: ANY}]}}
  widgets.a.dev:
    spec:
      names: {plural: widgets, kind: Widget}
      versions:
      - name: v1
        served: true
        storage: true
        schema: ANY
        additionalPrinterColumns:
        - {name: Text, type: string, jsonPath: .spec.it}
        - {name: Whole, type: integer, jsonPath: .spec.it}
        - {name: Number, type: number, jsonPath: .spec.it, priority: 1}
        - {name: Flag, type: boolean, jsonPath: .spec.it, priority: 2}
        - {name: Since, type: date, jsonPath: .spec.it}
        - {name: Label, type: string, jsonPath: '.metadata.labels.a\.dev/part-of'}
        - {name: Quoted, type: string, jsonPath: ".metadata.labels['a\\.dev/part-of']"}
        - {name: Ready, type: string, jsonPath: '.spec.all[?(@.type=="Ready")].status'}
        - {name: Spaced, type: string, jsonPath: ".spec.all[?(@.my-key == 'a.b')].type"}
        - {name: Other, type: string, jsonPath: '.spec.all[?(@.status!="False")].type'}
        - {name: Large, type: string, jsonPath: '.spec.all[?(@.size>=2)].type'}
        - {name: Has, type: string, jsonPath: '.spec.all[?(@.size)].type'}
        - {name: Each, type: string, jsonPath: '.spec.all[*].status'}
        - {name: Last, type: string, jsonPath: '.spec.all[-1].type'}
        - {name: Tail, type: string, jsonPath: '.spec.all[1:].type'}
        - {name: Star, type: string, jsonPath: '.metadata.labels.*'}
/apis/a.dev/v1/plains:
  one: {apiVersion: a.dev/v1, kind: Plain}
/apis/a.dev/v1/widgets:
  base: {apiVersion: a.dev/v1, kind: Widget}
  empty: {}
  full:
    metadata: {labels: {a.dev/part-of: shop}}
    spec:
      it: {b: [1, two], a: true}
      all: [{type: First}, {type: Synced, status: "False", size: 1, my-key: a.b}, {type: Ready, status: "True", size: 2}]
  list: {spec: {it: [a, b]}}
  nothing: {spec: {it: null}}
  blank: {spec: {it: ""}}
  word: {spec: {it: soon}}
  whole: {spec: {it: 3}}
  fraction: {spec: {it: 2.5}}
  flag: {spec: {it: true}}
  future: {spec: {it: "~-900~"}}
  seconds: {spec: {it: "~100~"}}
  minutes: {spec: {it: "~500~"}}
  many-minutes: {spec: {it: "~10000~"}}
  hours: {spec: {it: "~20000~"}}
  round-hours: {spec: {it: "~14400~"}}
  many-hours: {spec: {it: "~170000~"}}
  days: {spec: {it: "~190000~"}}
  many-days: {spec: {it: "~60000000~"}}
  years: {spec: {it: "~70000000~"}}
  many-years: {spec: {it: "~260000000~"}}
"#;

/// Words in `OBJECTS`, and what they stand for.
const PARTS: [(&str, &str); 3] = [
    (
        "POD",
        "{metadata: {labels: {app: a, tier: web, zone: z}}, spec: {containers: [{name: a, image: i}, {name: b, image: j}]}}",
    ),
    ("ONCE", "{spec: {restartPolicy: Never, containers: [{name: a, image: i}]}}"),
    ("ANY", "{openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}"),
];

fn collections() -> serde_json::Map<String, Value> {
    let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap();
    let piece = |piece: &str| match piece.parse() {
        Ok(seconds) => (now - SignedDuration::from_secs(seconds)).to_string(),
        Err(_) => PARTS.iter().fold(piece.to_owned(), |text, (word, part)| text.replace(word, part)),
    };
    serde_saphyr::from_str(&OBJECTS.split('~').map(piece).collect::<String>()).unwrap()
}

fn lay_over(base: &mut Value, top: &Value) {
    match top.as_object() {
        Some(fields) if base.is_object() => fields.iter().for_each(|(key, value)| lay_over(&mut base[key], value)),
        _ => *base = top.clone(),
    }
}

async fn create(kube: &KubeApiServer, path: &str, objects: &Value) {
    until(&format!("{path} is served"), async || {
        kube.send("GET", path, &Value::Null).await.unwrap().status.is_success()
    })
    .await;
    for (name, own) in objects.as_object().unwrap().iter().filter(|(name, _)| *name != "base") {
        let mut object = objects["base"].clone();
        lay_over(&mut object, own);
        object["metadata"]["name"] = json!(name);
        kube.call("POST", path, &object).await;
        if let Some(status) = object.get("status") {
            kube.call("PATCH", &format!("{path}/{name}/status"), &json!({"status": status})).await;
        }
        if object["metadata"]["finalizers"].is_array() {
            kube.call("DELETE", &format!("{path}/{name}"), &Value::Null).await;
        }
    }
}

/// Each way in which our table of a collection differs from the real one.
async fn differences(kube: &KubeApiServer, path: &str, definitions: &[Value]) -> Vec<String> {
    let group = path.strip_prefix("/apis/").map_or("", |rest| rest.split('/').next().unwrap());
    let kind = MirroredKind::new(path.rsplit('/').next().unwrap(), group).unwrap();
    let definition = definitions.iter().find(|it| it["metadata"]["name"] == kind.as_str());
    let custom = definition.and_then(|it| it.pointer("/spec/versions/0/additionalPrinterColumns"));
    let custom: Vec<PrinterColumn> = custom.map(|it| serde_json::from_value(it.clone()).unwrap()).unwrap_or_default();
    let ours = Table::of(kind, &custom);

    let before = Timestamp::now().as_second();
    let real = kube.table(path).await;
    let moments: Vec<_> =
        (before..=Timestamp::now().as_second()).map(|it| Timestamp::from_second(it).unwrap()).collect();

    // The mirror has no data of a Secret.
    let is_ours =
        |column: &Value| column["name"] != "Name" && (kind.as_str() != "secrets.core" || column["name"] != "Data");
    let columns: Vec<_> =
        real["columnDefinitions"].as_array().unwrap().iter().enumerate().filter(|(_, it)| is_ours(it)).collect();
    assert_eq!(
        ours.columns().iter().map(|it| json!([it.name, it.r#type, it.priority])).collect::<Vec<_>>(),
        columns.iter().map(|(_, it)| json!([it["name"], it["type"], it["priority"]])).collect::<Vec<_>>(),
        "{path}"
    );

    let rows = real["rows"].as_array().unwrap();
    assert!(!rows.is_empty(), "{path}");
    let mut differences = Vec::new();
    for row in rows {
        let candidates: Vec<_> = moments.iter().map(|now| ours.cells(&row["object"], *now)).collect();
        for (at, (real_at, column)) in columns.iter().enumerate() {
            let (name, wanted) = (&row["object"]["metadata"]["name"], &row["cells"][*real_at]);
            if !candidates.iter().any(|cells| cells[at] == *wanted) {
                differences.push(format!("{kind:?} {name} {}: {}, not {wanted}", column["name"], candidates[0][at]));
            }
        }
    }
    differences
}

#[tokio::test]
async fn each_kind_has_the_columns_and_cells_that_kubernetes_gives_it() {
    let kube = KubeApiServer::start().await;
    let mut wrong = Vec::new();
    for (key, objects) in &collections() {
        let path = key.split('?').next().unwrap();
        create(&kube, path, objects).await;
        let definitions = kube.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await;
        wrong.extend(differences(&kube, path, &definitions).await);
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
