# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - name: each fault fires its alert
    interval: 1m
    input_series:
      - {series: 'up{job="outrigger-watch", instance="a"}', values: 0x60}
      - {series: 'outrigger_ready{job="outrigger-control", instance="b"}', values: 0x60}
      - {series: 'outrigger_grpc_calls_total{job="outrigger-control", code="Ok"}', values: 0+9x60}
      - {series: 'outrigger_grpc_calls_total{job="outrigger-control", code="Internal"}', values: 0+1x60}
      - {series: 'outrigger_gateway_requests_total{status="5xx"}', values: 0+1x60}
      - {series: outrigger_queue_oldest_age_seconds, values: 0+60x60}
      - {series: outrigger_worker_slots, values: 8x60}
      - {series: outrigger_worker_slots_used, values: 8x60}
      - {series: 'outrigger_machines{phase="Offline"}', values: 1x60}
      - {series: outrigger_leases_expired_total, values: 0x50 1x10}
      - {series: 'outrigger_feed_lag_seconds_bucket{le="4.096"}', values: 0x60}
      - {series: 'outrigger_feed_lag_seconds_bucket{le="+Inf"}', values: 0+1x60}
      - {series: outrigger_certificate_expiry_timestamp_seconds, values: 86400x60}
      - {series: outrigger_acme_failing_names, values: 1x60}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples: [{labels: "{}", value: 11}]
  - name: a healthy system fires none
    interval: 1m
    input_series:
      - {series: 'up{job="outrigger-watch"}', values: 1x60}
      - {series: 'up{job="something-else"}', values: 0x60}
      - {series: outrigger_ready, values: 1x60}
      - {series: 'outrigger_grpc_calls_total{code="NotFound"}', values: 0+9x60}
      - {series: 'outrigger_gateway_requests_total{status="4xx"}', values: 0+1x60}
      - {series: outrigger_queue_oldest_age_seconds, values: 3x60}
      - {series: outrigger_worker_slots, values: 0x60}
      - {series: outrigger_worker_slots_used, values: 1x60}
      - {series: 'outrigger_machines{phase="Offline"}', values: 0x60}
      - {series: outrigger_leases_expired_total, values: 4x60}
      - {series: 'outrigger_feed_lag_seconds_bucket{le="0.016"}', values: 0+1x60}
      - {series: 'outrigger_feed_lag_seconds_bucket{le="+Inf"}', values: 0+1x60}
      - {series: outrigger_certificate_expiry_timestamp_seconds, values: 31536000x60}
      - {series: outrigger_acme_failing_names, values: 1x10 0x50}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 1h, exp_samples: []}
