# The alerts and the dashboard expect the job to be named "amqplug".
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: amqplug
    static_configs:
      - targets: ["localhost:15673"]
