rule_files: [../../helm/hawser/alerts.yaml]
tests:
  - name: HawserDown
    interval: 1m
    input_series:
      - {series: 'up{job="hawser",pod="n1",node="node1"}', values: 0x20}
      - {series: 'up{job="hawser",pod="n2",node="node2"}', values: 1 0x5 1x14}
      - {series: 'up{job="other"}', values: 0x20}
    alert_rule_test:
      - {alertname: HawserDown, eval_time: 9m}
      - alertname: HawserDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: hawser, pod: n1, node: node1}
            exp_annotations: {summary: "n1 on node1 does not answer. Mounted volumes keep working, but new pods may wait."}
  - name: HawserNodeUnreachable
    interval: 1m
    input_series:
      - {series: 'hawser_node_up{pod="c",exported_node="node2",address="192.0.2.2:9826"}', values: 0x9}
      - {series: 'hawser_node_up{pod="c",exported_node="node1",address="192.0.2.1:9826"}', values: 1x9}
    alert_rule_test:
      - {alertname: HawserNodeUnreachable, eval_time: 4m}
      - alertname: HawserNodeUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, pod: c, exported_node: node2, address: "192.0.2.2:9826"}
            exp_annotations: {summary: "c cannot reach the node node2 at 192.0.2.2:9826. kubectl hawser status says why."}
  # The first has a week left after five minutes. The second has no certificate.
  - name: HawserCertificateExpiring
    interval: 1m
    input_series:
      - {series: 'hawser_certificate_expiry_timestamp_seconds{pod="n1",node="node1"}', values: 605100x20}
      - {series: 'hawser_certificate_expiry_timestamp_seconds{pod="n2",node="node2"}', values: 0x20}
    alert_rule_test:
      - {alertname: HawserCertificateExpiring, eval_time: 15m}
      - alertname: HawserCertificateExpiring
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, pod: n1, node: node1}
            exp_annotations: {summary: "The certificate of n1 on node1 has less than a week left. See the log of hawser-operator, or of your own issuer."}
  - name: HawserCertificateMissing
    interval: 1m
    input_series:
      - {series: 'hawser_certificate_expiry_timestamp_seconds{pod="n1",node="node1"}', values: 0x20}
      - {series: 'hawser_certificate_expiry_timestamp_seconds{pod="n2",node="node2"}', values: 0x2 9999999x18}
    alert_rule_test:
      - {alertname: HawserCertificateMissing, eval_time: 9m}
      - alertname: HawserCertificateMissing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, pod: n1, node: node1}
            exp_annotations: {summary: "n1 on node1 has no usable certificate. kubectl hawser status says why."}
  - name: HawserStoreUnreachable
    interval: 1m
    input_series:
      - {series: 'hawser_store_reachable{pod="n1",node="node1",store="disk"}', values: 0x9}
      - {series: 'hawser_store_reachable{pod="n2",node="node2",store="disk"}', values: 1 0 1x8}
    alert_rule_test:
      - {alertname: HawserStoreUnreachable, eval_time: 4m}
      - alertname: HawserStoreUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, pod: n1, node: node1, store: disk}
            exp_annotations: {summary: "n1 on node1 cannot reach the store disk."}
  # One class is one alert, however many nodes refuse it.
  - name: HawserClassInvalid
    interval: 1m
    input_series:
      - {series: 'hawser_class_valid{pod="n1",node="node1",class="typo"}', values: 0x9}
      - {series: 'hawser_class_valid{pod="n2",node="node2",class="typo"}', values: 0x9}
      - {series: 'hawser_class_valid{pod="n1",node="node1",class="good"}', values: 1x9}
    alert_rule_test:
      - {alertname: HawserClassInvalid, eval_time: 4m}
      - alertname: HawserClassInvalid
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, class: typo}
            exp_annotations: {summary: "A server does not accept the class typo. kubectl hawser status says why."}
  # The other two reasons can last for good, and harm no data.
  - name: HawserVolumeUnhealthy
    interval: 1m
    input_series:
      - {series: 'hawser_unhealthy_volumes{pod="n1",node="node1",store="disk",reason="MountBroken"}', values: 2x9}
      - {series: 'hawser_unhealthy_volumes{pod="n1",node="node1",store="disk",reason="PreviousPassphrase"}', values: 2x9}
      - {series: 'hawser_unhealthy_volumes{pod="n1",node="node1",store="disk",reason="NoDirectIO"}', values: 2x9}
    alert_rule_test:
      - {alertname: HawserVolumeUnhealthy, eval_time: 1m}
      - alertname: HawserVolumeUnhealthy
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, pod: n1, node: node1, store: disk, reason: MountBroken}
            exp_annotations: {summary: "2 volumes of disk on node1 report MountBroken. kubectl hawser status names them."}
  - name: HawserCallStuck
    interval: 1m
    input_series:
      - {series: 'hawser_oldest_call_age_seconds{pod="n1",node="node1"}', values: 0+60x20}
      - {series: 'hawser_oldest_call_age_seconds{pod="n2",node="node2"}', values: 5x20}
    alert_rule_test:
      - {alertname: HawserCallStuck, eval_time: 10m}
      - alertname: HawserCallStuck
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, pod: n1, node: node1}
            exp_annotations: {summary: "A call in n1 on node1 has run for 11m 0s."}
  # The second node fails only for a moment.
  - name: HawserCallsFailing
    interval: 1m
    input_series:
      - {series: 'hawser_call_duration_seconds_count{pod="n1",node="node1",store="disk",method="NodeStageVolume",code="Internal"}', values: 0+1x40}
      - {series: 'hawser_call_duration_seconds_count{pod="n1",node="node1",store="disk",method="CreateVolume",code="Aborted"}', values: 0+1x40}
      - {series: 'hawser_call_duration_seconds_count{pod="n1",node="node1",store="disk",method="NodeStageVolume",code="OK"}', values: 0+1x40}
      - {series: 'hawser_call_duration_seconds_count{pod="n2",node="node2",store="disk",method="NodeStageVolume",code="Unavailable"}', values: 1 2 3x38}
    alert_rule_test:
      - {alertname: HawserCallsFailing, eval_time: 15m}
      - alertname: HawserCallsFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, pod: n1, node: node1, store: disk, method: NodeStageVolume}
            exp_annotations: {summary: "NodeStageVolume keeps failing for the store disk in n1 on node1."}
  # The store step gave room to one large volume after two hours.
  - name: HawserStoreFillingUp
    interval: 5m
    input_series:
      - {series: 'hawser_store_capacity_available_bytes{node="node1",store="steady"}', values: 1000-10x72}
      - {series: 'hawser_store_capacity_available_bytes{node="node1",store="slow"}', values: 1000-1x72}
      - {series: 'hawser_store_capacity_available_bytes{node="node1",store="step"}', values: 1000x24 300x47}
    alert_rule_test:
      - {alertname: HawserStoreFillingUp, eval_time: 1h}
      - alertname: HawserStoreFillingUp
        eval_time: 4h
        exp_alerts:
          - exp_labels: {severity: warning, node: node1, store: steady}
            exp_annotations: {summary: "At its present rate the store steady, as seen from node1, is full within a day."}
  - name: HawserStoreFull
    interval: 1m
    input_series:
      - {series: 'hawser_store_capacity_available_bytes{node="node1",store="disk"}', values: 0x20}
      - {series: 'hawser_store_capacity_available_bytes{node="node2",store="disk"}', values: 1x20}
    alert_rule_test:
      - {alertname: HawserStoreFull, eval_time: 14m}
      - alertname: HawserStoreFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: node1, store: disk}
            exp_annotations: {summary: "The store disk, as seen from node1, has no room to make or grow a volume. kubectl hawser status gives the cure."}
  - name: HawserNodeFenced
    interval: 1m
    input_series:
      - {series: 'hawser_fences_total{store="ceph"}', values: 0x4 1x30}
      - {series: 'hawser_fences_total{store="restarted"}', values: 3x2 0x32}
    alert_rule_test:
      - {alertname: HawserNodeFenced, eval_time: 4m}
      - alertname: HawserNodeFenced
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, store: ceph}
            exp_annotations: {summary: "A node was cut off from a volume of the store ceph. Restart that node before it runs pods again."}
      - {alertname: HawserNodeFenced, eval_time: 25m}
