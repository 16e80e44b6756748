# What 0.1.0 holds when e2e/upgrade begins. That fills in @WORK@ and @ORIGIN@.
# Some have no placement on purpose: 0.1.0 needed none, and `migrate` must keep them working.
- apiVersion: outrigger.dev/v1
  kind: Job
  metadata: {name: tick}
  spec:
    script: echo "$OUTRIGGER_RUN" | tee -a @WORK@/tick.ledger
    placement: {machine: c}
    schedule: {cron: "*/2 * * * * *"}
- apiVersion: outrigger.dev/v1
  kind: Job
  metadata: {name: long}
  spec:
    script: |
      until [ -e @WORK@/finish ]; do
        echo "line $((line += 1))"
        sleep 0.2
      done | tee -a @WORK@/long.ledger
    placement: {machine: c}
- apiVersion: outrigger.dev/v1
  kind: Job
  metadata: {name: shout}
  spec:
    script: echo "$WORD" | tr a-z A-Z
    secrets: {WORD: word}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: everywhere}
  spec: {url: "http://@ORIGIN@"}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: alone}
  spec: {url: "http://@ORIGIN@", placement: {machine: c}}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: python}
  spec: {url: "http://@ORIGIN@", placement: {machine: old-node}}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: raw}
  spec: {url: "tcp://@ORIGIN@", placement: {machine: c}}
- apiVersion: outrigger.dev/v1
  kind: Provider
  metadata: {name: model}
  spec:
    url: http://@ORIGIN@/v1
    placement: {labels: {gpu: "true"}}
    models: [small]
    upstreamTokenSecretRef: origin-token
