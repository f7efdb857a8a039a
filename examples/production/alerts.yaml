# Prometheus alert rules. The thresholds are starting points.
# A counter appears with its first count, which increase() misses. So rare events have an `unless` for that.
groups:
  - name: guardmw
    rules:
      - alert: GuardmwTrafficUnguarded
        expr: |
          increase(guardmw_unguarded_total[15m]) > 0
          or (guardmw_unguarded_total unless guardmw_unguarded_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "Model traffic passes unguarded ({{ $labels.cause }}). The guardmw.unguarded record says what to set."

      - alert: GuardmwOwnError
        expr: |
          increase(guardmw_trips_total{reason=~"internal_error|parser_error"}[15m]) > 0
          or (guardmw_trips_total{reason=~"internal_error|parser_error"} unless guardmw_trips_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: "A reply ended in {{ $labels.reason }}. The guardmw.trip record has the traceback."

      - alert: GuardmwManyTrips
        expr: |
          sum by (job, profile, reason) (rate(guardmw_trips_total{enforced="true", reason!="shutdown"}[10m]))
          / ignoring (reason) group_left sum by (job, profile) (rate(guardmw_streams_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of replies end in {{ $labels.reason }}. Replay a capture to see why."

      - alert: GuardmwManyMalformedCalls
        expr: |
          sum by (job, profile) (rate(guardmw_malformed_calls_total[10m]))
          / sum by (job, profile) (rate(guardmw_streams_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Many calls are malformed. Check FORMAT with guardmw detect, or set RETRIES."

      - alert: GuardmwUpstreamFailing
        expr: sum by (job, instance, cause) (rate(guardmw_upstream_failures_total[5m])) > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The sidecar's upstream is failing ({{ $labels.cause }})."

      - alert: GuardmwHoldsMuch
        expr: guardmw_held_bytes > 0.8 * 256 * 1024 * 1024  # MAX_HELD_BYTES, times the workers
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Held bytes are near MAX_HELD_BYTES, where the largest holder trips."
