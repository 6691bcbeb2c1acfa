package rebuild

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/data/mover"
)

// plan has the backups of one instant, by the names of their claims. Each of those claims keeps it in an annotation,
// where retries and the other claims find it. A tenant can write that, so a plan only picks among backups that the
// claim may have anyway.
type plan map[string]part

type part struct {
	Backup string    `json:"backup"`
	Taken  time.Time `json:"taken"`
	// UID is that of the claim which has taken this part, if one has.
	UID string `json:"uid,omitempty"`
}

func (q question) others() (others []claim) {
	for _, name := range slices.Sorted(maps.Keys(q.claims)) {
		if name != q.Claim {
			others = append(others, q.claims[name])
		}
	}
	return others
}

// mayFollow reports whether the other claim's plan has a part for this claim. The part is spent if the other claim is
// bound, and their pod may have run: an earlier claim of this name took the part, or has been backed up since.
func (q question) mayFollow(other claim) bool {
	offered, has := other.plan()[q.Claim]
	spent := offered.UID != "" || q.lastHere.After(offered.Taken) && q.lastHere.After(other.Metadata.CreationTimestamp)
	return has && (offered.UID == q.claims[q.Claim].Metadata.UID || !spent || other.Spec.VolumeName == "")
}

// agreed returns the plan that the claim has already, or else that of another claim of its set.
func (q question) agreed() plan {
	if own := q.claims[q.Claim].plan(); own != nil {
		return own
	}
	for _, other := range q.others() {
		if q.mayFollow(other) {
			return other.plan()
		}
	}
	return q.promised
}

// checkOthers fails if another claim of the plan holds another instant. It disregards one that has opted out, and one
// with no plan that has yet to follow this plan, or that a new cluster has made in a class that does not restore.
func (q question) checkOthers(p plan) error {
	for _, other := range q.others() {
		name := other.Metadata.Name
		wanted, inSet := p[name]
		if !inSet || other.optsOut() {
			continue
		}
		theirs := other.plan()
		// A node's clock dated the backup, so the times matter only where this namespace has made none.
		lived := other.Spec.VolumeName != "" && (!q.lastHere.IsZero() ||
			other.Metadata.CreationTimestamp.Before(wanted.Taken) || other.Metadata.Annotations[mover.FormerUIDs] != "")
		if theirs == nil && (lived || other.Spec.DataSource != nil) ||
			theirs != nil && (theirs[name].Backup != wanted.Backup || !q.mayFollow(other)) {
			return fmt.Errorf("it was backed up at one instant with %s, which now holds another; delete that claim too, "+
				"so that both are restored, or to mix instants %s", name, q.cure(p[q.Claim].Backup))
		}
	}
	return nil
}

// nextWrite returns a claim that does not record yet that this claim has taken its part, and the plan to give it.
func (q question) nextWrite(p plan) (claim, plan) {
	if p == nil {
		return claim{}, nil
	}
	own := q.claims[q.Claim]
	taken := p[q.Claim]
	taken.UID = own.Metadata.UID
	for _, holder := range append([]claim{own}, q.others()...) {
		held := holder.plan()
		if name := holder.Metadata.Name; name == q.Claim && held[name].Backup != taken.Backup {
			held = maps.Clone(p)
		} else if held[q.Claim].Backup != taken.Backup || held[q.Claim].UID == taken.UID {
			continue
		}
		held[q.Claim] = taken
		return holder, held
	}
	return claim{}, nil
}

// cure ends a sentence with the command that picks a backup for the claim, or that starts it empty.
func (q question) cure(id string) string {
	return fmt.Sprintf("run: kubectl -n %s annotate --overwrite pvc %s %s=%s", q.Namespace, q.Claim, restoreKey,
		cmp.Or(id, "false"))
}
