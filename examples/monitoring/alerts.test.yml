# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: a proxy misses one scrape, and later stays away
    interval: 1m
    input_series:
      - series: 'up{job="amqplug", instance="a"}'
        values: 1 0 1 1 0 0 0
      - series: 'up{job="node", instance="a"}'
        values: 0x6
    alert_rule_test:
      - { alertname: AmqplugDown, eval_time: 1m45s, exp_alerts: [] }
      - { alertname: AmqplugDown, eval_time: 3m, exp_alerts: [] }
      - alertname: AmqplugDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: critical }
            exp_annotations:
              summary: "a does not answer. Run `amqplug status`, then `journalctl -u amqplug`."

  - name: the last target is gone
    interval: 1m
    input_series:
      - series: 'up{job="amqplug", instance="a"}'
        values: 1x9 stale
    alert_rule_test:
      - { alertname: AmqplugNotScraped, eval_time: 9m, exp_alerts: [] }
      - { alertname: AmqplugNotScraped, eval_time: 12m, exp_alerts: [] }
      - alertname: AmqplugNotScraped
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: amqplug, severity: critical }
            exp_annotations:
              summary: "Prometheus has no target in the job amqplug. Run `amqplug status` where a proxy should be."

  - name: one broker of a group fails and then the other, while another group is well
    interval: 1m
    input_series:
      - series: 'amqplug_group_upstreams_up{job="amqplug", instance="a", group="default"}'
        values: 1x4 0x5
      - series: 'amqplug_group_upstreams_up{job="amqplug", instance="a", group="green"}'
        values: 2x10
    alert_rule_test:
      - { alertname: AmqplugNoUpstream, eval_time: 4m, exp_alerts: [] }
      - alertname: AmqplugNoUpstream
        eval_time: 7m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, group: default, severity: critical }
            exp_annotations:
              summary: "Every broker in the group default of a is down or drained. Run `amqplug status`."

  - name: one broker is down, until both are
    interval: 1m
    input_series:
      - series: 'amqplug_upstream_down{job="amqplug", instance="a", upstream="one"}'
        values: 1x20
      - series: 'amqplug_upstream_down{job="amqplug", instance="a", upstream="two"}'
        values: 0x9 1x10
      - series: 'amqplug_upstream_draining{job="amqplug", instance="a", upstream="one"}'
        values: 0x20
      - series: 'amqplug_upstream_draining{job="amqplug", instance="a", upstream="two"}'
        values: 0x20
    alert_rule_test:
      - { alertname: AmqplugUpstreamDown, eval_time: 4m, exp_alerts: [] }
      - alertname: AmqplugUpstreamDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, upstream: one, severity: warning }
            exp_annotations:
              summary: "a cannot reach one. Run `amqplug events --kind loss`."
      - { alertname: AmqplugUpstreamDown, eval_time: 20m, exp_alerts: [] }

  - name: a drained broker is down
    interval: 1m
    input_series:
      - series: 'amqplug_upstream_down{job="amqplug", instance="a", upstream="one"}'
        values: 1x10
      - series: 'amqplug_upstream_down{job="amqplug", instance="a", upstream="two"}'
        values: 0x10
      - series: 'amqplug_upstream_draining{job="amqplug", instance="a", upstream="one"}'
        values: 1x10
      - series: 'amqplug_upstream_draining{job="amqplug", instance="a", upstream="two"}'
        values: 0x10
    alert_rule_test:
      - { alertname: AmqplugUpstreamDown, eval_time: 10m, exp_alerts: [] }

  - name: one more publish is dropped
    interval: 1m
    input_series:
      - series: 'amqplug_dropped_publishes_total{job="amqplug", instance="a"}'
        values: 3x19 4x20
    alert_rule_test:
      - { alertname: AmqplugDroppedPublishes, eval_time: 19m, exp_alerts: [] }
      - alertname: AmqplugDroppedPublishes
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: critical }
            exp_annotations:
              summary: "a took publishes that no broker got. Run `amqplug events --since 30m`."
      - { alertname: AmqplugDroppedPublishes, eval_time: 40m, exp_alerts: [] }

  - name: a replaced process drops a publish
    interval: 1m
    input_series:
      - series: 'amqplug_dropped_publishes_total{job="amqplug", instance="a"}'
        values: 0x5
      - series: 'amqplug_old_process_dropped_publishes_total{job="amqplug", instance="a", pid="7"}'
        values: 0 0 0 1 1
    alert_rule_test:
      - { alertname: AmqplugDroppedPublishes, eval_time: 2m, exp_alerts: [] }
      - alertname: AmqplugDroppedPublishes
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: critical }
            exp_annotations:
              summary: "a took publishes that no broker got. Run `amqplug events --since 30m`."

  - name: a short recovery, and a long one
    interval: 15s
    input_series:
      - series: 'amqplug_held_clients{job="amqplug", instance="a"}'
        values: 0 9 9 0 9 9 9 9 0
    alert_rule_test:
      - { alertname: AmqplugClientsWaiting, eval_time: 30s, exp_alerts: [] }
      - alertname: AmqplugClientsWaiting
        eval_time: 1m30s
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: warning }
            exp_annotations:
              summary: "Clients of a are waiting for a broker. Run `amqplug status`."
      - { alertname: AmqplugClientsWaiting, eval_time: 2m, exp_alerts: [] }

  - name: the first failed recovery, and a later one
    interval: 1m
    input_series:
      - series: 'amqplug_recoveries_total{job="amqplug", instance="a", outcome="restored"}'
        values: 0+1x40
      - series: 'amqplug_recoveries_total{job="amqplug", instance="a", outcome="failed"}'
        values: 0x4 1x29 2x5
    alert_rule_test:
      - { alertname: AmqplugRecoveryFailed, eval_time: 4m, exp_alerts: [] }
      - alertname: AmqplugRecoveryFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, outcome: failed, severity: warning }
            exp_annotations:
              summary: "a disconnected clients that it could not restore. Run `amqplug events --kind close --since 30m`."
      - { alertname: AmqplugRecoveryFailed, eval_time: 30m, exp_alerts: [] }
      - alertname: AmqplugRecoveryFailed
        eval_time: 36m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, outcome: failed, severity: warning }
            exp_annotations:
              summary: "a disconnected clients that it could not restore. Run `amqplug events --kind close --since 30m`."

  - name: a short alarm, and a long one
    interval: 1m
    input_series:
      - series: 'amqplug_blocked_links{job="amqplug", instance="a"}'
        values: 0 1 0 2 2 2
    alert_rule_test:
      - { alertname: AmqplugBrokerAlarm, eval_time: 1m45s, exp_alerts: [] }
      - alertname: AmqplugBrokerAlarm
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: critical }
            exp_annotations:
              summary: "A memory or disk alarm at a broker blocks publishers of a. Run `amqplug events --kind alarm`."

  - name: memory rises past half of the limit
    interval: 1m
    input_series:
      - series: 'amqplug_memory_bytes{job="amqplug", instance="a"}'
        values: 400x9 700x9
      - series: 'amqplug_memory_limit_bytes{job="amqplug", instance="a"}'
        values: 1000x19
    alert_rule_test:
      - { alertname: AmqplugMemoryNearLimit, eval_time: 9m, exp_alerts: [] }
      - { alertname: AmqplugMemoryNearLimit, eval_time: 12m, exp_alerts: [] }
      - alertname: AmqplugMemoryNearLimit
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: warning }
            exp_annotations:
              summary: "a uses 70% of limits.buffer_total. Run `amqplug clients`."

  - name: a plugin's first fault, and a later one
    interval: 1m
    input_series:
      - series: 'amqplug_plugins_faults_total{job="amqplug", instance="a", plugin="mine", cause="trap"}'
        values: 0x4 1x29 2x5
    alert_rule_test:
      - { alertname: AmqplugPluginFaults, eval_time: 4m, exp_alerts: [] }
      - alertname: AmqplugPluginFaults
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, plugin: mine, cause: trap, severity: warning }
            exp_annotations:
              summary: "The plugin mine fails on a (trap). Run `amqplug plugin list`."
      - { alertname: AmqplugPluginFaults, eval_time: 30m, exp_alerts: [] }
      - alertname: AmqplugPluginFaults
        eval_time: 36m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, plugin: mine, cause: trap, severity: warning }
            exp_annotations:
              summary: "The plugin mine fails on a (trap). Run `amqplug plugin list`."

  - name: reloads succeed, and one fails
    interval: 1m
    input_series:
      - series: 'amqplug_last_reload_successful{job="amqplug", instance="a"}'
        values: 1x4 0x18 1x5
    alert_rule_test:
      - { alertname: AmqplugReloadFailed, eval_time: 4m, exp_alerts: [] }
      - alertname: AmqplugReloadFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: warning }
            exp_annotations:
              summary: "a refused a configuration and kept the old one. Run `amqplug events --kind reload`."
      - { alertname: AmqplugReloadFailed, eval_time: 25m, exp_alerts: [] }

  - name: a replaced process stays for over an hour
    interval: 1m
    input_series:
      - series: 'amqplug_old_processes{job="amqplug", instance="a"}'
        values: 1x65 0
    alert_rule_test:
      - { alertname: AmqplugOldProcessLingers, eval_time: 50m, exp_alerts: [] }
      - alertname: AmqplugOldProcessLingers
        eval_time: 61m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: warning }
            exp_annotations:
              summary: "A process that a replaced still runs. Run `amqplug status`."
      - { alertname: AmqplugOldProcessLingers, eval_time: 66m, exp_alerts: [] }

  - name: a consumer acks nothing
    interval: 1m
    input_series:
      - series: 'amqplug_queue_stalled_seconds{job="amqplug", instance="a", queue="jobs", user="web", vhost="shop"}'
        values: 0+60x20 0
    alert_rule_test:
      - { alertname: AmqplugConsumerStalled, eval_time: 10m, exp_alerts: [] }
      - alertname: AmqplugConsumerStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, queue: jobs, user: web, vhost: shop, severity: warning }
            exp_annotations:
              summary: "A consumer of jobs in shop has acked nothing for 20m 0s. Run `amqplug consumers`."
      - { alertname: AmqplugConsumerStalled, eval_time: 21m, exp_alerts: [] }

  - name: 2% and then 25% are nacked; an almost idle exchange does not count
    interval: 1m
    input_series:
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="orders", user="web", vhost="shop"}'
        values: 0+1200x40
      - series: 'amqplug_exchange_nacked_total{job="amqplug", instance="a", exchange="orders", user="web", vhost="shop"}'
        values: 0+24x20 780+300x19
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="idle", user="web", vhost="shop"}'
        values: 0+1x40
      - series: 'amqplug_exchange_nacked_total{job="amqplug", instance="a", exchange="idle", user="web", vhost="shop"}'
        values: 0+1x40
    alert_rule_test:
      - { alertname: AmqplugPublishesNacked, eval_time: 20m, exp_alerts: [] }
      - { alertname: AmqplugPublishesNacked, eval_time: 25m, exp_alerts: [] }
      - alertname: AmqplugPublishesNacked
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, exchange: orders, user: web, vhost: shop, severity: warning }
            exp_annotations:
              summary: "25% of publishes to orders in shop are nacked. Run `amqplug top --view exchanges`."

  - name: 2% and then 25% are returned; an almost idle exchange does not count
    interval: 1m
    input_series:
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="orders", user="web", vhost="shop"}'
        values: 0+1200x40
      - series: 'amqplug_exchange_returned_total{job="amqplug", instance="a", exchange="orders", user="web", vhost="shop"}'
        values: 0+24x20 780+300x19
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="idle", user="web", vhost="shop"}'
        values: 0+1x40
      - series: 'amqplug_exchange_returned_total{job="amqplug", instance="a", exchange="idle", user="web", vhost="shop"}'
        values: 0+1x40
    alert_rule_test:
      - { alertname: AmqplugPublishesReturned, eval_time: 20m, exp_alerts: [] }
      - { alertname: AmqplugPublishesReturned, eval_time: 25m, exp_alerts: [] }
      - alertname: AmqplugPublishesReturned
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, exchange: orders, user: web, vhost: shop, severity: warning }
            exp_annotations:
              summary: "25% of publishes to orders in shop reach no queue. Run `amqplug tap --method basic.return`."

  - name: 2% and then 25% are nacked; an almost idle queue does not count
    interval: 1m
    input_series:
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="jobs", user="web", vhost="shop"}'
        values: 0+1200x40
      - series: 'amqplug_queue_nacked_total{job="amqplug", instance="a", queue="jobs", user="web", vhost="shop"}'
        values: 0+24x20 780+300x19
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="idle", user="web", vhost="shop"}'
        values: 0+1x40
      - series: 'amqplug_queue_nacked_total{job="amqplug", instance="a", queue="idle", user="web", vhost="shop"}'
        values: 0+1x40
    alert_rule_test:
      - { alertname: AmqplugDeliveriesNacked, eval_time: 20m, exp_alerts: [] }
      - { alertname: AmqplugDeliveriesNacked, eval_time: 25m, exp_alerts: [] }
      - alertname: AmqplugDeliveriesNacked
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, queue: jobs, user: web, vhost: shop, severity: warning }
            exp_annotations:
              summary: "Consumers nack or reject 25% of jobs in shop. Run `amqplug top --view queues`."

  - name: 2% and then 25% are redelivered; an almost idle queue does not count
    interval: 1m
    input_series:
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="jobs", user="web", vhost="shop"}'
        values: 0+1200x40
      - series: 'amqplug_queue_redelivered_total{job="amqplug", instance="a", queue="jobs", user="web", vhost="shop"}'
        values: 0+24x20 780+300x19
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="idle", user="web", vhost="shop"}'
        values: 0+1x40
      - series: 'amqplug_queue_redelivered_total{job="amqplug", instance="a", queue="idle", user="web", vhost="shop"}'
        values: 0+1x40
    alert_rule_test:
      - { alertname: AmqplugRedeliveries, eval_time: 20m, exp_alerts: [] }
      - { alertname: AmqplugRedeliveries, eval_time: 25m, exp_alerts: [] }
      - alertname: AmqplugRedeliveries
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, queue: jobs, user: web, vhost: shop, severity: warning }
            exp_annotations:
              summary: "25% of deliveries from jobs in shop are redeliveries. Run `amqplug top --view queues`."

  - name: logins that have no room become busy
    interval: 1m
    input_series:
      - series: 'amqplug_login_connections_total{job="amqplug", instance="a", user="other", vhost="shop"}'
        values: 0+60x40
      - series: 'amqplug_login_connections_total{job="amqplug", instance="a", user="other", vhost="other"}'
        values: 5x19 6+60x20
    alert_rule_test:
      - { alertname: AmqplugTrafficInOther, eval_time: 19m, exp_alerts: [] }
      - alertname: AmqplugTrafficInOther
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: info }
            exp_annotations:
              summary: "a has more names than metrics.max_series, and counts the rest as other. Run `amqplug top`."

  - name: exchanges that have no room become busy
    interval: 1m
    input_series:
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="mail", user="other", vhost="shop"}'
        values: 0+60x40
      - series: 'amqplug_exchange_published_total{job="amqplug", instance="a", exchange="other", user="web", vhost="shop"}'
        values: 5x19 6+60x20
    alert_rule_test:
      - { alertname: AmqplugTrafficInOther, eval_time: 19m, exp_alerts: [] }
      - alertname: AmqplugTrafficInOther
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: info }
            exp_annotations:
              summary: "a has more names than metrics.max_series, and counts the rest as other. Run `amqplug top`."

  - name: queues that have no room become busy
    interval: 1m
    input_series:
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="mail", user="other", vhost="shop"}'
        values: 0+60x40
      - series: 'amqplug_queue_delivered_total{job="amqplug", instance="a", queue="other", user="web", vhost="shop"}'
        values: 5x19 6+60x20
    alert_rule_test:
      - { alertname: AmqplugTrafficInOther, eval_time: 19m, exp_alerts: [] }
      - alertname: AmqplugTrafficInOther
        eval_time: 40m
        exp_alerts:
          - exp_labels: { job: amqplug, instance: a, severity: info }
            exp_annotations:
              summary: "a has more names than metrics.max_series, and counts the rest as other. Run `amqplug top`."
