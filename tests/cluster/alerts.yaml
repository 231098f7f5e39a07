# For `promtool test rules`. Each case has a run that must alert and one that must not.
rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'stillhouse_running{run="stuck", stage="train"}', values: 1x60}
      - {series: 'stillhouse_last_progress_timestamp_seconds{run="stuck", stage="train"}', values: 0x60}
      - {series: 'stillhouse_running{run="busy", stage="train"}', values: 1x60}
      - {series: 'stillhouse_last_progress_timestamp_seconds{run="busy", stage="train"}', values: 0+60x60}
      - {series: 'stillhouse_running{run="ended", stage="train"}', values: 0x60}
      - {series: 'stillhouse_last_progress_timestamp_seconds{run="ended", stage="train"}', values: 0x60}
    alert_rule_test:
      - {eval_time: 30m, alertname: StillhouseStalled}
      - eval_time: 40m
        alertname: StillhouseStalled
        exp_alerts:
          - exp_labels: {run: stuck, stage: train, severity: warning}
            exp_annotations: {summary: train of stuck has finished no row or step for 30 minutes.}
  - interval: 1m
    input_series:
      - {series: 'stillhouse_loss{run="nan", term="total"}', values: 1x19 NaN}
      - {series: 'stillhouse_loss{run="rising", term="total"}', values: 1x39 5x20}
      - {series: 'stillhouse_loss{run="falling", term="total"}', values: 4-0.05x60}
      - {series: 'stillhouse_loss{run="tiny", term="total"}', values: 0.001x39 0.01x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: StillhouseDiverged}
      - eval_time: 48m
        alertname: StillhouseDiverged
        exp_alerts:
          - exp_labels: {run: nan, severity: critical}
            exp_annotations: {summary: "The loss of nan is not finite, or has doubled."}
          - exp_labels: {run: rising, severity: critical}
            exp_annotations: {summary: "The loss of rising is not finite, or has doubled."}
  - interval: 1m
    input_series:
      - {series: 'stillhouse_running{run="hungry"}', values: 1x30}
      - {series: 'stillhouse_data_wait_seconds{run="hungry"}', values: 1x30}
      - {series: 'stillhouse_step_seconds{run="hungry"}', values: 2x30}
      - {series: 'stillhouse_running{run="fed"}', values: 1x30}
      - {series: 'stillhouse_data_wait_seconds{run="fed"}', values: 1 0.1x30}
      - {series: 'stillhouse_step_seconds{run="fed"}', values: 2x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: StillhouseStarvedOfData
        exp_alerts:
          - exp_labels: {run: hungry, severity: warning}
            exp_annotations: {summary: hungry spends over 30% of each step waiting for data.}
  - interval: 1m
    input_series:
      - {series: 'stillhouse_running{run="unsaved", stage="train"}', values: 1x120}
      - {series: 'stillhouse_checkpoint_timestamp_seconds{run="unsaved", stage="train"}', values: 0x120}
      - {series: 'stillhouse_running{run="saved", stage="train"}', values: 1x120}
      - {series: 'stillhouse_checkpoint_timestamp_seconds{run="saved", stage="train"}', values: 0x59 3600x60}
    alert_rule_test:
      - eval_time: 100m
        alertname: StillhouseCheckpointTooOld
        exp_alerts:
          - exp_labels: {run: unsaved, stage: train, severity: warning}
            exp_annotations: {summary: unsaved has stored no checkpoint for 90 minutes.}
  - interval: 1m
    input_series:
      - {series: 'stillhouse_gate_passed{run="bad"}', values: 0 stale}
      - {series: 'stillhouse_gate_passed{run="good"}', values: 1 stale}
    alert_rule_test:
      - eval_time: 1h
        alertname: StillhouseGateFailed
        exp_alerts:
          - exp_labels: {run: bad, severity: warning}
            exp_annotations: {summary: "bad failed its gate, and nothing was promoted."}
      - {eval_time: 7h, alertname: StillhouseGateFailed}
