# promtool test rules rules.test.yml
# Each rule is quiet while all is well, and fires once it is not.
rule_files: [rules.yml]

tests:
  - interval: 1m
    input_series:
      - series: up{job="stepwatch", instance="a"}
        values: 1x30 0x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchDown}
      - eval_time: 40m
        alertname: StepwatchDown
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: critical}
            exp_annotations:
              summary: Stepwatch does not answer scrapes.

  - interval: 1m
    input_series:
      - series: up{job="stepwatch", instance="a"}
        values: 1x30 stale
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchNotScraped}
      - eval_time: 40m
        alertname: StepwatchNotScraped
        exp_alerts:
          - exp_labels: {job: stepwatch, severity: critical}
            exp_annotations:
              summary: Prometheus has no Stepwatch to scrape.

  - interval: 1m
    input_series:
      - series: stepwatch_store_up{job="stepwatch", instance="a"}
        values: 1x30 0x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchStoreDown}
      - eval_time: 40m
        alertname: StepwatchStoreDown
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: critical}
            exp_annotations:
              summary: The store does not answer. Run `stepwatch status` for the reason.

  - interval: 1m
    input_series:
      - series: stepwatch_ingest_up{job="stepwatch", instance="a"}
        values: 1x30 0x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchIngestStopped}
      - eval_time: 40m
        alertname: StepwatchIngestStopped
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: critical}
            exp_annotations:
              summary: The consumer cannot reach the topics or the store.

  - interval: 1m
    input_series:
      - series: stepwatch_ingest_behind_seconds{job="stepwatch", instance="a"}
        values: 5x30 121+60x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchIngestBehind}
      - eval_time: 40m
        alertname: StepwatchIngestBehind
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: warning}
            exp_annotations:
              summary: Ingest is over two minutes behind, so alerts are late.

  - interval: 1m
    input_series:
      - series: stepwatch_task_failing{job="stepwatch", instance="a", task="rollups"}
        values: 0x30 1x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchTaskFailing}
      - eval_time: 40m
        alertname: StepwatchTaskFailing
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, task: rollups, severity: warning}
            exp_annotations:
              summary: The rollups job fails.

  - interval: 1m
    input_series:
      - series: stepwatch_task_interval_seconds{job="stepwatch", instance="a", task="rollups"}
        values: 10x60
      - series: stepwatch_start_timestamp_seconds{job="stepwatch", instance="a"}
        values: 0x60
      - series: stepwatch_task_last_success_timestamp_seconds{job="stepwatch", instance="a", task="rollups"}
        values: 0+60x20 1200x40
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchTaskOverdue}
      - eval_time: 40m
        alertname: StepwatchTaskOverdue
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, task: rollups, severity: warning}
            exp_annotations:
              summary: The rollups job is over 15 minutes late.

  # The lake may be as far behind as the time between its passes, and five minutes more.
  - interval: 1m
    input_series:
      - series: stepwatch_task_interval_seconds{job="stepwatch", instance="a", task="lake"}
        values: 600x60
      - series: stepwatch_task_interval_seconds{job="stepwatch", instance="a", task="rollups"}
        values: 10x60
      - series: stepwatch_lake_behind_seconds{job="stepwatch", instance="a"}
        values: 0+60x60
    alert_rule_test:
      - {eval_time: 14m, alertname: StepwatchLakeBehind}
      - eval_time: 20m
        alertname: StepwatchLakeBehind
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: warning}
            exp_annotations:
              summary: The lake is over five minutes late. Run `stepwatch status` for the reason.

  # A job that has never succeeded is timed from the start.
  - interval: 1m
    input_series:
      - series: stepwatch_task_interval_seconds{job="stepwatch", instance="a", task="rollups"}
        values: 10x60
      - series: stepwatch_start_timestamp_seconds{job="stepwatch", instance="a"}
        values: 0x60
    alert_rule_test:
      - {eval_time: 14m, alertname: StepwatchTaskOverdue}
      - eval_time: 40m
        alertname: StepwatchTaskOverdue
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, task: rollups, severity: warning}
            exp_annotations:
              summary: The rollups job is over 15 minutes late.

  - interval: 1m
    input_series:
      - series: stepwatch_alerts{job="stepwatch", instance="a", rule="rule_failed", state="firing"}
        values: 0x30 1x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchRuleFailing}
      - eval_time: 40m
        alertname: StepwatchRuleFailing
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, rule: rule_failed, state: firing, severity: warning}
            exp_annotations:
              summary: An alert rule fails. Run `stepwatch alerts`.

  - interval: 1m
    input_series:
      - series: stepwatch_recent_dead_letters{job="stepwatch", instance="a"}
        values: 0x30 3x14
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchDeadLetters}
      - eval_time: 40m
        alertname: StepwatchDeadLetters
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: warning}
            exp_annotations:
              summary: Messages were refused. See the dead_letters table.

  - interval: 1m
    input_series:
      - series: stepwatch_recent_drops{job="stepwatch", instance="a"}
        values: 0x30 3x14
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchDrops}
      - eval_time: 40m
        alertname: StepwatchDrops
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: warning}
            exp_annotations:
              summary: Producers dropped records. See the drops table.

  - interval: 1m
    input_series:
      - series: stepwatch_recent_gaps{job="stepwatch", instance="a"}
        values: 0x30 1x14
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchGap}
      - eval_time: 40m
        alertname: StepwatchGap
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: critical}
            exp_annotations:
              summary: Messages left the topics before they were stored. See the gaps table.

  - interval: 1m
    input_series:
      - series: stepwatch_notifications_retrying{job="stepwatch", instance="a"}
        values: 0x30 1x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchNotificationsFailing}
      - eval_time: 40m
        alertname: StepwatchNotificationsFailing
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: critical}
            exp_annotations:
              summary: A receiver takes no notifications. See the notifications table.

  - interval: 1m
    input_series:
      - series: stepwatch_intake_requests_total{job="stepwatch", instance="a", outcome="failed"}
        values: 0x30 5+5x30
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchIntakeFailing}
      - eval_time: 40m
        alertname: StepwatchIntakeFailing
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, outcome: failed, severity: critical}
            exp_annotations:
              summary: Intake cannot publish to the topics.

  - interval: 1m
    input_series:
      - series: stepwatch_tfdbg_buffer_bytes{job="stepwatch", instance="a"}
        values: 50x30 95x30
      - series: stepwatch_tfdbg_buffer_limit_bytes{job="stepwatch", instance="a"}
        values: 100x60
    alert_rule_test:
      - {eval_time: 31m, alertname: StepwatchDebugBufferFull}
      - eval_time: 40m
        alertname: StepwatchDebugBufferFull
        exp_alerts:
          - exp_labels: {job: stepwatch, instance: a, severity: warning}
            exp_annotations:
              summary: A gateway is about to drop debugger events.
