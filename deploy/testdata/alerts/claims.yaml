rule_files: [../../helm/hawser/alerts.yaml]
tests:
  # Two nodes, two claims and two operators have the volume a. The volume b lacks inodes.
  - name: HawserVolumeNearlyFull
    interval: 1m
    input_series:
      - {series: 'hawser_volume_used_bytes{pod="n1",node="node1",store="disk",volume="a"}', values: 95x9}
      - {series: 'hawser_volume_available_bytes{pod="n1",node="node1",store="disk",volume="a"}', values: 5x9}
      - {series: 'hawser_volume_inodes_used_ratio{pod="n1",node="node1",store="disk",volume="a"}', values: 0.1x9}
      - {series: 'hawser_volume_used_bytes{pod="n2",node="node2",store="disk",volume="a"}', values: 95x9}
      - {series: 'hawser_volume_available_bytes{pod="n2",node="node2",store="disk",volume="a"}', values: 5x9}
      - {series: 'hawser_volume_inodes_used_ratio{pod="n2",node="node2",store="disk",volume="a"}', values: 0.1x9}
      - {series: 'hawser_volume_used_bytes{pod="n1",node="node1",store="disk",volume="b"}', values: 10x9}
      - {series: 'hawser_volume_available_bytes{pod="n1",node="node1",store="disk",volume="b"}', values: 90x9}
      - {series: 'hawser_volume_inodes_used_ratio{pod="n1",node="node1",store="disk",volume="b"}', values: 0.99x9}
      - {series: 'hawser_volume_used_bytes{pod="n1",node="node1",store="disk",volume="c"}', values: 89x9}
      - {series: 'hawser_volume_available_bytes{pod="n1",node="node1",store="disk",volume="c"}', values: 11x9}
      - {series: 'hawser_volume_inodes_used_ratio{pod="n1",node="node1",store="disk",volume="c"}', values: 0.1x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="db",volume="a"}', values: 1x9}
      - {series: 'hawser_claim_info{pod="op2",claim_namespace="shop",claim="db",volume="a"}', values: 1x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="twin",volume="a"}', values: 1x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="mail",volume="b"}', values: 1x9}
      - {series: 'hawser_claim_info{pod="op",claim_namespace="shop",claim="roomy",volume="c"}', values: 1x9}
    alert_rule_test:
      - {alertname: HawserVolumeNearlyFull, eval_time: 4m}
      - alertname: HawserVolumeNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db, volume: a}
            exp_annotations: {summary: "The volume of shop/db has used 95% of its space or inodes. kubectl hawser status gives the command that grows it."}
          - exp_labels: {severity: warning, claim_namespace: shop, claim: twin, volume: a}
            exp_annotations: {summary: "The volume of shop/twin has used 95% of its space or inodes. kubectl hawser status gives the command that grows it."}
          - exp_labels: {severity: warning, claim_namespace: shop, claim: mail, volume: b}
            exp_annotations: {summary: "The volume of shop/mail has used 99% of its space or inodes. kubectl hawser status gives the command that grows it."}
  # A scraper without the token gets no names.
  - name: HawserVolumeNearlyFull
    interval: 1m
    input_series:
      - {series: 'hawser_volume_used_bytes{pod="n1",node="node1",store="disk",volume="a"}', values: 95x9}
      - {series: 'hawser_volume_available_bytes{pod="n1",node="node1",store="disk",volume="a"}', values: 5x9}
      - {series: 'hawser_volume_inodes_used_ratio{pod="n1",node="node1",store="disk",volume="a"}', values: 0.1x9}
      - {series: 'hawser_claim_info{volume="a"}', values: 1x9}
    alert_rule_test:
      - alertname: HawserVolumeNearlyFull
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, volume: a}
            exp_annotations: {summary: "The volume of / has used 95% of its space or inodes. kubectl hawser status gives the command that grows it."}
  - name: HawserClaimOnLostNode
    interval: 1m
    input_series:
      - {series: 'hawser_claim_node_lost{pod="op",claim_namespace="shop",claim="db",lost_node="node2"}', values: 1x9}
      - {series: 'hawser_claim_node_lost{pod="op2",claim_namespace="shop",claim="db",lost_node="node2"}', values: 1x9}
      - {series: 'hawser_claim_node_lost{pod="op",claim_namespace="shop",claim="web",lost_node="rebooted"}', values: 1x2 stale}
    alert_rule_test:
      - {alertname: HawserClaimOnLostNode, eval_time: 4m}
      - alertname: HawserClaimOnLostNode
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, claim_namespace: shop, claim: db, lost_node: node2}
            exp_annotations: {summary: "The data of shop/db is on node2, which is deleted or not ready. Bring it back, or see kubectl hawser recover node2."}
