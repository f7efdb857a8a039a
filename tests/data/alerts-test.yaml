# For `promtool test rules`. Every alert fires on bad figures, and none on good ones.
rule_files: [../../examples/production/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'guardmw_streams_total{dialect="chat"}', values: 0+100x30}
      - {series: 'guardmw_trips_total{dialect="chat",reason="schema",enforced="true"}', values: 0+10x30}
      - {series: 'guardmw_trips_total{dialect="chat",reason="internal_error",enforced="true"}', values: _x25 1x5}
      - {series: 'guardmw_unguarded_total{cause="unknown_route"}', values: _x25 1x5}
      - {series: 'guardmw_malformed_calls_total{dialect="chat"}', values: 0+10x30}
      - {series: 'guardmw_upstream_failures_total{cause="unreachable"}', values: 0+10x30}
      - {series: guardmw_held_bytes, values: 250000000x30}
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing"}))
        eval_time: 30m
        exp_samples: [{value: 6}]
  - interval: 1m
    input_series:
      - {series: 'guardmw_streams_total{dialect="chat",profile="qwen*"}', values: 0+100x30}
      - {series: 'guardmw_trips_total{dialect="chat",profile="qwen*",reason="schema",enforced="true"}', values: 0+1x30}
      - {series: 'guardmw_trips_total{dialect="chat",profile="qwen*",reason="repetition",enforced="false"}', values: 0+50x30}
      - {series: 'guardmw_unguarded_total{cause="unknown_route"}', values: 1x30}
      - {series: guardmw_held_bytes, values: 1000x30}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 30m
        exp_samples: []
