package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// Backup is a ready backup, with what was last found of it.
type Backup struct {
	// Snapshot is the namespace and name of its VolumeSnapshot, which may have gone.
	Snapshot string `json:"snapshot"`
	ID       string `json:"id"`
	backup.Verification
	Damage string `json:"damage,omitempty"`
}

// backupRows is how many backups get a line, so that a large cluster fits a screen.
const backupRows = 6

// listBackups puts the damaged first, and then those whose data has gone unread the longest.
func (s *collector) listBackups(contents []snapshots.Content) {
	for _, c := range contents {
		if _, isBackup := backup.ParseID(c.ID()); isBackup && c.Ready() && c.DeletionTimestamp == nil {
			ref, read := c.Spec.VolumeSnapshotRef, c.Verification().Verification
			s.Backups = append(s.Backups, Backup{ref.Namespace + "/" + ref.Name, c.ID(), read, c.Damage()})
		}
	}
	slices.SortFunc(s.Backups, func(a, b Backup) int {
		return cmp.Or(cmp.Compare(b.Damage, a.Damage), a.UnreadSince.Compare(b.UnreadSince),
			cmp.Compare(a.Snapshot, b.Snapshot))
	})
}

func printBackups(table io.Writer, backups []Backup) {
	if len(backups) > 0 {
		fmt.Fprintln(table, "\nBACKUP\tTARGET\tVERIFIED\tSTATE")
	}
	for _, b := range backups[:min(len(backups), backupRows)] {
		state := "ok"
		if b.Damage != "" {
			state = "damaged"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", b.Snapshot, snapshots.TargetOf(b.ID), b.When(), state)
	}
	if more := len(backups) - backupRows; more > 0 {
		fmt.Fprintf(table, "and %d more, which kubectl hawser backup list shows\n", more)
	}
}

// checkReadings reports from an operator's metrics what is not read back in time.
func (s *collector) checkReadings(pod *corev1.Pod, metrics string) {
	for _, overdue := range samplesOf(metrics, "hawser_backup_verify_overdue_seconds") {
		if overdue.value > 0 {
			s.add(overdue.about(), "BackupUnverified", driverpod.SeeLogs(pod),
				"data of its backups in %s should have been read back %.0f hours ago", overdue.labels["target"], overdue.value/3600)
		}
	}
	for _, shortfall := range samplesOf(metrics, "hawser_backup_verify_shortfall_bytes") {
		if target := shortfall.labels["target"]; shortfall.value > 0 {
			s.add("target "+target, "VerifyBudgetTooSmall",
				"raise bytesPerDay or within, in the chart's backups."+target+".verify",
				"reading all of its backups back in time needs %s more a day", bounded.Size(int64(shortfall.value)))
		}
	}
}
