rule_files: [../../helm/hawser/alerts.yaml]
tests:
  - name: HawserCertificatesNotKept
    interval: 1m
    input_series:
      - {series: 'hawser_certificates_failing{pod="op"}', values: 1x40}
      - {series: 'hawser_certificates_failing{pod="op2"}', values: 1x5 0x35}
    alert_rule_test:
      - {alertname: HawserCertificatesNotKept, eval_time: 29m}
      - alertname: HawserCertificatesNotKept
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, pod: op}
            exp_annotations: {summary: "op cannot make or renew the certificates. See its log."}
  - name: HawserFailedOver
    interval: 1m
    input_series:
      - {series: 'hawser_failover_pods_moved_total{pod="op"}', values: 0x4 2x30}
      - {series: 'hawser_failover_pods_moved_total{pod="op2"}', values: 0x35}
    alert_rule_test:
      - {alertname: HawserFailedOver, eval_time: 4m}
      - alertname: HawserFailedOver
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, pod: op}
            exp_annotations: {summary: "Pods were moved off a lost node. kubectl get events -A --field-selector source=hawser-failover says which."}
      - {alertname: HawserFailedOver, eval_time: 25m}
  - name: HawserFailoverStuck
    interval: 1m
    input_series:
      - {series: 'hawser_failover_state{lost_node="node1",state="detaching"}', values: 1x9}
      - {series: 'hawser_failover_state{lost_node="node2",state="detaching"}', values: 1 stale}
      - {series: 'hawser_failover_state{lost_node="node2",state="fenced"}', values: _ 1x8}
    alert_rule_test:
      - {alertname: HawserFailoverStuck, eval_time: 4m}
      - alertname: HawserFailoverStuck
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, lost_node: node1, state: detaching}
            exp_annotations: {summary: "The failover of node1 is still detaching. The node's events say why."}
  - name: HawserFailoverLeaderless
    interval: 1m
    input_series:
      - {series: 'hawser_failover_leading{pod="op"}', values: 1x9 0x10}
      - {series: 'hawser_failover_leading{pod="op2"}', values: 0x20}
    alert_rule_test:
      - {alertname: HawserFailoverLeaderless, eval_time: 9m}
      - {alertname: HawserFailoverLeaderless, eval_time: 14m}
      - alertname: HawserFailoverLeaderless
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "No replica of hawser-operator leads, so no pod would leave a lost node. See their logs."}
