# Dumps a database on one machine, asks a person, and stores the dump on another. docs/workflows.md explains it.
apiVersion: outrigger.dev/v1
kind: Workflow
metadata: {name: backup}
spec:
  steps:
    - name: dump
      placement: {machine: db-1}
      script: |
        #!/bin/bash
        set -euo pipefail
        pg_dump app | gzip > "$OUTRIGGER_ARTIFACTS/app.sql.gz"
        echo "DAY=$(date +%F)" >> "$OUTRIGGER_OUTPUT"
    - name: check
      needs: [dump]
      approval: {message: Replace the copy in the vault?, timeout: 24h}
    - name: store
      needs: [dump, check]
      placement: {machine: vault}
      envFrom: {DAY: dump.DAY}
      script: cp "$OUTRIGGER_INPUTS/dump/app.sql.gz" "/backups/$DAY.sql.gz"
    - name: tell
      needs: [store]
      when: failure
      job: page-someone
---
apiVersion: outrigger.dev/v1
kind: Job
metadata: {name: page-someone}
spec:
  script: echo "The backup in run $OUTRIGGER_WORKFLOW_RUN has failed."
