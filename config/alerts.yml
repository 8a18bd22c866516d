# Example Prometheus rules for modeld's metrics. They expect a scrape job named modeld.
groups:
  - name: modeld
    rules:
      - alert: ModeldDown
        expr: up{job="modeld"} == 0 or modeld_up == 0
        for: 15s
        labels: {severity: critical}
        annotations:
          summary: modeld does not answer. See `systemctl status modeld`.

      # A parked car has no camera, which is normal.
      - alert: ModeldUnhealthy
        expr: modeld_healthy == 0 and ignoring(state) modeld_state{state="waitingForCamera"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: modeld is not healthy. `modeld status` says why.

      # This one also fires while the car is parked.
      - alert: ModeldProblem
        expr: modeld_problems > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} is failing. `modeld status` says why."

      # A car that is parked in the dark also has a black picture.
      - alert: ModeldBadPicture
        expr: modeld_picture_warning == 1
        for: 1m
        labels: {severity: info}
        annotations:
          summary: "The {{ $labels.camera }} camera's picture is {{ $labels.kind }}."

      - alert: ModeldWorkerFailed
        expr: increase(modeld_worker_failures_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A model's worker crashed, hung or gave a non-finite output.

      # 1 % of 20 frames a second.
      - alert: ModeldDroppingFrames
        expr: rate(modeld_frames_dropped_total[1m]) > 0.2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Over 1 % of frames give no output. The cause is {{ $labels.cause }}."

      - alert: ModeldLateFrames
        expr: rate(modeld_frames_late_total[1m]) > 0.2
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Over 1 % of frames are late or invalid. The cause is {{ $labels.cause }}."

      - alert: ModeldSlow
        expr: histogram_quantile(0.99, rate(modeld_latency_seconds_bucket[1m])) > 0.025
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1 % of frames take over half of a frame's 50 ms. `modeld top` shows the stage.

      - alert: ModeldToyModel
        expr: modeld_model_info{toy!=""}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.name }} is not a trained driving model."
