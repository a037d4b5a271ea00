# The least that scrapes xdpd on this host and raises its alerts.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: xdpd
    static_configs:
      - targets: ["127.0.0.1:9737"]
