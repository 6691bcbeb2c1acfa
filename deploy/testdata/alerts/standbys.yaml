rule_files: [../../helm/hawser/alerts.yaml]
tests:
  # Two controllers report each volume. The volume old is no claim's any more.
  - name: HawserStandbyLate
    interval: 1m
    input_series:
      - {series: 'hawser_standby_late_seconds{pod="c0",volume="a"}', values: 120x9}
      - {series: 'hawser_standby_late_seconds{pod="c1",volume="a"}', values: 110x9}
      - {series: 'hawser_standby_late_seconds{pod="c0",volume="b"}', values: 60x9}
      - {series: 'hawser_standby_late_seconds{pod="c0",volume="old"}', values: 9000x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="db",volume="a"}', values: 1x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="mail",volume="b"}', values: 1x9}
    alert_rule_test:
      - {alertname: HawserStandbyLate, eval_time: 4m}
      - alertname: HawserStandbyLate
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db, volume: a}
            exp_annotations: {summary: "The standby of shop/db is 2m 0s further behind than it should be. kubectl hawser status says why."}
  # One controller cannot reach the standby of b, which the other sees.
  - name: HawserStandbyMissing
    interval: 1m
    input_series:
      - {series: 'hawser_standby_missing{pod="c0",volume="a"}', values: 1x20}
      - {series: 'hawser_standby_missing{pod="c1",volume="a"}', values: 1x20}
      - {series: 'hawser_standby_missing{pod="c0",volume="b"}', values: 1x20}
      - {series: 'hawser_standby_missing{pod="c1",volume="b"}', values: 0x20}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="db",volume="a"}', values: 1x20}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="mail",volume="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: HawserStandbyMissing, eval_time: 14m}
      - alertname: HawserStandbyMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, claim_namespace: shop, claim: db, volume: a}
            exp_annotations: {summary: "shop/db has no whole standby, and would not outlive its node. kubectl hawser status says why."}
