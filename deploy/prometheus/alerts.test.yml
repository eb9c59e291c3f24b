# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: tools' own failures and a served backlog are quiet
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_calls_total', values: 0+1000x60}
      - {series: 'toolbus_requests_refused_total{code="E3901"}', values: 0x60}
      - {series: 'toolbus_call_errors_total{code="E3108"}', values: 0+500x60}
      - {series: 'toolbus_call_errors_total{code="E3109"}', values: 0+1x60}
      - {series: 'toolbus_backlog{pool="a"}', values: 9x60}
      - {series: 'toolbus_pool_workers{pool="a"}', values: 1x60}
      - {series: 'toolbus_backlog_age_seconds{pool="a"}', values: 20x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: []
  - name: 1% of own faults is a slow burn
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_calls_total', values: 0+1000x60}
      - {series: 'toolbus_requests_refused_total{code="E3901"}', values: 0x60}
      - {series: 'toolbus_call_errors_total{code="E3109"}', values: 0+10x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ToolbusErrorBudgetBurning"}', value: 1}
  - name: 2% is a fast one
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_calls_total', values: 0+1000x60}
      - {series: 'toolbus_requests_refused_total{code="E3901"}', values: 0x60}
      - {series: 'toolbus_call_errors_total{code="E3112"}', values: 0+20x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ToolbusErrorBudgetBurningFast"}', value: 1}
  - name: a coordinator without its broker
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 0x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="ToolbusNoCoordinator"}', value: 1}
          - {labels: '{alertname="ToolbusNotReady"}', value: 1}
  - name: a pool that never had a worker
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_backlog{pool="a"}', values: 1x60}
      - {series: 'toolbus_backlog_age_seconds{pool="a"}', values: 0+60x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="ToolbusBacklogOld"}', value: 1}
          - {labels: '{alertname="ToolbusPoolHasNoWorker"}', value: 1}
  - name: counters that rise
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_leases_reaped_total', values: 0+1x60}
      - {series: 'toolbus_leases_lost_total', values: 0x60}
      - {series: 'toolbus_breaker_changes_total{change="tool.breaker.opened"}', values: 0x5 1x60}
      - {series: 'toolbus_dead_letters_total', values: 0x5 1x60}
      - {series: 'toolbus_audit_lag_seconds', values: 400x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ToolbusAuditBehind"}', value: 1}
          - {labels: '{alertname="ToolbusBreakerOpened"}', value: 1}
          - {labels: '{alertname="ToolbusDeadLetters"}', value: 1}
          - {labels: '{alertname="ToolbusLeasesLost"}', value: 1}
  - name: each cause that a process reports has an alert of its own
    interval: 1m
    input_series:
      - {series: 'toolbus_ready{check="requests"}', values: 1x60}
      - {series: 'toolbus_ready{check="postgres"}', values: 0x60}
      - {series: 'toolbus_ready{check="events"}', values: 0x60}
      - {series: 'toolbus_ready{check="redis_eviction"}', values: 0x60}
      - {series: 'toolbus_ready{check="scratch"}', values: 0x60}
      - {series: 'toolbus_storage_quota_used_ratio{kind="artifacts"}', values: 0.95x60}
      - {series: 'toolbus_limits_reached_total{limit="memory_share"}', values: 0+50x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="ToolbusCannotCommit"}', value: 1}
          - {labels: '{alertname="ToolbusEventsRefused"}', value: 1}
          - {labels: '{alertname="ToolbusLimitReached"}', value: 1}
          - {labels: '{alertname="ToolbusQuotaNearlyFull"}', value: 1}
          - {labels: '{alertname="ToolbusRedisEvicts"}', value: 1}
          - {labels: '{alertname="ToolbusWorkerHasNoSandbox"}', value: 1}
