rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: 'callboard_round_age_seconds{run="sick"}'
        values: 0+60x10
      - series: 'callboard_round_age_seconds{run="slow"}'
        values: 0 60 120 180 240 0 60 120 180 240 0
    alert_rule_test:
      - { eval_time: 6m, alertname: CallboardStalled, exp_alerts: [] }
      - eval_time: 8m
        alertname: CallboardStalled
        exp_alerts:
          - exp_labels: { run: sick }
            exp_annotations:
              summary: Run sick has finished no round for five minutes. Ask `callboard status` why.

  - interval: 1m
    input_series:
      - series: 'callboard_live_actors{run="sick"}'
        values: 8 8 5x10
      - series: 'callboard_live_actors{run="mended"}'
        values: 8 8 5 5 8x8
      - series: 'callboard_live_actors{run="growing"}'
        values: 1+1x12
    alert_rule_test:
      - { eval_time: 5m, alertname: CallboardActorsLost, exp_alerts: [] }
      - eval_time: 9m
        alertname: CallboardActorsLost
        exp_alerts:
          - exp_labels: { run: sick }
            exp_annotations:
              summary: Run sick has fewer actors than it had, and none has come back.

  - interval: 1m
    input_series:
      - series: 'callboard_restarts_total{run="sick",role="learner"}'
        values: 0+1x20
      - series: 'callboard_restarts_total{run="resumed",role="actors"}'
        values: 2x5 0x15
    alert_rule_test:
      - { eval_time: 3m, alertname: CallboardRestartsRepeating, exp_alerts: [] }
      - eval_time: 12m
        alertname: CallboardRestartsRepeating
        exp_alerts:
          - exp_labels: { run: sick, role: learner }
            exp_annotations:
              summary: Run sick keeps restarting its learner.

  - interval: 1m
    input_series:
      - series: 'callboard_checkpoint_age_seconds{run="sick"}'
        values: 0+60x20
      - series: 'callboard_checkpoint_interval_seconds{run="sick"}'
        values: 60x20
      - series: 'callboard_checkpoint_age_seconds{run="never"}'
        values: 0+60x20
      - series: 'callboard_checkpoint_interval_seconds{run="never"}'
        values: 0x20
    alert_rule_test:
      - { eval_time: 12m, alertname: CallboardCheckpointTooOld, exp_alerts: [] }
      - eval_time: 15m
        alertname: CallboardCheckpointTooOld
        exp_alerts:
          - exp_labels: { run: sick }
            exp_annotations:
              summary: Run sick is overdue for a checkpoint. Is its disk full?
