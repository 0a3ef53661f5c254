# These watch Stepwatch itself. It sends the alerts about ML jobs on its own.
groups:
  - name: stepwatch
    rules:
      - alert: StepwatchDown
        expr: up{job="stepwatch"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Stepwatch does not answer scrapes.

      - alert: StepwatchNotScraped
        expr: absent(up{job="stepwatch"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has no Stepwatch to scrape.

      - alert: StepwatchStoreDown
        expr: stepwatch_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store does not answer. Run `stepwatch status` for the reason.

      - alert: StepwatchIngestStopped
        expr: stepwatch_ingest_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The consumer cannot reach the topics or the store.

      - alert: StepwatchIngestBehind
        expr: stepwatch_ingest_behind_seconds > 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Ingest is over two minutes behind, so alerts are late.

      - alert: StepwatchTaskFailing
        expr: stepwatch_task_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.task }} job fails.

      - alert: StepwatchTaskOverdue
        expr: |
          time() - (
            stepwatch_task_last_success_timestamp_seconds
            or stepwatch_task_interval_seconds * 0
              + ignoring (task) group_left stepwatch_start_timestamp_seconds
          ) > stepwatch_task_interval_seconds + 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.task }} job is over 15 minutes late.

      - alert: StepwatchLakeBehind
        expr: |
          stepwatch_lake_behind_seconds
            > ignoring (task) stepwatch_task_interval_seconds{task="lake"} + 300
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The lake is over five minutes late. Run `stepwatch status` for the reason.

      - alert: StepwatchRuleFailing
        expr: stepwatch_alerts{rule="rule_failed", state="firing"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: An alert rule fails. Run `stepwatch alerts`.

      - alert: StepwatchDeadLetters
        expr: stepwatch_recent_dead_letters > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Messages were refused. See the dead_letters table.

      - alert: StepwatchDrops
        expr: stepwatch_recent_drops > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Producers dropped records. See the drops table.

      - alert: StepwatchGap
        expr: stepwatch_recent_gaps > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Messages left the topics before they were stored. See the gaps table.

      - alert: StepwatchNotificationsFailing
        expr: stepwatch_notifications_retrying > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A receiver takes no notifications. See the notifications table.

      - alert: StepwatchIntakeFailing
        expr: rate(stepwatch_intake_requests_total{outcome="failed"}[5m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Intake cannot publish to the topics.

      - alert: StepwatchDebugBufferFull
        expr: stepwatch_tfdbg_buffer_bytes / stepwatch_tfdbg_buffer_limit_bytes > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A gateway is about to drop debugger events.
