# docs/cluster/monitor.md says what to do about each.
groups:
  - name: elastrain
    rules:
      - alert: JobManagerDown
        expr: up{job="elastrain"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The job manager, or its database, does not answer."}

      - alert: ExpanderSilent
        # The planner reads the queue too, but far more seldom, so a mean tells the two apart.
        expr: avg_over_time(elastrain_scheduler_silence_seconds[2m]) > 8
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "The GPU expander is not reading the queue, so no job starts."}

      - alert: DiskAlmostFull
        expr: elastrain_disk_free_ratio < 0.1
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The job manager's disk has {{ $value | humanizePercentage }} free."}

      - alert: NodeLost
        expr: elastrain_node_online == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} is silent."}

      - alert: DeviceLost
        expr: elastrain_device_lost == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The driver cannot reach {{ $labels.device }}."}

      - alert: EventsWaiting
        expr: elastrain_unpublished_events > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Events are not reaching NATS, so the services act on their timers."}

      - alert: CallsFailing
        # A counter is born at 1, which `increase` alone would miss.
        expr: >-
          increase(elastrain_calls_total{code="INTERNAL"}[10m]) > 0
          or (elastrain_calls_total{code="INTERNAL"} unless elastrain_calls_total offset 10m)
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.method }} failed inside the job manager."}

      - alert: DevicesIdleWhileJobsWait
        expr: elastrain_idle_jobs > 0 and on () elastrain_jobs{state="queued"} > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "Jobs hold devices that they do not use, while others wait."}
