//! Pages of the fleet's Deployments with 1,000 clusters, beside 100.

use std::time::Instant;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use outrigger_client::{Client, Kind, Resource, Role};
use outrigger_e2e::{Reply, Stack, send, until};
use outrigger_proto::v1::{KindReport, KubernetesKind, ObjectChange, ReportRequest, WriteRequest, kind_report::State};
use serde_json::{Value, json};

use crate::{
    paced::millis,
    report::{Report, percentile},
};

const PEER: &str = "100 clusters";
const KIND: &str = "deployments.apps";
/// In each cluster.
const OBJECTS: usize = 100;
const PAGE: usize = 500;
const SAMPLES: usize = 15;
/// Each with its `Accept`, and the field that has a page's objects.
const FORMATS: [(&str, &str, &str); 2] =
    [("JSON", "application/json", "items"), ("a Table", "application/json;as=Table;v=v1;g=meta.k8s.io", "rows")];

fn cluster_name(index: usize) -> String {
    format!("c{index:04}")
}

/// About 2 kB, with the defaults and the status that Kubernetes adds.
fn deployment(index: usize) -> ObjectChange {
    let (namespace, name, at) = (format!("team-{}", index % 10), format!("service-{index}"), "2025-03-01T12:00:00Z");
    let labels = json!({"app.kubernetes.io/name": name, "app.kubernetes.io/part-of": namespace, "tier": "back"});
    let probe = json!({
        "httpGet": {"path": "/healthz", "port": 8080, "scheme": "HTTP"},
        "timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3,
    });
    let container = json!({
        "name": "main", "image": format!("registry.example.com/{name}:1.4.2"), "imagePullPolicy": "IfNotPresent",
        "ports": [{"name": "http", "containerPort": 8080, "protocol": "TCP"}],
        "env": [{"name": "LOG_LEVEL", "value": "info"}, {"name": "DATABASE_HOST", "value": "db.example.com"}],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "512Mi"}},
        "livenessProbe": probe, "readinessProbe": probe,
        "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
    });
    let pod = json!({
        "containers": [container], "restartPolicy": "Always", "terminationGracePeriodSeconds": 30,
        "dnsPolicy": "ClusterFirst", "securityContext": {}, "schedulerName": "default-scheduler",
    });
    let metadata = json!({
        "name": name, "namespace": namespace, "uid": format!("00000000-0000-4000-8000-{index:012}"),
        "resourceVersion": "48213", "generation": 4, "creationTimestamp": at, "labels": labels,
        "annotations": {"deployment.kubernetes.io/revision": "4"},
    });
    let spec = json!({
        "replicas": 3, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "25%", "maxSurge": "25%"}},
        "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600,
    });
    let conditions = [("Available", "MinimumReplicasAvailable"), ("Progressing", "NewReplicaSetAvailable")].map(
        |(kind, reason)| {
            json!({"type": kind, "status": "True", "reason": reason, "lastUpdateTime": at, "lastTransitionTime": at})
        },
    );
    let status = json!({
        "observedGeneration": 4, "replicas": 3, "updatedReplicas": 3, "readyReplicas": 3, "availableReplicas": 3,
        "conditions": conditions,
    });
    let object =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec, "status": status});
    ObjectChange { namespace, name, json: object.to_string() }
}

/// The client of a cluster's operator, which has reported that it is in sync.
async fn operator(stack: &Stack, index: usize) -> anyhow::Result<Client> {
    let client = stack.client_as(&stack.token(Role::Operator, "", &cluster_name(index)).await);
    let served =
        json!({"group": "apps", "version": "v1", "kind": "Deployment", "plural": "deployments", "namespaced": true});
    let kind = KindReport {
        source: Some(KubernetesKind { api_version: "apps/v1".into(), kind: "Deployment".into() }),
        kind: KIND.into(),
        state: State::Synced.into(),
        served: served.to_string(),
        ..KindReport::default()
    };
    client.report_mirror(ReportRequest { kinds: vec![kind], ..ReportRequest::default() }).await?;
    Ok(client)
}

/// Copies the first cluster's objects to all others. Writing them would take minutes, and leave the same rows.
/// A cluster's rows lie apart, as they do once each has changed a few times.
async fn copy_first_cluster(stack: &Stack) -> anyhow::Result<()> {
    let (sql, _connection) = stack.sql("database-superuser.url").await;
    let same = "project, kind, namespace, name, labels, generation, revision, created_at, spec, status, digest";
    let copy = format!(
        "INSERT INTO resources (cluster, location, scope, uid, {same})
         SELECT other, other, other, gen_random_uuid(), {same}
         FROM resources, (SELECT name AS other FROM resources WHERE kind = 'Cluster') clusters
         WHERE kind = '{KIND}' AND other <> cluster AND other ~ '^c[0-9]+$' ORDER BY name, other"
    );
    for statement in [copy.as_str(), "VACUUM ANALYZE", "CHECKPOINT"] {
        sql.batch_execute(statement).await?;
    }
    Ok(())
}

