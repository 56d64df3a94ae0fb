# Prometheus rules for the query workers' /metrics. List this file under `rule_files`.
groups:
  - name: facedex
    rules:
      - alert: FacedexCannotFollowGallery
        expr: facedex_snapshot_age_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A worker cannot read the gallery's log, and refuses requests"}
      - alert: FacedexRequestsFail
        expr: >
          sum(rate(facedex_request_seconds_count{status=~"5.."}[5m]))
          / sum(rate(facedex_request_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 1% of requests fail. The workers' logs have the causes"}
      - alert: FacedexOverloaded
        expr: sum(rate(facedex_request_seconds_count{status="429"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Requests are being refused for lack of room. Add workers or memory"}
      - alert: FacedexIntakeBehind
        expr: max(facedex_intake_age_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Notifications have waited ten minutes for the intake"}
      - alert: FacedexPhotosFail
        expr: max(delta(facedex_failed_photos[1h])) > 100
        labels: {severity: warning}
        annotations: {summary: "Over 100 more photos could not be read within an hour. See `facedex status`"}
      - alert: FacedexNobodyMatches
        expr: >
          sum(increase(facedex_probes_total{outcome="no_match"}[1h])) > 200
          and sum(increase(facedex_probes_total{outcome="match"}[1h])) == 0
        labels: {severity: warning}
        annotations: {summary: "Faces are being searched for, and none has matched in an hour"}
