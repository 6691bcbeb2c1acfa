package status

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

func TestStatusShowsWhenBackupsWereVerifiedAndWhatIsLate(t *testing.T) {
	s := installed(t)
	for day := 1; day <= 8; day++ {
		s.Set(fmt.Sprint("volumesnapshotcontents/c", day), `{spec: {volumeSnapshotRef: {namespace: shop, name: day%d}},
  metadata: {annotations: {csi.hawser.io/verification:
    '{"verified": "2026-01-0%[1]dT00:00:00Z", "unreadSince": "2026-01-0%[1]dT00:00:00Z"}'}},
  status: {readyToUse: true, snapshotHandle: "b1:far:local.%[2]s.%[2]s"}}`, day, strings.Repeat("a", 24))
	}
	s.Set("volumesnapshotcontents/c8", "{metadata: {annotations: {csi.hawser.io/damage: rot}}}")
	s.Set("pods/ns/operator", operatorPod, "Running", "True")
	s.Proxy = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, `hawser_backup_verify_overdue_seconds{claim="db",claim_namespace="shop",target="far"} 7200
hawser_backup_verify_overdue_seconds{claim="new",claim_namespace="shop",target="far"} 0
hawser_backup_verify_shortfall_bytes{target="far"} 2.147483648e+09
hawser_backup_verify_shortfall_bytes{target="near"} 0`)
	})
	report, screen := expect(t, s, answering(t, func(driverpod.Server, []adminapi.Class, *adminapi.Status) error { return nil }),
		"shop/day8: BackupDamaged", "claim shop/db: BackupUnverified: .*far .*2 hours ago",
		"target far: VerifyBudgetTooSmall: .*2.0Gi more a day\n.*backups.far.verify")
	const table = `(?s)shop/day8 +far +2026-01-08\S+ +damaged\nshop/day1 +far +2026-01-01\S+ +ok\n.*and 2 more`
	if !regexp.MustCompile(table).MatchString(screen) || len(report.Backups) != 8 {
		t.Errorf("%d backups:\n%s", len(report.Backups), screen)
	}
}
