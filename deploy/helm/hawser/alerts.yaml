groups:
  - name: hawser
    rules:
      - alert: HawserDown
        expr: up{job="hawser"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} does not answer. Mounted volumes keep working, but new pods may wait."
      - alert: HawserNodeUnreachable
        expr: hawser_node_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          # The label node is where the scraped pod runs, so Prometheus renames the metric's own.
          summary: "{{ $labels.pod }} cannot reach the node {{ $labels.exported_node }} at {{ $labels.address }}. kubectl hawser status says why."
      - alert: HawserCertificateExpiring
        expr: (hawser_certificate_expiry_timestamp_seconds > 0) - time() < 7 * 86400
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The certificate of {{ $labels.pod }} on {{ $labels.node }} has less than a week left. See the log of hawser-operator, or of your own issuer."
      - alert: HawserCertificateMissing
        expr: hawser_certificate_expiry_timestamp_seconds == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} has no usable certificate. kubectl hawser status says why."
      - alert: HawserCertificatesNotKept
        expr: hawser_certificates_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot make or renew the certificates. See its log."
      - alert: HawserStoreUnreachable
        expr: hawser_store_reachable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} on {{ $labels.node }} cannot reach the store {{ $labels.store }}."
      - alert: HawserClassInvalid
        expr: min by (class) (hawser_class_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A server does not accept the class {{ $labels.class }}. kubectl hawser status says why."
      - alert: HawserVolumeUnhealthy
        expr: hawser_unhealthy_volumes{reason!~"PreviousPassphrase|NoDirectIO"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} volumes of {{ $labels.store }} on {{ $labels.node }} report {{ $labels.reason }}. kubectl hawser status names them."
      - alert: HawserCallStuck
        expr: hawser_oldest_call_age_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "A call in {{ $labels.pod }} on {{ $labels.node }} has run for {{ $value | humanizeDuration }}."
      - alert: HawserCallsFailing
        expr: >-
          sum by (node, pod, store, method)
          (rate(hawser_call_duration_seconds_count{code=~"Internal|Unknown|Unavailable|DeadlineExceeded|DataLoss"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} keeps failing for the store {{ $labels.store }} in {{ $labels.pod }} on {{ $labels.node }}."
      - alert: HawserStoreFillingUp
        # One large new volume would keep the six-hour trend alarming for hours, so the last half hour must agree.
        expr: >-
          predict_linear(hawser_store_capacity_available_bytes[6h], 86400) < 0
          and predict_linear(hawser_store_capacity_available_bytes[30m], 86400) < 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "At its present rate the store {{ $labels.store }}, as seen from {{ $labels.node }}, is full within a day."
      - alert: HawserStoreFull
        expr: hawser_store_capacity_available_bytes == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The store {{ $labels.store }}, as seen from {{ $labels.node }}, has no room to make or grow a volume. kubectl hawser status gives the cure."
      - alert: HawserVolumeNearlyFull
        # Several nodes may report one volume, several claims may share it, and each replica of the operator names them.
        expr: >-
          max by (claim_namespace, claim, volume) (hawser_claim_info) * on (volume) group_left ()
          max by (volume) (
            hawser_volume_used_bytes / (hawser_volume_used_bytes + hawser_volume_available_bytes) >= 0.9
            or hawser_volume_inodes_used_ratio >= 0.9
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The volume of {{ $labels.claim_namespace }}/{{ $labels.claim }} has used {{ $value | humanizePercentage }} of its space or inodes. kubectl hawser status gives the command that grows it."
      - alert: HawserClaimOnLostNode
        expr: max by (claim_namespace, claim, lost_node) (hawser_claim_node_lost) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The data of {{ $labels.claim_namespace }}/{{ $labels.claim }} is on {{ $labels.lost_node }}, which is deleted or not ready. Bring it back, or see kubectl hawser recover {{ $labels.lost_node }}."
      - alert: HawserStandbyLate
        expr: >-
          max by (claim_namespace, claim, volume) (hawser_claim_info) * on (volume) group_left ()
          max by (volume) (hawser_standby_late_seconds > 60)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The standby of {{ $labels.claim_namespace }}/{{ $labels.claim }} is {{ $value | humanizeDuration }} further behind than it should be. kubectl hawser status says why."
      - alert: HawserStandbyMissing
        expr: >-
          max by (claim_namespace, claim, volume) (hawser_claim_info) * on (volume) group_left ()
          (min by (volume) (hawser_standby_missing) == 1)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.claim_namespace }}/{{ $labels.claim }} has no whole standby, and would not outlive its node. kubectl hawser status says why."
      - alert: HawserNodeFenced
        expr: increase(hawser_fences_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A node was cut off from a volume of the store {{ $labels.store }}. Restart that node before it runs pods again."
      - alert: HawserFailedOver
        expr: increase(hawser_failover_pods_moved_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Pods were moved off a lost node. kubectl get events -A --field-selector source=hawser-failover says which."
      - alert: HawserFailoverStuck
        expr: hawser_failover_state{state=~"paused|detaching|cleaning"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The failover of {{ $labels.lost_node }} is still {{ $labels.state }}. The node's events say why."
      - alert: HawserFailoverLeaderless
        expr: max(hawser_failover_leading) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No replica of hawser-operator leads, so no pod would leave a lost node. See their logs."
      - alert: HawserBackupTargetUnreachable
        expr: count by (target) (hawser_backup_target_reachable == 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} servers cannot reach the backup target {{ $labels.target }}, or it refuses their Secret. kubectl hawser status says why."
      - alert: HawserBackupOverdue
        expr: hawser_backup_overdue_seconds > 3 * 3600
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "The backup of {{ $labels.claim_namespace }}/{{ $labels.claim }} by {{ $labels.schedule }} is {{ $value | humanizeDuration }} late. Its newest VolumeSnapshot or the log of hawser-operator says why."
      - alert: HawserBackupDamaged
        expr: hawser_backup_damaged > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} backups of {{ $labels.claim_namespace }}/{{ $labels.claim }} in {{ $labels.target }} cannot be restored. kubectl hawser status names them."
      - alert: HawserBackupSetMixed
        expr: hawser_backup_mixed > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The newest backup of {{ $labels.claim_namespace }}/{{ $labels.claim }} by {{ $labels.schedule }} is not of one instant with its pod's other claims. kubectl hawser status says why, and the cure."
      - alert: HawserBackupsUnchecked
        expr: hawser_backup_unchecked > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} cannot check {{ $value }} backups in {{ $labels.target }}, and prunes none of their claims'. See its log."
      - alert: HawserBackupUnverified
        expr: hawser_backup_verify_overdue_seconds > 0
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "Data of the backups of {{ $labels.claim_namespace }}/{{ $labels.claim }} in {{ $labels.target }} should have been read back {{ $value | humanizeDuration }} ago. See kubectl hawser status, and the log of hawser-operator."
      - alert: HawserBackupVerifyBudgetTooSmall
        expr: hawser_backup_verify_shortfall_bytes > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Reading all of {{ $labels.target }} back in time needs {{ $value | humanize1024 }}B more a day. Raise its verify.bytesPerDay or verify.within."
      - alert: HawserBackupSchedulesStalled
        expr: hawser_backup_pass_age_seconds > 900
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.pod }} cannot read the cluster, and starts no backup. See its log."
