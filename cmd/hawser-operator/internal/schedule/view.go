package schedule

import (
	"cmp"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// view is the cluster as one pass read it.
type view struct {
	*Controller
	// now is by the API server's clock, and readAt is the same instant by this program's clock, which decides nothing.
	now, readAt time.Time
	// nodes are from the cache, and liveNodes from the API server. The latter are nil until a pass needs them.
	nodes, liveNodes nodeIndex
	classes          []snapshots.Class
	// backups has every content that holds or refers to a backup, the oldest first.
	backups []*backup
	claims  []*claim
	// ownerless has, by namespace, the scheduled backups whose claims have gone, the oldest first.
	ownerless map[string][]*backup
	// imported has the ids of the backups that a static content refers to.
	imported map[string]bool
	// known has the UID of every VolumeSnapshot.
	known map[types.UID]bool
	// wanted has the VolumeSnapshots from which a claim waits to be restored.
	wanted map[name]bool
	// meetings counts the unfinished members of sets. It is nil until a pass starts a set.
	meetings map[meeting]int
	// unanswered has, by claim, the backups that were given up, and whose contents cannot go until the driver
	// answers for them. They would pile up while the controller cannot reach a node that Kubernetes shows as ready.
	unanswered map[types.UID][]*backup
	// uncached has the UIDs of the claims with a VolumeSnapshot that has not reached the cache, by namespace and
	// schedule. Each entry is read when the pass first starts a backup there.
	uncached map[name]map[string]bool
	// acted says that the pass has made or deleted a VolumeSnapshot.
	acted bool
}

type name struct{ namespace, name string }

type claim struct {
	*corev1.PersistentVolumeClaim
	// chosen names the schedules that its tenant has asked for.
	chosen []string
	// backups are those of this claim, and not of an earlier claim of its name, the oldest first. None is being deleted.
	backups []*backup
	// beforeMoves has its scheduled backups from before a move made it again, the oldest first. A namespace's users can
	// write the annotation that names them, so they are pruned only once the claim has inherited them.
	beforeMoves []*backup
	// unbound has its VolumeSnapshots that have no content yet.
	unbound []*snapshots.Snapshot
	// unadopted says that a new backup could not be adopted. A schedule would take it that none has been started.
	unadopted bool
}

// backup is a content. Its snapshot and its claim are nil if they have gone.
type backup struct {
	snapshots.Content
	// listed is the content as it was at the instant when the pass read the imports.
	listed   *snapshotv1.VolumeSnapshotContent
	snapshot *snapshots.Snapshot
	claim    *claim
	target   string
	// set is nil for a backup that was taken alone.
	set *set
	// urgent says that a deletion waits for a check of the backup. whole says that the check found no damage.
	urgent, whole bool
}

func (b *backup) asListed() snapshots.Content {
	return snapshots.Content{VolumeSnapshotContent: *b.listed}
}

// underWay reports whether the backup is unfinished, and somebody still waits for it.
func (b *backup) underWay() bool {
	return !b.Ready() && b.snapshot != nil && b.snapshot.DeletionTimestamp == nil
}

// abandoned reports whether the backup's VolumeSnapshot went before its content said that it was ready.
func (b *backup) abandoned() bool {
	return b.Dynamic() && b.DeletionTimestamp == nil && !b.Ready() && b.snapshot == nil
}

func (b *backup) failedForGood() bool {
	return strings.Contains(b.Failure(), stored.GivenUp)
}

// unsure reports whether only the target can tell if an abandoned backup was finished.
// Its node may have been lost just after the upload, and then the backup is the last copy of the volume.
func (b *backup) unsure() bool { return b.abandoned() && b.ID() != "" && !b.failedForGood() }

func (b *backup) good() bool { return b.Ready() && b.Damage() == "" }

func (b *backup) damaged() bool { return b.DeletionTimestamp == nil && b.Damage() != "" }

// clockSkew is how far the clocks of a cluster's API servers may differ.
const clockSkew = 5 * time.Second

// future reports whether an object was dated by a clock that was ahead, or is read by one that is behind.
// Such a date must neither put off the next backup nor make any other seem old.
func (v *view) future(t time.Time) bool { return t.After(v.now.Add(2 * clockSkew)) }

// join gives each content its VolumeSnapshot, and each claim its backups.
func (v *view) join(
	contents []*snapshotv1.VolumeSnapshotContent, made []*snapshotv1.VolumeSnapshot, pvcs []*corev1.PersistentVolumeClaim,
) {
	v.imported, v.known, v.wanted = map[string]bool{}, map[types.UID]bool{}, map[name]bool{}
	v.ownerless, v.uncached = map[string][]*backup{}, map[name]map[string]bool{}
	claims, byUID := map[name]*claim{}, map[types.UID]*claim{}
	for _, pvc := range pvcs {
		c := &claim{PersistentVolumeClaim: pvc}
		v.claims, claims[name{c.Namespace, c.Name}], byUID[c.UID] = append(v.claims, c), c, c
		v.noteRestore(pvc)
	}
	named, bound := map[name]*snapshots.Snapshot{}, map[*snapshots.Snapshot]bool{}
	for _, s := range made {
		named[name{s.Namespace, s.Name}], v.known[s.UID] = &snapshots.Snapshot{VolumeSnapshot: *s}, true
	}
	slices.SortFunc(contents, func(a, b *snapshotv1.VolumeSnapshotContent) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time),
			cmp.Compare(a.Spec.VolumeSnapshotRef.Name, b.Spec.VolumeSnapshotRef.Name))
	})
	for _, cached := range contents {
		content := snapshots.Content{VolumeSnapshotContent: *cached}
		if !content.Dynamic() && content.DeletionTimestamp == nil {
			v.imported[content.ID()] = true
		}
		ref := content.Spec.VolumeSnapshotRef
		b := &backup{Content: content, listed: cached, target: content.Target(v.classes)}
		owner := byUID[types.UID(content.Labels[claimLabel])]
		if s := named[name{ref.Namespace, ref.Name}]; s != nil && content.BoundTo(*s) {
			b.snapshot, bound[s] = s, true
			if c := claims[name{s.Namespace, s.SourceClaim()}]; c != nil && !b.adopted() && c.isSourceOf(s) {
				owner = c
			}
		}
		if b.target != "" {
			v.backups = append(v.backups, b)
			if owner != nil && b.Dynamic() && b.DeletionTimestamp == nil {
				b.claim, owner.backups = owner, append(owner.backups, b)
			} else if owner == nil && b.adopted() && b.Dynamic() && b.DeletionTimestamp == nil {
				v.ownerless[ref.Namespace] = append(v.ownerless[ref.Namespace], b)
			}
		}
	}
	for _, s := range named {
		if c := claims[name{s.Namespace, s.SourceClaim()}]; c != nil && !bound[s] {
			c.unbound = append(c.unbound, s)
		}
	}
	v.joinScheduled()
	v.joinSets()
}

