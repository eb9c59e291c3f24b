# The objective: 99.9% of calls do not fail through toolbus's own fault. A tool's failure or a refusal spends nothing.
groups:
  - name: toolbus-objective
    rules:
      - record: toolbus:own_faults:ratio_rate5m
        expr: >-
          (sum(rate(toolbus_call_errors_total{code=~"E3101|E3109|E3112|E3113|E3901"}[5m]))
            + sum(rate(toolbus_requests_refused_total{code="E3901"}[5m])))
          / (sum(rate(toolbus_calls_total[5m])) + sum(rate(toolbus_requests_refused_total{code="E3901"}[5m])))
      - record: toolbus:own_faults:ratio_rate30m
        expr: >-
          (sum(rate(toolbus_call_errors_total{code=~"E3101|E3109|E3112|E3113|E3901"}[30m]))
            + sum(rate(toolbus_requests_refused_total{code="E3901"}[30m])))
          / (sum(rate(toolbus_calls_total[30m])) + sum(rate(toolbus_requests_refused_total{code="E3901"}[30m])))
      - record: toolbus:own_faults:ratio_rate1h
        expr: >-
          (sum(rate(toolbus_call_errors_total{code=~"E3101|E3109|E3112|E3113|E3901"}[1h]))
            + sum(rate(toolbus_requests_refused_total{code="E3901"}[1h])))
          / (sum(rate(toolbus_calls_total[1h])) + sum(rate(toolbus_requests_refused_total{code="E3901"}[1h])))
      - record: toolbus:own_faults:ratio_rate6h
        expr: >-
          (sum(rate(toolbus_call_errors_total{code=~"E3101|E3109|E3112|E3113|E3901"}[6h]))
            + sum(rate(toolbus_requests_refused_total{code="E3901"}[6h])))
          / (sum(rate(toolbus_calls_total[6h])) + sum(rate(toolbus_requests_refused_total{code="E3901"}[6h])))
  - name: toolbus
    rules:
      - alert: ToolbusErrorBudgetBurningFast
        expr: >-
          toolbus:own_faults:ratio_rate1h > 14.4 * 0.001 and toolbus:own_faults:ratio_rate5m > 14.4 * 0.001
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "At this rate a month of the 99.9% objective is spent in two days."
          description: >-
            The dashboard's errors by code say which fault it is. E3901: PostgreSQL is away, so read a coordinator's
            /readyz. E3109 or E3113: workers are dying, so look for restarts and the kernel's OOM killer. E3101: run
            `toolbus doctor` on a worker. E3112: add workers. `toolbus executions --code CODE` lists the calls, and
            `toolbus explain ID` explains one.
      - alert: ToolbusErrorBudgetBurning
        expr: >-
          toolbus:own_faults:ratio_rate6h > 6 * 0.001 and toolbus:own_faults:ratio_rate30m > 6 * 0.001
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "At this rate a month of the 99.9% objective is spent in five days."
          description: >-
            A steady trickle of calls fails through no fault of their tools. Find the code on the dashboard, list its
            calls with `toolbus executions --code CODE`, and see whether they share a pool or a tool. E3109 at each
            deployment means that TOOLBUS_DRAIN_SECONDS, or the supervisor's grace, is shorter than a tool's run.
      - alert: ToolbusNoCoordinator
        expr: >-
          absent(toolbus_ready{check="requests"} == 1)
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "No coordinator is taking requests."
          description: >-
            Requests on the bus wait in their queue and are not lost, and no call is dispatched. If a
            coordinator runs, its /readyz names the service that it lacks. If none does, the last lines of its log name
            the setting that stopped it.
      - alert: ToolbusNotReady
        expr: >-
          toolbus_ready{check!~"postgres|events|redis_eviction|sandbox|scratch"} == 0
        for: 3m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} fails its check of {{ $labels.check }}."
          description: >-
            Its /readyz and its log give the cause, and it reconnects by itself once that is mended. If every process
            has this alert, look at the service; if one has, at its network and settings. `toolbus doctor` checks each
            service.
      - alert: ToolbusCannotCommit
        expr: >-
          toolbus_ready{check="postgres"} == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} cannot write to PostgreSQL."
          description: >-
            It admits and finishes no call, and no lease is reaped meanwhile. Its /readyz and `toolbus doctor` say
            whether the server is away, waits for a synchronous standby or has a full disk. Bring the standby back or
            take it out of synchronous_standby_names, or add disk space.
      - alert: ToolbusEventsRefused
        expr: >-
          max(1 - toolbus_ready{check="events"}) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A queue on the events exchange refuses events."
          description: >-
            That queue misses them, and the other readers get each final event up to three times. Find it with
            `rabbitmqctl list_queues name messages arguments`, and give it a consumer or `x-overflow: drop-head`.
      - alert: ToolbusRedisEvicts
        expr: >-
          max(1 - toolbus_ready{check="redis_eviction"}) > 0
        for: 3m
        labels: {severity: ticket}
        annotations:
          summary: "Redis is set to evict keys."
          description: >-
            When it is full it drops guards, and calls may pass their max_concurrency or rate_limit. Set
            `maxmemory-policy noeviction`, or give toolbus a Redis of its own.
      - alert: ToolbusWorkerHasNoSandbox
        expr: >-
          toolbus_ready{check=~"sandbox|scratch"} == 0
        for: 3m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.instance }} runs no sandboxed tool."
          description: >-
            It leaves those calls to the other workers of its pools, and they fail with E3101 where there is none. For
            the check `scratch`, free the disk of its $TMPDIR. For `sandbox`, run `toolbus doctor` on its machine.
      - alert: ToolbusQuotaNearlyFull
        expr: >-
          max by (kind) (toolbus_storage_quota_used_ratio) > 0.9
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "A tenant has used nine tenths of its quota of {{ $labels.kind }}."
          description: >-
            Past the quota it gets E3153. `toolbus status --all` names the tenant. Have it remove what it does not need,
            or raise its quota in every process.
      - alert: ToolbusLimitReached
        expr: >-
          sum by (limit) (increase(toolbus_limits_reached_total[10m])) > 100
        labels: {severity: ticket}
        annotations:
          summary: "The limit {{ $labels.limit }} keeps being reached."
          description: >-
            Only the tenant that reaches a limit is refused. If its load is meant, add coordinators or raise
            TOOLBUS_COORDINATOR_MEMORY_MB. For the limits of evaluation, the log names the tenant whose schema or policy
            is too costly.
      - alert: ToolbusPoolHasNoWorker
        expr: >-
          max by (pool) (toolbus_backlog) > 0 unless on (pool) max by (pool) (toolbus_pool_workers) > 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "Calls wait in the pool {{ $labels.pool }}, which has no worker."
          description: >-
            Start `toolbus worker --pool` with that name. The calls are in the record, and run as soon as one is ready.
            If no such pool should exist, a manifest's `pool` is mistyped: the console's pending executions show which
            tool's.
      - alert: ToolbusBacklogOld
        expr: >-
          max by (pool) (toolbus_backlog_age_seconds) > 300
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "A call has waited over five minutes for a slot in the pool {{ $labels.pool }}."
          description: >-
            If the pool's slots are all busy, add workers, or raise TOOLBUS_CONCURRENCY where its tools mostly wait. The
            dashboard's attempts by tool show what fills them. If slots are free, look at
            toolbus_dispatch_failures_total and at the broker's memory and disk alarms.
      - alert: ToolbusLeasesLost
        expr: >-
          sum(increase(toolbus_leases_reaped_total[10m])) + sum(increase(toolbus_leases_lost_total[10m])) > 5
        labels: {severity: ticket}
        annotations:
          summary: "Workers keep going silent while they hold calls."
          description: >-
            Repeatable calls were run again, and the others ended in E3109, whose callers must check whether they acted.
            Look for workers that were killed, starved of CPU or cut off from PostgreSQL. If database failovers are the
            cause, raise TOOLBUS_LEASE_SECONDS above their length.
      - alert: ToolbusBreakerOpened
        expr: >-
          sum(increase(toolbus_breaker_changes_total{change="tool.breaker.opened"}[10m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "A tool's breaker has opened."
          description: >-
            Its calls fail at once with E3301 until a trial succeeds. The worker's log names the tenant and the tool,
            and the console's breakers page leads to the failed calls. If a new version is the cause, `toolbus rollout
            back TOOL` goes back to the one before.
      - alert: ToolbusDeadLetters
        expr: >-
          sum(increase(toolbus_dead_letters_total[10m])) > 0
        labels: {severity: ticket}
        annotations:
          summary: "Messages are arriving that cannot be read."
          description: >-
            A publisher is sending malformed requests, and they do not run. The console's dead queue, or `toolbus dead
            list`, says what is wrong with each. Mend the publisher, then replay them with `toolbus dead replay`, or
            drop them.
      - alert: ToolbusAuditBehind
        expr: >-
          max(toolbus_audit_lag_seconds) > 300
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "Audit entries wait over five minutes to be sealed."
          description: >-
            Until they are sealed, a change to them would not show, and after an hour old executions stop being deleted.
            Look at PostgreSQL's load, locks and free disk, and at the coordinators' CPU. It catches up by itself.
