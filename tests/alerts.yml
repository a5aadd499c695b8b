# For `promtool test rules`. `tests/metrics.rs` puts the manual's rules beside it.
rule_files: [rules.yml]
tests:
  - name: one limiter fails open while another fails closed
    interval: 1m
    input_series:
      - { series: 'ratelimit_backend_errors_total{namespace="api"}', values: 0+9x20 }
      - { series: 'ratelimit_backend_errors_total{namespace="login"}', values: 0+9x20 }
      - { series: 'ratelimit_rejected_total{namespace="login", reason="backend", shadow="false"}', values: 0+9x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: LimitsAreFailingOpen
        exp_alerts:
          - exp_labels: { namespace: api }
            exp_annotations: { summary: "api is unlimited, or limited by each instance alone" }
      - eval_time: 10m
        alertname: LimitsAreFailingClosed
        exp_alerts:
          - exp_labels: { namespace: login }
            exp_annotations: { summary: login answers 503 }
  - name: the same under Kubernetes, with the other alerts
    interval: 1m
    input_series:
      - { series: 'ratelimit_backend_errors_total{namespace="prod", exported_namespace="api"}', values: 0+9x20 }
      - { series: 'ratelimit_backend_errors_total{namespace="prod", exported_namespace="login"}', values: 0+9x20 }
      - series: 'ratelimit_rejected_total{namespace="prod", exported_namespace="login", reason="backend", shadow="false"}'
        values: 0+9x20
      - { series: 'ratelimit_overflow_total{namespace="prod", exported_namespace="api"}', values: 0+9x20 }
      - { series: 'ratelimit_lost_updates_total{namespace="prod", exported_namespace="api"}', values: 0x9 1x11 }
      - { series: 'ratelimit_redis_evictions_total{namespace="prod"}', values: 0x9 1x11 }
    alert_rule_test:
      - eval_time: 10m
        alertname: LimitsAreFailingOpen
        exp_alerts:
          - exp_labels: { namespace: prod, exported_namespace: api }
            exp_annotations: { summary: "api is unlimited, or limited by each instance alone" }
      - eval_time: 10m
        alertname: LimitsAreFailingClosed
        exp_alerts:
          - exp_labels: { namespace: prod, exported_namespace: login }
            exp_annotations: { summary: login answers 503 }
      - eval_time: 15m
        alertname: ClientsAreBeingForgotten
        exp_alerts:
          - exp_labels: { namespace: prod, exported_namespace: api }
            exp_annotations: { summary: "api has a flood of keys, or needs a higher max_clients" }
      - eval_time: 15m
        alertname: CostsMayBeLost
        exp_alerts:
          - exp_labels: { namespace: prod, exported_namespace: api }
            exp_annotations: { summary: "api may be billed wrongly; the log has each client" }
      - eval_time: 15m
        alertname: RedisIsEvicting
        exp_alerts:
          - exp_annotations: { summary: "Redis is full, so clients lose their counts and blocks" }
