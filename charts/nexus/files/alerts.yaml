groups:
  - name: nexus
    rules:
      - alert: NexusServerDown
        expr: absent(nexus_info{role=~"api|embedded"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Nexus server is being scraped, so nothing may be accepting runs.
      - alert: NexusDatabaseDown
        expr: min by (job) (nexus_database_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Nexus cannot reach a database that takes writes, and answers 503. Run `nexus doctor`.
      - alert: NexusNoWorker
        expr: max by (job) (nexus_processes{role=~"worker|embedded"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Nexus worker is running. Runs are accepted, and wait.
      - alert: NexusDutyStalled
        expr: nexus_duties_stalled > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A controller of {{ $labels.instance }} is stuck. Restart that process.
      - alert: NexusDutyFailing
        expr: nexus_duties_failing > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A controller of {{ $labels.instance }} keeps failing. Its /healthz and its log say which.
      - alert: NexusRowsSetAside
        expr: nexus_rows_set_aside > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some runs or Jobs cannot be handled by {{ $labels.instance }}. Search its log for row_set_aside.
      - alert: NexusShardUnreachable
        expr: max by (job, shard) (nexus_shard_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Shard {{ $labels.shard }} is unreachable, and its runs wait. `nexus shards` says why.
      - alert: NexusShardRefusing
        expr: max by (job, shard) (nexus_shard_refusing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Shard {{ $labels.shard }} refuses Jobs, and its runs wait. `nexus shards` says why.
      - alert: NexusRunsWaiting
        expr: max by (job, queue) (nexus_queue_oldest_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A run in queue {{ $labels.queue }} has waited for over an hour. `nexus why ID` says why.
      - alert: NexusSyncFailing
        expr: max by (job, shard) (nexus_sync_items{state=~"clash|failing|unverified"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some objects cannot be copied to shard {{ $labels.shard }}. Run `nexus doctor`.
      - alert: NexusRunsNotLaunching
        expr: |
          sum by (job) (rate(nexus_runs_finished_total{stage="SCHEDULING_FAILED"}[15m]))
            / sum by (job) (rate(nexus_runs_finished_total[15m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of runs fail to launch. See `nexus list --stage SCHEDULING_FAILED`.
      - alert: NexusServerErrors
        expr: |
          sum by (job) (rate(nexus_http_requests_total{status=~"5.."}[5m]))
            / sum by (job) (rate(nexus_http_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nexus answers over 1% of requests with a server error.
      - alert: NexusNotAccepting
        expr: |
          sum by (job) (rate(nexus_http_requests_total{status=~"5..",route=~"POST /(api/v1/runs(/batch)?|algorithm/v1/run/.*)"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Submissions keep being refused, as when the object store is down or a disk is full. Run `nexus doctor`.
      - alert: NexusRedisDown
        expr: min by (job) (nexus_redis_up) == 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: A Nexus worker hears nothing through Redis. Runs go on, a little more slowly.
