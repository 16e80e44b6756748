# Takes traces over OTLP, and prints a line for each span. To keep them, add your backend as an exporter:
#
#   otlp:
#     endpoint: tempo.example.com:4317
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 256}
  batch:

exporters:
  debug: {verbosity: normal}

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [debug]
