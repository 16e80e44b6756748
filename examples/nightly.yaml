# Every night on each machine, five at a time.
apiVersion: outrigger.dev/v1
kind: Job
metadata: {name: nightly}
spec:
  script: |
    echo "backing up $(hostname), attempt $OUTRIGGER_ATTEMPT"
  rollout: {maxParallel: 5, offline: wait}
  timeout: 30m
  retry: {attempts: 3, backoff: 1m}
  schedule: {cron: "30 2 * * *", timeZone: Europe/Berlin, startDeadline: 6h}
