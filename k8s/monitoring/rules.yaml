apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: stillhouse
spec:
  groups:
    - name: stillhouse
      rules:
        - alert: StillhouseStalled
          expr: |
            max by (namespace, run, stage) (stillhouse_running) == 1
            and time() - max by (namespace, run, stage) (stillhouse_last_progress_timestamp_seconds) > 1800
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.stage }} of {{ $labels.run }} has finished no row or step for 30 minutes."
        # A loss that is not finite ends the job, so that case looks back. NaN alone differs from itself.
        - alert: StillhouseDiverged
          expr: |
            count by (namespace, run) (
              (last_over_time(stillhouse_loss{term="total"}[1h]) * 0 != 0)
              or (
                avg_over_time(stillhouse_loss{term="total"}[10m])
                > 2 * avg_over_time(stillhouse_loss{term="total"}[30m] offset 10m) + 0.1
              )
            )
          labels: {severity: critical}
          annotations:
            summary: "The loss of {{ $labels.run }} is not finite, or has doubled."
        - alert: StillhouseStarvedOfData
          expr: |
            max by (namespace, run) (stillhouse_running) == 1
            and max by (namespace, run) (
              avg_over_time(stillhouse_data_wait_seconds[10m]) / avg_over_time(stillhouse_step_seconds[10m])
            ) > 0.3
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} spends over 30% of each step waiting for data."
        - alert: StillhouseCheckpointTooOld
          expr: |
            max by (namespace, run, stage) (stillhouse_running) == 1
            and time() - max by (namespace, run, stage) (stillhouse_checkpoint_timestamp_seconds) > 5400
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has stored no checkpoint for 90 minutes."
        - alert: StillhouseGateFailed
          expr: max by (namespace, run) (last_over_time(stillhouse_gate_passed[6h])) == 0
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} failed its gate, and nothing was promoted."
