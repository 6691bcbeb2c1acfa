rule_files: [../../helm/hawser/alerts.yaml]
tests:
  - name: HawserBackupTargetUnreachable
    interval: 1m
    input_series:
      - {series: 'hawser_backup_target_reachable{pod="n1",node="node1",target="far"}', values: 0x20}
      - {series: 'hawser_backup_target_reachable{pod="n2",node="node2",target="far"}', values: 0x20}
      - {series: 'hawser_backup_target_reachable{pod="n1",node="node1",target="near"}', values: 1 0x2 1x17}
    alert_rule_test:
      - {alertname: HawserBackupTargetUnreachable, eval_time: 9m}
      - alertname: HawserBackupTargetUnreachable
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, target: far}
            exp_annotations: {summary: "2 servers cannot reach the backup target far, or it refuses their Secret. kubectl hawser status says why."}
  - name: HawserBackupOverdue
    interval: 1m
    input_series:
      - {series: 'hawser_backup_overdue_seconds{claim_namespace="shop",claim="db",schedule="daily"}', values: 10800+60x40}
      - {series: 'hawser_backup_overdue_seconds{claim_namespace="shop",claim="other",schedule="daily"}', values: 0+60x40}
    alert_rule_test:
      - {alertname: HawserBackupOverdue, eval_time: 30m}
      - alertname: HawserBackupOverdue
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: critical, claim_namespace: shop, claim: db, schedule: daily}
            exp_annotations: {summary: "The backup of shop/db by daily is 3h 31m 0s late. Its newest VolumeSnapshot or the log of hawser-operator says why."}
  - name: HawserBackupDamaged
    interval: 1m
    input_series:
      - {series: 'hawser_backup_damaged{claim_namespace="shop",claim="db",target="far"}', values: _ 2 stale}
    alert_rule_test:
      - {alertname: HawserBackupDamaged, eval_time: 0m}
      - alertname: HawserBackupDamaged
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, claim_namespace: shop, claim: db, target: far}
            exp_annotations: {summary: "2 backups of shop/db in far cannot be restored. kubectl hawser status names them."}
      - {alertname: HawserBackupDamaged, eval_time: 2m}
  - name: HawserBackupSetMixed
    interval: 1m
    input_series:
      - {series: 'hawser_backup_mixed{claim_namespace="shop",claim="db",schedule="daily"}', values: 1x40}
      - {series: 'hawser_backup_mixed{claim_namespace="shop",claim="other",schedule="daily"}', values: 1x5 0x35}
    alert_rule_test:
      - {alertname: HawserBackupSetMixed, eval_time: 29m}
      - alertname: HawserBackupSetMixed
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db, schedule: daily}
            exp_annotations: {summary: "The newest backup of shop/db by daily is not of one instant with its pod's other claims. kubectl hawser status says why, and the cure."}
  - name: HawserBackupsUnchecked
    interval: 1m
    input_series:
      - {series: 'hawser_backup_unchecked{pod="op",target="far"}', values: 3x70}
      - {series: 'hawser_backup_unchecked{pod="op",target="near"}', values: 3x10 stale}
    alert_rule_test:
      - {alertname: HawserBackupsUnchecked, eval_time: 59m}
      - alertname: HawserBackupsUnchecked
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, pod: op, target: far}
            exp_annotations: {summary: "op cannot check 3 backups in far, and prunes none of their claims'. See its log."}
  - name: HawserBackupUnverified
    interval: 5m
    input_series:
      - {series: 'hawser_backup_verify_overdue_seconds{claim_namespace="shop",claim="db",target="far"}', values: 7200x80}
      - {series: 'hawser_backup_verify_overdue_seconds{claim_namespace="shop",claim="other",target="far"}', values: 0x80}
    alert_rule_test:
      - {alertname: HawserBackupUnverified, eval_time: 5h55m}
      - alertname: HawserBackupUnverified
        eval_time: 6h
        exp_alerts:
          - exp_labels: {severity: warning, claim_namespace: shop, claim: db, target: far}
            exp_annotations: {summary: "Data of the backups of shop/db in far should have been read back 2h 0m 0s ago. See kubectl hawser status, and the log of hawser-operator."}
  - name: HawserBackupVerifyBudgetTooSmall
    interval: 1m
    input_series:
      - {series: 'hawser_backup_verify_shortfall_bytes{target="far"}', values: 2147483648x70}
      - {series: 'hawser_backup_verify_shortfall_bytes{target="near"}', values: 0x70}
    alert_rule_test:
      - {alertname: HawserBackupVerifyBudgetTooSmall, eval_time: 59m}
      - alertname: HawserBackupVerifyBudgetTooSmall
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, target: far}
            exp_annotations: {summary: "Reading all of far back in time needs 2GiB more a day. Raise its verify.bytesPerDay or verify.within."}
  - name: HawserBackupSchedulesStalled
    interval: 1m
    input_series:
      - {series: 'hawser_backup_pass_age_seconds{pod="op"}', values: 0+60x20}
      - {series: 'hawser_backup_pass_age_seconds{pod="op2"}', values: 30x20}
    alert_rule_test:
      - {alertname: HawserBackupSchedulesStalled, eval_time: 15m}
      - alertname: HawserBackupSchedulesStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, pod: op}
            exp_annotations: {summary: "op cannot read the cluster, and starts no backup. See its log."}
