- {apiVersion: outrigger.dev/v1, kind: Project, metadata: {name: other}, spec: {description: A second one}}
- apiVersion: outrigger.dev/v1
  kind: Object
  metadata: {name: flag, cluster: berlin, namespace: web, labels: {team: web}}
  spec: {big: 1.10, text: "a\0b ü", list: [null, true, -3]}
- apiVersion: outrigger.dev/v1
  kind: Job
  metadata: {name: leap, labels: {team: ops}}
  spec:
    script: test "$WORD" = s3cret-value && echo "$GREETING"
    env: {GREETING: hello}
    secrets: {WORD: word}
    workingDir: /
    placement: {cluster: berlin, labels: {gpu: "true"}}
    priority: 3
    concurrency: {key: db, limit: 2}
    timeout: 10m
    retry: {attempts: 3, backoff: 1s, onLost: true}
    lostAfter: 1h
    schedule: {cron: "30 2 29 2 *", timeZone: Europe/Berlin, overlap: queue, missed: skip, startDeadline: 1s, jitter: 1s}
- apiVersion: outrigger.dev/v1
  kind: Job
  metadata: {name: everywhere}
  spec: {command: [echo, here], rollout: {maxParallel: 1, maxFailures: 2, offline: wait}}
- apiVersion: outrigger.dev/v1
  kind: Run
  metadata: {name: queued}
  spec: {command: [echo, at last], placement: {machine: latecomer}}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: llama}
  spec:
    url: http://127.0.0.1:9/v1
    placement: {machine: absent}
    models: [small]
    capacity: 4
    queue: {limit: 5, timeout: 3s}
    health: {path: /health, interval: 20s, timeout: 2s}
    hostHeader: preserve
    upstreamTokenSecretRef: word
- apiVersion: outrigger.dev/v1
  kind: AlertRule
  metadata: {name: nobody}
  spec: {selector: {team: nobody}, events: [Failed, Recovered], targets: [{kind: slack, webhookSecretRef: word}]}
- apiVersion: outrigger.dev/v1
  kind: Cluster
  metadata: {name: paris}
  spec: {mirror: [{apiVersion: apps/v1, kind: Deployment}]}
- apiVersion: outrigger.dev/v1
  kind: Module
  metadata: {name: motd}
  spec:
    source:
      inline: |
        variable "greeting" {}
        resource "command" "motd" {
          check   = "grep -q ${var.greeting} motd"
          apply   = "echo ${var.greeting} >motd"
          destroy = "rm motd"
        }
        output "greeting" { value = var.greeting }
- {apiVersion: outrigger.dev/v1, kind: Gate, metadata: {name: polite}, spec: {schema: {required: [greeting]}}}
- {apiVersion: outrigger.dev/v1, kind: RemediationPolicy, metadata: {name: calm, cluster: berlin}, spec: {cosmetic: NoOp}}
- apiVersion: outrigger.dev/v1
  kind: Architecture
  metadata: {name: motd, cluster: berlin}
  spec:
    source: {name: motd}
    bindings: {greeting: hello}
    gate: polite
    placement: {machine: branch}
    remediationPolicyRef: calm
    interval: 3650d
    deletionPolicy: Destroy
- apiVersion: outrigger.dev/v1
  kind: Dependency
  metadata: {name: later, cluster: berlin}
  spec: {from: {name: app}, to: {name: motd}, kind: Influences}
