# docs/operations.md says what to do about each. `promtool test rules alerts.test.yml` tests them.
groups:
  - name: espalier-serving
    rules:
      - alert: EspalierNoReadyWorker
        expr: absent(espalier_ready == 1)
        for: 1m
        labels: {severity: page}
        annotations: {summary: No worker is ready.}

      - alert: EspalierSlow
        expr: >-
          histogram_quantile(0.99, sum by (le)
            (rate(espalier_request_duration_seconds_bucket{method="recommend", status="ok"}[5m]))) > 0.1
        for: 10m
        labels: {severity: page}
        annotations: {summary: Over 1% of recommendations take more than 100 ms.}

      # A caller's own mistakes are not counted, and shedding has its own alert.
      - alert: EspalierErrors
        expr: >-
          sum(rate(espalier_request_duration_seconds_count{
            status=~"internal|not_ready|store_unavailable|deadline_exceeded"}[5m]))
          / sum(rate(espalier_request_duration_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: page}
        annotations: {summary: Over 1% of calls fail.}

      - alert: EspalierShedding
        expr: >-
          sum(rate(espalier_shed_requests_total[5m]))
          / sum(rate(espalier_request_duration_seconds_count[5m])) > 0.001
        for: 5m
        labels: {severity: page}
        annotations: {summary: Over 0.1% of calls are refused as overloaded.}

  - name: espalier-inventory
    rules:
      - alert: EspalierFeedLag
        expr: espalier_feed_lag_seconds > 30
        for: 1m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} serves stock that is over 30 s old."}

      - alert: EspalierFeedGap
        expr: max(espalier_feed_gap) == 1
        for: 1m
        labels: {severity: page}
        annotations: {summary: Feed entries were lost.}

      - alert: EspalierSwapFailed
        expr: increase(espalier_swaps_total{outcome="refused"}[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} refused a version."}

      - alert: EspalierBuildFailed
        expr: increase(espalier_builds_total{outcome="failed"}[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} failed to build a version."}

      - alert: EspalierNoBuilder
        expr: absent(up{job="espalier-builder"} == 1)
        for: 10m
        labels: {severity: ticket}
        annotations: {summary: No builder is running.}

      # Against the newest version of five minutes ago: while builds follow each other, some worker always trails.
      - alert: EspalierVersionsDiffer
        expr: espalier_index_version < on () group_left () max(espalier_index_version offset 5m)
        for: 1m
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} lacks a version that another had five minutes ago."}

  - name: espalier-log
    rules:
      - alert: EspalierPagesDropped
        expr: increase(espalier_dropped_pages_total[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} left pages out of the event log."}

      - alert: EspalierArchiveFailed
        expr: increase(espalier_archives_total{outcome="failed"}[15m]) > 0
        labels: {severity: ticket}
        annotations: {summary: "{{ $labels.instance }} failed to archive the event log."}

      # A trainer that is killed again and again is often missing from a scrape.
      - alert: EspalierTrainingFailed
        expr: max(max_over_time(espalier_failed_trainings[10m])) >= 3
        for: 30m
        labels: {severity: ticket}
        annotations: {summary: The last three trainings failed or were killed.}