// joinScheduled goes by the UID with which a schedule has labelled a backup, whether or not that claim still exists.
func (v *view) joinScheduled() {
	v.unanswered = map[types.UID][]*backup{}
	heirs := map[name][]*claim{} // by namespace and former UID
	for _, c := range v.claims {
		if former := c.Annotations[mover.FormerUIDs]; former != "" {
			for _, uid := range slices.Compact(slices.Sorted(strings.SplitSeq(former, ","))) {
				heirs[name{c.Namespace, uid}] = append(heirs[name{c.Namespace, uid}], c)
			}
		}
	}
	for _, b := range v.backups {
		ref, uid := b.Spec.VolumeSnapshotRef, b.Labels[claimLabel]
		if b.Unanswered() && !b.Ready() {
			v.unanswered[types.UID(uid)] = append(v.unanswered[types.UID(uid)], b)
		}
		// A claim takes only backups of its own namespace and name, whatever its annotation says.
		for _, c := range heirs[name{ref.Namespace, uid}] {
			if b.DeletionTimestamp == nil && b.adopted() && c.isScheduledName(ref.Name, b.Labels[scheduleLabel]) {
				c.beforeMoves = append(c.beforeMoves, b)
			}
		}
	}
}

// noteRestore records the VolumeSnapshot that a claim waits for, if it waits for one.
func (v *view) noteRestore(c *corev1.PersistentVolumeClaim) {
	if from := c.Spec.DataSource; from != nil && from.Kind == "VolumeSnapshot" && c.Status.Phase == corev1.ClaimPending {
		v.wanted[name{c.Namespace, from.Name}] = true
	}
}

// history returns the backups that say when the claim was last backed up, the oldest first.
func (c *claim) history() []*backup { return slices.Concat(c.beforeMoves, c.backups) }

// isSourceOf tells the claim's VolumeSnapshots from those of an earlier claim of its name.
func (c *claim) isSourceOf(s *snapshots.Snapshot) bool {
	if uid, scheduled := s.Labels[claimLabel]; scheduled {
		return uid == string(c.UID)
	}
	return !s.CreationTimestamp.Before(&c.CreationTimestamp)
}
