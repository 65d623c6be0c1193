groups:
  - name: callboard
    rules:
      - alert: CallboardStalled
        expr: callboard_round_age_seconds > 300
        for: 1m
        annotations:
          summary: Run {{ $labels.run }} has finished no round for five minutes. Ask `callboard status` why.
      - alert: CallboardActorsLost
        expr: callboard_live_actors < max_over_time(callboard_live_actors[30m])
        for: 5m
        annotations:
          summary: Run {{ $labels.run }} has fewer actors than it had, and none has come back.
      - alert: CallboardRestartsRepeating
        expr: increase(callboard_restarts_total[15m]) > 5
        for: 1m
        annotations:
          summary: Run {{ $labels.run }} keeps restarting its {{ $labels.role }}.
      - alert: CallboardCheckpointTooOld
        expr: callboard_checkpoint_age_seconds > 600 + 2 * (callboard_checkpoint_interval_seconds > 0)
        for: 1m
        annotations:
          summary: Run {{ $labels.run }} is overdue for a checkpoint. Is its disk full?
