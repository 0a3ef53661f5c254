global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  # The rules find Stepwatch by this name.
  - job_name: stepwatch
    # With tokens, add `authorization: {credentials_file: FILE}`, for a file with the read token.
    static_configs:
      # `stepwatch serve` or `stepwatch consumer`. Add each gateway's own address.
      - targets: ["127.0.0.1:6063"]
