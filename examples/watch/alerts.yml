groups:
  - name: canary
    rules:
      - alert: CanaryLeak
        expr: canary_state{state="leak"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.target }} returned one request's canary to another"
          description: This is proof. canary watch --status says what to block. Scanning stops until --resume.

      - alert: CanarySuspect
        expr: canary_state{state="suspect"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.target }} gives answers that a sound engine would not"
          description: On a busy engine this is the likely sign of a leak. canary watch --status says what to do.

      - alert: CanaryFaultyReplica
        expr: canary_replica{status="faulty"} == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.target }} is faulty on replica {{ $labels.replica }}"
          description: Take it out of rotation. canary watch --status says since when.

      - alert: CanaryAlertUndelivered
        expr: increase(canary_errors_total{kind="webhook"}[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The webhook did not accept an alert about {{ $labels.target }}"
          description: The watch's log has the cause, and canary watch --status the state.

      - alert: CanaryBlind
        expr: |
          time() - canary_last_conclusive_timestamp_seconds > 3 * canary_interval_seconds
            unless ignoring (state) canary_state{state="leak"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.target }} has not been tested for three intervals"
          description: The watch's log names the cause, such as a refused key or a spent budget.

      # The last clause notices one watch of several; with --once from cron, the first notices
      # a textfile that has gone stale.
      - alert: CanarySilent
        expr: |
          time() - canary_heartbeat_timestamp_seconds > 2 * canary_interval_seconds + 60
            or absent(canary_heartbeat_timestamp_seconds)
            or (canary_interval_seconds offset 1h unless on (target) canary_interval_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The canary watch has stopped reporting
          description: Nothing is being tested. Check that the service runs and is scraped.

      - alert: CanaryUnsafeDeployment
        expr: canary_preflight{status="unsafe"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.target }} has a pool below its context, or a release that can leak"
          description: Run canary preflight to see which node.
