# outrigger apply -f examples/job.yaml
# outrigger run job/hello
apiVersion: outrigger.dev/v1
kind: Job
metadata:
  name: hello
  labels: {team: ops}
spec:
  script: |
    echo "$GREETING from $(uname -n), attempt $OUTRIGGER_ATTEMPT"
  env: {GREETING: Hello}
  timeout: 1m
  retry: {attempts: 3, backoff: 10s}
