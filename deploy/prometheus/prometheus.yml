# Scrapes an aggregator on this machine. docs/integrations.md says how to reach one on another.
global:
  scrape_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: covey
    static_configs:
      - targets: ["127.0.0.1:8420"]