struct Fleet {
    stack: Stack,
    clusters: usize,
    url: String,
    token: String,
}

impl Fleet {
    async fn of_size(clusters: usize) -> anyhow::Result<Self> {
        let stack = Stack::start_with(&["--no-agent"], &[("CONTROL__CLUSTERS__OFFLINE_AFTER", "24h")]).await;
        let spec = json!({"mirror": [{"apiVersion": "apps/v1", "kind": "Deployment"}]});
        let all: Vec<_> = (0..clusters).map(|n| Resource::new(Kind::Cluster, cluster_name(n), spec.clone())).collect();
        stack.client.apply(&all).await?;
        let reports = stream::iter(1..clusters).map(|index| operator(&stack, index)).buffer_unordered(8);
        reports.map_ok(drop).try_collect::<()>().await?;
        let write = WriteRequest { kind: KIND.into(), changes: (0..OBJECTS).map(deployment).collect(), fence: 0 };
        let refusals = operator(&stack, 0).await?.write_mirror(write).await?.concat();
        ensure!(refusals.is_empty(), "an object was refused: {refusals}");
        copy_first_cluster(&stack).await?;

        let url = format!("{}/k8s/fleet/apis/apps/v1/deployments?limit={PAGE}", stack.fact("/gateway"));
        let mut fleet = Self { stack, clusters, url, token: String::new() };
        fleet.renew_token().await?;
        let is_current = |reply: Reply| reply.status == 200 && !reply.headers.contains_key("warning");
        until("every cluster is in sync", async || fleet.get("", "application/json").await.is_ok_and(is_current)).await;
        Ok(fleet)
    }

    async fn renew_token(&mut self) -> anyhow::Result<()> {
        self.token = self.stack.client.token_for("fleet").await?.0;
        Ok(())
    }

    async fn get(&self, query: &str, accept: &str) -> anyhow::Result<Reply> {
        let request = http::Request::get(format!("{}{query}", self.url)).header("accept", accept);
        send(request.header("authorization", format!("Bearer {}", self.token)), "").await
    }

    /// Each page to measure, with its query and how many objects it has.
    async fn pages(&self) -> anyhow::Result<[(&'static str, String, usize); 3]> {
        let mut halfway = String::new();
        for _ in 0..self.clusters * OBJECTS / PAGE / 2 {
            let accept = "application/json;as=PartialObjectMetadataList;v=v1;g=meta.k8s.io";
            let page = self.get(&halfway, accept).await?.json(200);
            let next = page["metadata"]["continue"].as_str().context("the list ended early")?;
            halfway =
                format!("&continue={}", url::form_urlencoded::byte_serialize(next.as_bytes()).collect::<String>());
        }
        let of_one = format!("&labelSelector=outrigger.dev/cluster%3D{}", cluster_name(self.clusters / 2));
        Ok([
            ("The first page of 500", String::new(), PAGE),
            ("A page of 500, halfway", halfway, PAGE),
            ("The page of one cluster", of_one, OBJECTS),
        ])
    }

    async fn time(&self, query: &str, accept: &str, field: &str, objects: usize) -> anyhow::Result<f64> {
        let began = Instant::now();
        let reply = self.get(query, accept).await?;
        let took = millis(began.elapsed());
        let page: Value = reply.json(200);
        ensure!(page[field].as_array().map(Vec::len) == Some(objects), "a page does not have {objects} {field}");
        Ok(took)
    }
}

pub async fn measure(report: &mut Report, rounds: u32) -> anyhow::Result<()> {
    let (mut small, mut large) = (Fleet::of_size(100).await?, Fleet::of_size(1000).await?);
    let (small_pages, large_pages) = (small.pages().await?, large.pages().await?);
    for _ in 0..rounds {
        small.renew_token().await?;
        large.renew_token().await?;
        for ((work, in_small, objects), (_, in_large, _)) in small_pages.iter().zip(&large_pages) {
            for (format, accept, field) in FORMATS {
                let (mut theirs, mut ours) = (Vec::new(), Vec::new());
                for _ in 0..SAMPLES {
                    theirs.push(small.time(in_small, accept, field, *objects).await?);
                    ours.push(large.time(in_large, accept, field, *objects).await?);
                }
                let medians = [percentile(&theirs, 50), percentile(&ours, 50)];
                report.of(format!("{work}, as {format}"), "ms").beside(PEER, medians).at_most(1.5);
            }
        }
    }
    Ok(())
}
