# Prometheus rules. Each service's scrape job is expected to have a name that starts with `outrigger`.
groups:
  - name: outrigger
    rules:
      - alert: OutriggerServiceDown
        expr: up{job=~"outrigger.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} does not answer"
      - alert: OutriggerServiceNotReady
        expr: outrigger_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} at {{ $labels.instance }} admits no requests"
          description: Its /readyz, or `outrigger status`, says what it lacks.
      - alert: OutriggerCallsFail
        expr: |
          sum by (job) (rate(outrigger_grpc_calls_total{code=~"Internal|Unknown|Unavailable|DataLoss"}[5m]))
            / sum by (job) (rate(outrigger_grpc_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.job }} fail"
      - alert: OutriggerGatewayFails
        expr: |
          sum(rate(outrigger_gateway_requests_total{status="5xx"}[5m])) / sum(rate(outrigger_gateway_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gateway's requests fail"
          description: "`outrigger get providers` shows which have no node."
      - alert: OutriggerRunsWait
        expr: max(outrigger_queue_oldest_age_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A run has waited {{ $value | humanizeDuration }} for a worker
          description: "`outrigger describe run NAME` says why."
      - alert: OutriggerSlotsFull
        expr: max(outrigger_worker_slots_used) / max(outrigger_worker_slots > 0) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the workers' slots are in use"
      - alert: OutriggerMachinesOffline
        expr: max(outrigger_machines{phase="Offline"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Machines that are offline: {{ $value }}"
      - alert: OutriggerLeasesExpire
        expr: sum(increase(outrigger_leases_expired_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A machine was cut off for longer than its run allows
      - alert: OutriggerFeedLags
        expr: histogram_quantile(0.99, sum by (le) (rate(outrigger_feed_lag_seconds_bucket[5m]))) > 4
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Watchers learn of changes {{ $value | humanizeDuration }} late
      - alert: OutriggerCertificateExpires
        expr: outrigger_certificate_expiry_timestamp_seconds - time() < 21 * 86400
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.job }} expires in {{ $value | humanizeDuration }}"
          description: "`outrigger init --renew` reissues the services' own."
      - alert: OutriggerCertificateOrdersFail
        expr: max(outrigger_acme_failing_names) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Names for which the CA gives no certificate: {{ $value }}"
          description: "`outrigger status` says why. A name keeps the certificate that it has until that expires."
