# Generated from scripts/monitoring by `make generate`. Do not edit.
groups:
- name: tercet
  rules:
  - alert: TercetRequestsFailing
    expr: sum by (namespace, pool) (rate(tercet_gateway_errors_total{code=~"internal_error|model_replaced|model_unavailable|no_worker|shutting_down|worker_failed"}[5m]))
      / (sum by (namespace, pool) (rate(tercet_gateway_errors_total{code=~"internal_error|model_replaced|model_unavailable|no_worker|shutting_down|worker_failed"}[5m]))
      + sum by (namespace, pool) (rate(gen_ai_server_request_duration_seconds_count{error_type=""}[5m]))) > 0.05
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} fails {{ $value | humanizePercentage }} of its requests.'
  - alert: TercetPoolNotReady
    expr: max by (namespace, pool) (tercet_operator_pool_ready) == 0 unless (max by (namespace, pool) (tercet_operator_pool_reason{reason="RollingOut"})
      and max by (namespace, pool) (max_over_time(tercet_operator_pool_ready[2h])) == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} is not Ready.'
  - alert: TercetReplicasMissing
    expr: max by (namespace, pool, role) (tercet_operator_replicas{state="wanted"}) - max by (namespace, pool, role)
      (tercet_operator_replicas{state="ready"}) > 0 and on (namespace, pool) tercet_operator_pool_ready == 1
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} lacks {{ $value }} of its {{ $labels.role }} replicas.'
  - alert: TercetOverloaded
    expr: sum by (namespace, pool) (rate(tercet_gateway_errors_total{code="overloaded"}[5m])) / (sum by (namespace,
      pool) (rate(tercet_gateway_errors_total{code="overloaded"}[5m])) + sum by (namespace, pool) (rate(gen_ai_server_request_duration_seconds_count{error_type=""}[5m])))
      > 0.05
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} refuses {{ $value | humanizePercentage }} of its requests
        for lack of room.'
  - alert: TercetFirstTokenSlow
    expr: sum by (namespace, pool) (rate(tercet_gateway_slo_misses_total{slo="ttft"}[5m])) / sum by (namespace,
      pool) (rate(gen_ai_server_time_to_first_token_seconds_count[5m])) > 0.1
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} misses its TTFT target for {{ $value | humanizePercentage
        }} of requests.'
  - alert: TercetOutputSlow
    expr: sum by (namespace, pool) (rate(tercet_gateway_slo_misses_total{slo="tpot"}[5m])) / sum by (namespace,
      pool) (rate(gen_ai_server_time_per_output_token_seconds_count[5m])) > 0.1
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.namespace }}/{{ $labels.pool }} misses its TPOT target for {{ $value | humanizePercentage
        }} of requests.'
  - alert: TercetHandoffsFailing
    expr: sum by (namespace, pool) (rate(tercet_handoff_failures_total{role="decode"}[5m])) / (sum by (namespace,
      pool) (rate(tercet_handoff_failures_total{role="decode"}[5m])) + sum by (namespace, pool) (rate(tercet_handoff_seconds_count{role="decode"}[5m])))
      > 0.05
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: In {{ $labels.namespace }}/{{ $labels.pool }}, {{ $value | humanizePercentage }} of handoffs from
        prefill fail.
  - alert: TercetDecodeFallingBack
    expr: sum by (namespace, pool) (rate(tercet_gateway_fallbacks_total[5m])) / (sum by (namespace, pool) (rate(tercet_gateway_fallbacks_total[5m]))
      + sum by (namespace, pool) (rate(tercet_gateway_handoffs_total[5m]))) > 0.05
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: In {{ $labels.namespace }}/{{ $labels.pool }}, vLLM's decode reads {{ $value | humanizePercentage
        }} of prompts without prefill.
  - alert: TercetKVCacheFull
    expr: (sum by (namespace, pool, role) (rate(tercet_worker_preemptions_total[5m])) or sum by (namespace, pool,
      role) (rate(vllm:num_preemptions_total[5m]))) > 0 unless (sum by (namespace, pool, role) (max_over_time(tercet_worker_flex_sequences[5m]))
      > 0 unless sum by (namespace, pool, role) (avg_over_time(tercet_worker_sequences{state="waiting"}[5m])) >=
      0.5)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: In {{ $labels.namespace }}/{{ $labels.pool }}, {{ $labels.role }} keeps running out of KV pages.
  - alert: TercetColdTierFailing
    expr: sum by (namespace, pool, role) (sum by (namespace, pool, role, cause) (rate(tercet_kv_dropped_pages_total{cause="disk"}[5m]))
      or sum by (namespace, pool, role, cause) (rate(tercet_kv_misses_total{cause=~"damaged|slow"}[5m]))) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: In {{ $labels.namespace }}/{{ $labels.pool }}, the disk of {{ $labels.role }} keeps losing KV pages.
  - alert: TercetToolServerDown
    expr: min by (namespace, pool, server) (avg_over_time(tercet_tool_server_up[5m])) < 0.5
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: In {{ $labels.namespace }}/{{ $labels.pool }}, the tools of {{ $labels.server }} are down.
  - alert: TercetReloadFailing
    expr: sum by (namespace, pool, what) (rate(tercet_gateway_reload_failures_total[5m])) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: A gateway of {{ $labels.namespace }}/{{ $labels.pool }} cannot read its {{ $labels.what }}.
  - alert: TercetOperatorDown
    expr: absent(tercet_operator_leader == 1) and on () tercet_gateway_slo_seconds{namespace!="local"}
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: Pools are running, but no Tercet operator that is being scraped is the leader.
  - alert: TercetReconcilesFailing
    expr: sum(rate(tercet_operator_reconciles_total{result="error"}[5m])) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The Tercet operator keeps failing to reconcile a pool.
