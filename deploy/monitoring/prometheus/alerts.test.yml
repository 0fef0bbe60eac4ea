# In each case the service is healthy for the first 20 minutes.
rule_files: [alerts.yml]

tests:
  - name: one ready worker is enough
    interval: 1m
    input_series:
      - {series: 'espalier_ready{instance="a"}', values: 1x5 0x30}
      - {series: 'espalier_ready{instance="b"}', values: 1x20 stale}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierNoReadyWorker}
      - eval_time: 23m
        alertname: EspalierNoReadyWorker
        exp_alerts: [{exp_labels: {severity: page}, exp_annotations: {summary: No worker is ready.}}]

  - name: slow recommendations count, and slow builds do not
    interval: 1m
    input_series:
      - series: espalier_request_duration_seconds_bucket{method="recommend", status="ok", le="0.1"}
        values: 0+995x20 20850+950x20
      - series: espalier_request_duration_seconds_bucket{method="recommend", status="ok", le="0.25"}
        values: 0+1000x41
      - series: espalier_request_duration_seconds_bucket{method="recommend", status="ok", le="+Inf"}
        values: 0+1000x41
      - series: espalier_request_duration_seconds_bucket{method="publish_model", status="ok", le="+Inf"}
        values: 0+1000x41
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierSlow}
      - eval_time: 35m
        alertname: EspalierSlow
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: Over 1% of recommendations take more than 100 ms.}

  - name: our errors count, and callers' mistakes do not
    interval: 1m
    input_series:
      - {series: 'espalier_request_duration_seconds_count{status="ok"}', values: 0+1000x41}
      - {series: 'espalier_request_duration_seconds_count{status="invalid"}', values: 0+500x41}
      - {series: 'espalier_request_duration_seconds_count{status="internal"}', values: 0+1x20 50+30x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierErrors}
      - eval_time: 35m
        alertname: EspalierErrors
        exp_alerts: [{exp_labels: {severity: page}, exp_annotations: {summary: Over 1% of calls fail.}}]

  - name: steady shedding counts, and one small burst does not
    interval: 1m
    input_series:
      - {series: 'espalier_request_duration_seconds_count{status="ok"}', values: 0+10000x41}
      - {series: espalier_shed_requests_total, values: 0x10 30x9 130+100x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: EspalierShedding}
      - eval_time: 35m
        alertname: EspalierShedding
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: Over 0.1% of calls are refused as overloaded.}

  - name: a worker loses the feed, and finds a gap in it
    interval: 1m
    input_series:
      - {series: 'espalier_feed_lag_seconds{instance="a"}', values: 0x40}
      - {series: 'espalier_feed_lag_seconds{instance="b"}', values: 0x19 45 0 60+60x10}
      - {series: 'espalier_feed_gap{instance="a"}', values: 0x40}
      - {series: 'espalier_feed_gap{instance="b"}', values: 0x20 1x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierFeedLag}
      - eval_time: 25m
        alertname: EspalierFeedLag
        exp_alerts:
          - exp_labels: {severity: page, instance: b}
            exp_annotations: {summary: b serves stock that is over 30 s old.}
      - {eval_time: 20m, alertname: EspalierFeedGap}
      - eval_time: 25m
        alertname: EspalierFeedGap
        exp_alerts: [{exp_labels: {severity: page}, exp_annotations: {summary: Feed entries were lost.}}]

  - name: one refused swap alerts for a while
    interval: 1m
    input_series:
      - {series: 'espalier_swaps_total{instance="a", outcome="ok"}', values: 0+1x40}
      - {series: 'espalier_swaps_total{instance="a", outcome="refused"}', values: 0x20 1x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierSwapFailed}
      - eval_time: 22m
        alertname: EspalierSwapFailed
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, outcome: refused}
            exp_annotations: {summary: a refused a version.}
      - {eval_time: 40m, alertname: EspalierSwapFailed}

  - name: losing the lease is no failure
    interval: 1m
    input_series:
      - {series: 'espalier_builds_total{instance="a", outcome="fenced"}', values: 0+1x40}
      - {series: 'espalier_builds_total{instance="a", outcome="failed"}', values: 0x20 1x20}
      - {series: 'up{job="espalier-builder", instance="a"}', values: 1x20 0x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierBuildFailed}
      - eval_time: 22m
        alertname: EspalierBuildFailed
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, outcome: failed}
            exp_annotations: {summary: a failed to build a version.}
      - {eval_time: 25m, alertname: EspalierNoBuilder}
      - eval_time: 35m
        alertname: EspalierNoBuilder
        exp_alerts: [{exp_labels: {severity: ticket}, exp_annotations: {summary: No builder is running.}}]

  - name: a stuck worker alerts, and one that always trails by a build does not
    interval: 1m
    input_series:
      - {series: 'espalier_index_version{instance="a"}', values: 2+1x40}
      - {series: 'espalier_index_version{instance="b"}', values: 1+1x20 21x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierVersionsDiffer}
      - eval_time: 30m
        alertname: EspalierVersionsDiffer
        exp_alerts:
          - exp_labels: {severity: ticket, instance: b}
            exp_annotations: {summary: b lacks a version that another had five minutes ago.}

  - name: dropped pages and a failed archive alert for a while
    interval: 1m
    input_series:
      - {series: 'espalier_dropped_pages_total{instance="a"}', values: 0x20 500x20}
      - {series: 'espalier_archives_total{instance="a", outcome="ok"}', values: 0+1x40}
      - {series: 'espalier_archives_total{instance="a", outcome="failed"}', values: 0x20 1x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: EspalierPagesDropped}
      - eval_time: 22m
        alertname: EspalierPagesDropped
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a}
            exp_annotations: {summary: a left pages out of the event log.}
      - {eval_time: 40m, alertname: EspalierPagesDropped}
      - {eval_time: 20m, alertname: EspalierArchiveFailed}
      - eval_time: 22m
        alertname: EspalierArchiveFailed
        exp_alerts:
          - exp_labels: {severity: ticket, instance: a, outcome: failed}
            exp_annotations: {summary: a failed to archive the event log.}
      - {eval_time: 40m, alertname: EspalierArchiveFailed}

  - name: a trainer that keeps failing alerts, through its restarts, until one training ends
    interval: 1m
    input_series:
      - {series: 'espalier_failed_trainings{instance="a"}', values: 2x40 3x10 stale _x3 4x30 0x20}
    alert_rule_test:
      - {eval_time: 40m, alertname: EspalierTrainingFailed}
      - eval_time: 75m
        alertname: EspalierTrainingFailed
        exp_alerts:
          - exp_labels: {severity: ticket}
            exp_annotations: {summary: The last three trainings failed or were killed.}
      - {eval_time: 100m, alertname: EspalierTrainingFailed}
