global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: elastrain
    scheme: https
    tls_config:
      ca_file: /run/secrets/ca.pem
      server_name: elastrain
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["job-manager:7414"]
