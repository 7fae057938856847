# Prometheus alert rules, for a job named baton that scrapes the router. The router passes on its workers' metrics.

groups:
  - name: baton
    rules:
      - alert: BatonRouterDown
        expr: up{job="baton"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} does not answer."

      # `baton up` restarts a worker in less time than lies between two scrapes, so only the counter shows that.
      # On Ray it may come back at another address, whose counter then starts at 1.
      - alert: BatonWorkerLost
        expr: >
          increase(baton:worker_outages_total[10m]) > 0
          or baton:worker_outages_total > 0 unless on (instance, worker) baton:worker_outages_total offset 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.worker_type }} worker at {{ $labels.worker }} was lost in the last ten minutes."

      - alert: BatonWorkerDown
        expr: smg_worker_health == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.worker_type }} worker at {{ $labels.worker }} has been down for five minutes."

      - alert: BatonNoWorkerInRotation
        expr: max by (job, instance) (baton:worker_in_rotation) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The router at {{ $labels.instance }} has no worker that takes requests."

      - alert: BatonRequestsFail
        expr: >
          sum by (job, instance) (rate(smg_http_requests_total{method="POST", status=~"5.."}[5m]))
          / sum by (job, instance) (rate(smg_http_requests_total{method="POST"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail."

      - alert: BatonSloMissed
        expr: >
          sum by (job, instance) (rate(baton:router_slo_requests_total{result="missed"}[10m]))
          / sum by (job, instance) (rate(baton:router_slo_requests_total[10m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} miss the SLO."

      - alert: BatonKvCacheFull
        expr: sglang:token_usage > 0.9 and sglang:num_queue_reqs > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait for KV pages on {{ $labels.worker }}. Raise --max-total-tokens, or add a worker."
