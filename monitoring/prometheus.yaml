global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: outrigger
    static_configs:
      - {targets: ["control:7490"], labels: {service: control}}
      - {targets: ["worker-ingress:7491"], labels: {service: worker-ingress}}
      - {targets: ["node-edge:7492"], labels: {service: node-edge}}
      - {targets: ["watch:7493"], labels: {service: watch}}
