# Run each summary's command on the proxy's machine. To test a change: promtool test rules alerts.test.yml
groups:
  - name: amqplug
    rules:
      - alert: AmqplugDown
        expr: up{job="amqplug"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. Run `amqplug status`, then `journalctl -u amqplug`."

      - alert: AmqplugNotScraped
        expr: absent(up{job="amqplug"})
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus has no target in the job amqplug. Run `amqplug status` where a proxy should be."

      - alert: AmqplugNoUpstream
        expr: amqplug_group_upstreams_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Every broker in the group {{ $labels.group }} of {{ $labels.instance }} is down or drained. Run `amqplug status`."

      # Not for a broker that was drained on purpose, nor when all of them are down.
      - alert: AmqplugUpstreamDown
        expr: |
          amqplug_upstream_down == 1 and amqplug_upstream_draining == 0
          unless ignoring (upstream) min without (upstream) (amqplug_upstream_down + amqplug_upstream_draining) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.upstream }}. Run `amqplug events --kind loss`."

      - alert: AmqplugDroppedPublishes
        expr: |
          increase(amqplug_dropped_publishes_total[15m]) > 0
          or sum without (pid) (increase(amqplug_old_process_dropped_publishes_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} took publishes that no broker got. Run `amqplug events --since 30m`."

      # Keep `for` below the reconnect plugin's give_up_after, which is 60 s by default.
      - alert: AmqplugClientsWaiting
        expr: amqplug_held_clients > 0
        for: 30s
        labels: { severity: warning }
        annotations:
          summary: "Clients of {{ $labels.instance }} are waiting for a broker. Run `amqplug status`."

      - alert: AmqplugRecoveryFailed
        expr: increase(amqplug_recoveries_total{outcome="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} disconnected clients that it could not restore. Run `amqplug events --kind close --since 30m`."

      - alert: AmqplugBrokerAlarm
        expr: amqplug_blocked_links > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A memory or disk alarm at a broker blocks publishers of {{ $labels.instance }}. Run `amqplug events --kind alarm`."

      # From a half the proxy reads more slowly, and from 5/8 it begins to block and to refuse.
      - alert: AmqplugMemoryNearLimit
        expr: amqplug_memory_bytes / amqplug_memory_limit_bytes > 0.5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of limits.buffer_total. Run `amqplug clients`."

      - alert: AmqplugPluginFaults
        expr: increase(amqplug_plugins_faults_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The plugin {{ $labels.plugin }} fails on {{ $labels.instance }} ({{ $labels.cause }}). Run `amqplug plugin list`."

      - alert: AmqplugReloadFailed
        expr: amqplug_last_reload_successful == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a configuration and kept the old one. Run `amqplug events --kind reload`."

      # Keep `for` above shutdown.client_close_timeout.
      - alert: AmqplugOldProcessLingers
        expr: amqplug_old_processes > 0
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "A process that {{ $labels.instance }} replaced still runs. Run `amqplug status`."

  # These need `traffic = true` under [metrics]. A share counts only above one such message in ten seconds.
  - name: amqplug-traffic
    rules:
      # Keep it above your longest job. By default the consumer-reaper plugin acts at 30 minutes.
      - alert: AmqplugConsumerStalled
        expr: amqplug_queue_stalled_seconds > 15 * 60
        labels: { severity: warning }
        annotations:
          summary: "A consumer of {{ $labels.queue }} in {{ $labels.vhost }} has acked nothing for {{ $value | humanizeDuration }}. Run `amqplug consumers`."

      - alert: AmqplugPublishesNacked
        expr: |
          (rate(amqplug_exchange_nacked_total[5m]) > 0.1) / rate(amqplug_exchange_published_total[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of publishes to {{ $labels.exchange }} in {{ $labels.vhost }} are nacked. Run `amqplug top --view exchanges`."

      - alert: AmqplugPublishesReturned
        expr: |
          (rate(amqplug_exchange_returned_total[5m]) > 0.1) / rate(amqplug_exchange_published_total[5m]) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of publishes to {{ $labels.exchange }} in {{ $labels.vhost }} reach no queue. Run `amqplug tap --method basic.return`."

      - alert: AmqplugDeliveriesNacked
        expr: |
          (rate(amqplug_queue_nacked_total[5m]) > 0.1) / rate(amqplug_queue_delivered_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Consumers nack or reject {{ $value | humanizePercentage }} of {{ $labels.queue }} in {{ $labels.vhost }}. Run `amqplug top --view queues`."

      - alert: AmqplugRedeliveries
        expr: |
          (rate(amqplug_queue_redelivered_total[5m]) > 0.1) / rate(amqplug_queue_delivered_total[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of deliveries from {{ $labels.queue }} in {{ $labels.vhost }} are redeliveries. Run `amqplug top --view queues`."

      - alert: AmqplugTrafficInOther
        expr: |
          sum without (user, vhost, exchange, queue) (
            rate(amqplug_login_connections_total{user="other", vhost="other"}[5m]) > 0
            or rate(amqplug_exchange_published_total{exchange="other"}[5m]) > 0
            or rate(amqplug_queue_delivered_total{queue="other"}[5m]) > 0
          )
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} has more names than metrics.max_series, and counts the rest as other. Run `amqplug top`."
