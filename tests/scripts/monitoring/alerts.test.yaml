# For `promtool test rules`. Only the pool `bad` may cause an alert.
rule_files: [../../../deploy/prometheus/alerts.yaml]
tests:
  - name: the pool's own errors count, and clients' mistakes and idleness do not
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="bad", code="no_worker"}', values: 0+10x30}
      - {series: 'gen_ai_server_request_duration_seconds_count{namespace="n", pool="bad"}', values: 0+90x30}
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="good", code="no_worker"}', values: 0+1x30}
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="good", code="invalid_value"}', values: 0+90x30}
      - {series: 'gen_ai_server_request_duration_seconds_count{namespace="n", pool="good"}', values: 0+90x30}
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="idle", code="no_worker"}', values: 5x30}
      - {series: 'gen_ai_server_request_duration_seconds_count{namespace="n", pool="idle"}', values: 0x30}
    alert_rule_test:
      - {alertname: TercetRequestsFailing, eval_time: 4m}
      - alertname: TercetRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", pool: bad}
            exp_annotations: {summary: n/bad fails 10% of its requests.}

  - name: a start of ten minutes is no alert, and a pool that is not Ready has one alert only
    interval: 1m
    input_series:
      - {series: 'tercet_operator_pool_ready{namespace="n", pool="bad"}', values: 0x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="bad", role="decode", state="wanted"}', values: 1x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="bad", role="decode", state="ready"}', values: 0x30}
      - {series: 'tercet_operator_pool_ready{namespace="n", pool="good"}', values: 0x10 1x20}
    alert_rule_test:
      - {alertname: TercetPoolNotReady, eval_time: 10m}
      - {alertname: TercetReplicasMissing, eval_time: 20m}
      - alertname: TercetPoolNotReady
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: n/bad is not Ready.}

  - name: a long rollout is no alert, unless it meets a fault or never ends
    interval: 1m
    input_series:
      - {series: 'tercet_operator_pool_ready{namespace="n", pool="good"}', values: 1x4 0x90 1x60}
      - {series: 'tercet_operator_pool_reason{namespace="n", pool="good", reason="RollingOut"}', values: _x5 1x90 stale}
      - {series: 'tercet_operator_pool_ready{namespace="fault", pool="bad"}', values: 1x4 0x150}
      - {series: 'tercet_operator_pool_reason{namespace="fault", pool="bad", reason="Crashing"}', values: _x5 1x150}
      - {series: 'tercet_operator_pool_ready{namespace="stuck", pool="bad"}', values: 1x4 0x150}
      - {series: 'tercet_operator_pool_reason{namespace="stuck", pool="bad", reason="RollingOut"}', values: _x5 1x150}
    alert_rule_test:
      - alertname: TercetPoolNotReady
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: fault, pool: bad}
            exp_annotations: {summary: fault/bad is not Ready.}
      - alertname: TercetPoolNotReady
        eval_time: 145m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: fault, pool: bad}
            exp_annotations: {summary: fault/bad is not Ready.}
          - exp_labels: {severity: warning, namespace: stuck, pool: bad}
            exp_annotations: {summary: stuck/bad is not Ready.}

  - name: a serving pool lacks pods, and one scaled to zero does not
    interval: 1m
    input_series:
      - {series: 'tercet_operator_pool_ready{namespace="n", pool="bad"}', values: 1x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="bad", role="decode", state="wanted"}', values: 3x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="bad", role="decode", state="ready"}', values: 1x30}
      - {series: 'tercet_operator_pool_ready{namespace="n", pool="good"}', values: 1x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="good", role="decode", state="wanted"}', values: 0x30}
      - {series: 'tercet_operator_replicas{namespace="n", pool="good", role="decode", state="ready"}', values: 0x30}
    alert_rule_test:
      - {alertname: TercetReplicasMissing, eval_time: 10m}
      - alertname: TercetReplicasMissing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: decode}
            exp_annotations: {summary: n/bad lacks 2 of its decode replicas.}

  - name: lasting overload counts, and a burst or a tenant at its own cap does not
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="bad", code="overloaded"}', values: 0+20x30}
      - {series: 'gen_ai_server_request_duration_seconds_count{namespace="n", pool="bad"}', values: 0+80x30}
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="good", code="overloaded"}', values: 0x3 900x26}
      - {series: 'tercet_gateway_errors_total{namespace="n", pool="good", code="concurrency_limit"}', values: 0+90x30}
      - {series: 'gen_ai_server_request_duration_seconds_count{namespace="n", pool="good"}', values: 0+80x30}
    alert_rule_test:
      - {alertname: TercetOverloaded, eval_time: 8m}
      - {alertname: TercetRequestsFailing, eval_time: 15m}
      - alertname: TercetOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: n/bad refuses 20% of its requests for lack of room.}

  - name: each target is judged by its own misses
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_slo_misses_total{namespace="n", pool="bad", slo="ttft"}', values: 0+20x30}
      - {series: 'tercet_gateway_slo_misses_total{namespace="n", pool="bad", slo="tpot"}', values: 0+20x30}
      - {series: 'gen_ai_server_time_to_first_token_seconds_count{namespace="n", pool="bad"}', values: 0+100x30}
      - {series: 'gen_ai_server_time_per_output_token_seconds_count{namespace="n", pool="bad"}', values: 0+80x30}
      - {series: 'tercet_gateway_slo_misses_total{namespace="n", pool="good", slo="ttft"}', values: 0+7x30}
      - {series: 'tercet_gateway_slo_misses_total{namespace="n", pool="good", slo="tpot"}', values: 0+7x30}
      - {series: 'gen_ai_server_time_to_first_token_seconds_count{namespace="n", pool="good"}', values: 0+100x30}
      - {series: 'gen_ai_server_time_per_output_token_seconds_count{namespace="n", pool="good"}', values: 0+100x30}
    alert_rule_test:
      - {alertname: TercetFirstTokenSlow, eval_time: 8m}
      - {alertname: TercetOutputSlow, eval_time: 8m}
      - alertname: TercetFirstTokenSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: n/bad misses its TTFT target for 20% of requests.}
      - alertname: TercetOutputSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: n/bad misses its TPOT target for 25% of requests.}

  - name: handoffs are counted at decode only, and one lost worker is no alert
    interval: 1m
    input_series:
      - {series: 'tercet_handoff_failures_total{namespace="n", pool="bad", role="decode"}', values: 0+10x30}
      - {series: 'tercet_handoff_seconds_count{namespace="n", pool="bad", role="decode"}', values: 0+10x30}
      - {series: 'tercet_handoff_seconds_count{namespace="n", pool="bad", role="prefill"}', values: 0+20x30}
      - {series: 'tercet_handoff_failures_total{namespace="n", pool="good", role="decode"}', values: 0x3 50x26}
      - {series: 'tercet_handoff_seconds_count{namespace="n", pool="good", role="decode"}', values: 0+10x30}
    alert_rule_test:
      - {alertname: TercetHandoffsFailing, eval_time: 8m}
      - alertname: TercetHandoffsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: "In n/bad, 50% of handoffs from prefill fail."}

  - name: fallbacks that go on, but not one burst, nor a pool that has no vLLM
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_fallbacks_total{namespace="n", pool="bad", cause="transfer"}', values: 0+10x30}
      - {series: 'tercet_gateway_handoffs_total{namespace="n", pool="bad"}', values: 0x30}
      - {series: 'tercet_gateway_fallbacks_total{namespace="n", pool="good", cause="silent"}', values: 0x3 50x26}
      - {series: 'tercet_gateway_handoffs_total{namespace="n", pool="good"}', values: 0+10x30}
      - {series: 'tercet_gateway_fallbacks_total{namespace="n", pool="own", cause="silent"}', values: 0x30}
      - {series: 'tercet_gateway_handoffs_total{namespace="n", pool="own"}', values: 0x30}
    alert_rule_test:
      - {alertname: TercetDecodeFallingBack, eval_time: 8m}
      - alertname: TercetDecodeFallingBack
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad}
            exp_annotations: {summary: "In n/bad, vLLM's decode reads 100% of prompts without prefill."}

  - name: vLLM's preemptions count too
    interval: 1m
    input_series:
      - {series: 'vllm:num_preemptions_total{namespace="n", pool="bad", role="decode"}', values: 0+2x30}
    alert_rule_test:
      - alertname: TercetKVCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: decode}
            exp_annotations: {summary: "In n/bad, decode keeps running out of KV pages."}

  - name: preemptions that go on, but not one burst
    interval: 1m
    input_series:
      - {series: 'tercet_worker_preemptions_total{namespace="n", pool="bad", role="decode"}', values: 0+2x30}
      - {series: 'tercet_worker_preemptions_total{namespace="n", pool="good", role="decode"}', values: 0x3 40x26}
    alert_rule_test:
      - {alertname: TercetKVCacheFull, eval_time: 10m}
      - alertname: TercetKVCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: decode}
            exp_annotations: {summary: "In n/bad, decode keeps running out of KV pages."}

  - name: preempted flex work is no alert, unless interactive sequences wait too
    interval: 1m
    input_series:
      - {series: 'tercet_worker_preemptions_total{namespace="n", pool="bad", role="decode"}', values: 0+2x30}
      - {series: 'tercet_worker_flex_sequences{namespace="n", pool="bad", role="decode", state="waiting"}', values: 8x30}
      - {series: 'tercet_worker_sequences{namespace="n", pool="bad", role="decode", state="waiting"}', values: 2x30}
      - {series: 'tercet_worker_preemptions_total{namespace="n", pool="good", role="decode"}', values: 0+2x30}
      - {series: 'tercet_worker_flex_sequences{namespace="n", pool="good", role="decode", state="waiting"}', values: 8x30}
      - {series: 'tercet_worker_sequences{namespace="n", pool="good", role="decode", state="waiting"}', values: 0x3 1 0x3 1 0x3 1 0x3 1 0x3 1}
    alert_rule_test:
      - alertname: TercetKVCacheFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: decode}
            exp_annotations: {summary: "In n/bad, decode keeps running out of KV pages."}

  - name: a disk that keeps failing, but not a tier at its cap, a shared folder or one power cut
    interval: 1m
    input_series:
      - {series: 'tercet_kv_dropped_pages_total{namespace="n", pool="bad", role="decode", cause="disk"}', values: 0+9x30}
      - {series: 'tercet_kv_misses_total{namespace="n", pool="bad", role="decode", cause="slow"}', values: 0x30}
      - {series: 'tercet_kv_dropped_pages_total{namespace="n", pool="bad", role="prefill", cause="disk"}', values: 0x30}
      - {series: 'tercet_kv_misses_total{namespace="n", pool="bad", role="prefill", cause="damaged"}', values: 0+1x30}
      - {series: 'tercet_kv_dropped_pages_total{namespace="n", pool="good", role="decode", cause="full"}', values: 0+99x30}
      - {series: 'tercet_kv_misses_total{namespace="n", pool="good", role="decode", cause="missing"}', values: 0+9x30}
      - {series: 'tercet_kv_misses_total{namespace="n", pool="good", role="decode", cause="damaged"}', values: 0x3 40x26}
    alert_rule_test:
      - {alertname: TercetColdTierFailing, eval_time: 10m}
      - alertname: TercetColdTierFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: decode}
            exp_annotations: {summary: "In n/bad, the disk of decode keeps losing KV pages."}
          - exp_labels: {severity: warning, namespace: "n", pool: bad, role: prefill}
            exp_annotations: {summary: "In n/bad, the disk of prefill keeps losing KV pages."}

  - name: reloads that keep failing, but not an API server's restart
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_reload_failures_total{namespace="n", pool="bad", what="keys"}', values: 0+60x30}
      - {series: 'tercet_gateway_reload_failures_total{namespace="n", pool="good", what="endpoints"}', values: 0x3 9x26}
    alert_rule_test:
      - {alertname: TercetReloadFailing, eval_time: 8m}
      - alertname: TercetReloadFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: bad, what: keys}
            exp_annotations: {summary: A gateway of n/bad cannot read its keys.}

  - name: an MCP server is down or keeps crashing on one worker, and another only restarts
    interval: 1m
    input_series:
      - {series: 'tercet_tool_server_up{namespace="n", pool="p", server="wiki", instance="a"}', values: 1x20}
      - {series: 'tercet_tool_server_up{namespace="n", pool="p", server="wiki", instance="b"}', values: 1x5 0x6 1 0x7}
      - {series: 'tercet_tool_server_up{namespace="n", pool="p", server="mail", instance="a"}', values: 1x8 0x2 1x9}
    alert_rule_test:
      - {alertname: TercetToolServerDown, eval_time: 11m}
      - alertname: TercetToolServerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pool: p, server: wiki}
            exp_annotations: {summary: "In n/p, the tools of wiki are down."}

  - name: the leader goes away, and the standby does not take over
    interval: 1m
    input_series:
      - {series: 'tercet_operator_leader{namespace="tercet", instance="a"}', values: 1x14 stale}
      - {series: 'tercet_operator_leader{namespace="tercet", instance="b"}', values: 0x30}
      - {series: 'tercet_gateway_slo_seconds{namespace="n", pool="good", slo="ttft"}', values: 2x30}
    alert_rule_test:
      - {alertname: TercetOperatorDown, eval_time: 20m}
      - alertname: TercetOperatorDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Pools are running, but no Tercet operator that is being scraped is the leader."}

  - name: the standby takes over
    interval: 1m
    input_series:
      - {series: 'tercet_operator_leader{namespace="tercet", instance="a"}', values: 1x4 stale}
      - {series: 'tercet_operator_leader{namespace="tercet", instance="b"}', values: 0x4 1x25}
      - {series: 'tercet_gateway_slo_seconds{namespace="n", pool="good", slo="ttft"}', values: 2x30}
    alert_rule_test:
      - {alertname: TercetOperatorDown, eval_time: 30m}

  - name: a pool on one machine needs no operator
    interval: 1m
    input_series:
      - {series: 'tercet_gateway_slo_seconds{namespace="local", pool="good", slo="ttft"}', values: 2x30}
    alert_rule_test:
      - {alertname: TercetOperatorDown, eval_time: 30m}

  - name: failed reconciles count, and outdated ones do not
    interval: 1m
    input_series:
      - {series: 'tercet_operator_reconciles_total{result="outdated"}', values: 0+4x45}
      - {series: 'tercet_operator_reconciles_total{result="error"}', values: 0x20 4+4x24}
    alert_rule_test:
      - {alertname: TercetReconcilesFailing, eval_time: 30m}
      - alertname: TercetReconcilesFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: The Tercet operator keeps failing to reconcile a pool.}
