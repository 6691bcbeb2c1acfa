package status

import (
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// unneededKey is the annotation with which a claim says that it needs no backup.
const unneededKey = "csi.hawser.io/needs-backup"

// checkUnprotected reports each claim that has no backup, though another of its namespace has been backed up since the
// claim was made. One that a schedule selects is left to BackupLate.
func (s *collector) checkUnprotected() {
	// newest is by the id of a backup's volume, and by the UID of its claim.
	newest := map[string]time.Time{}
	for _, c := range s.contents {
		if snapshots.TargetOf(c.ID()) == "" || !c.Ready() || c.Damage() != "" || c.DeletionTimestamp != nil {
			continue
		}
		for _, key := range []string{c.SourceVolume(), c.Labels[snapshots.ClaimLabel]} {
			if last, seen := newest[key]; key != "" && (!seen || c.CreationTimestamp.After(last)) {
				newest[key] = c.CreationTimestamp.Time
			}
		}
	}
	type neighbour struct {
		claim string
		at    time.Time
	}
	latest, without := map[string]neighbour{}, []boundClaim{}
	for _, c := range s.bound {
		keys := append(strings.Split(c.Annotations[mover.FormerUIDs], ","), string(c.UID), c.volume.Spec.CSI.VolumeHandle)
		protected := false
		for _, key := range keys {
			if at, has := newest[key]; has {
				if protected = true; !at.Before(latest[c.Namespace].at) {
					latest[c.Namespace] = neighbour{c.Name, at}
				}
			}
		}
		if !protected && c.wantsBackups() && !s.scheduled[c.about()] && !s.busy[c.about()] {
			without = append(without, c)
		}
	}
	for _, c := range without {
		if other, found := latest[c.Namespace]; found && !other.at.Before(c.CreationTimestamp.Time) {
			s.add(c.about(), "NoBackup", "kubectl hawser backup now "+c.args()+", and give it the labels by which a "+
				"schedule selects "+other.claim+"; if it needs none, kubectl annotate pvc "+c.args()+" "+unneededKey+"=false",
				"it has no backup, while %s in its namespace has", other.claim)
		}
	}
}

// wantsBackups is false of a claim that goes with a pod or a command, and of one that its owner has excused.
func (c boundClaim) wantsBackups() bool {
	for _, owner := range c.OwnerReferences {
		if owner.Kind == "Pod" {
			return false
		}
	}
	return c.DeletionTimestamp == nil && c.Annotations[unneededKey] != "false" &&
		!mover.IsTemporary(c.Name, c.Labels[wellknown.NameLabel])
}
