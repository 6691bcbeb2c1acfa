package schedule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// series is the ready backups that one schedule counts for one claim, in the order in which it made them.
type series struct {
	claim   *claim
	keep    int
	backups []*backup
}

// prune checks backups, and then deletes those that are older than the ones which the schedules keep.
// An old backup goes only if the target has just shown that the newer ones are whole.
func (v *view) prune(ctx context.Context) error {
	crowded := v.crowded()
	for _, s := range crowded {
		for _, b := range s.backups {
			for _, member := range b.together() {
				member.urgent = true
			}
		}
	}
	unchecked := v.review(ctx)
	if len(crowded) == 0 {
		return unchecked
	}
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	// A claim that waits to be restored from a backup may not have reached the cache.
	err := kube.Each(ctx, v.client.Claims(""), metav1.ListOptions{}, func(c *corev1.PersistentVolumeClaim) error {
		v.noteRestore(c)
		return nil
	})
	if err != nil {
		return errors.Join(unchecked, err)
	}
	for _, s := range crowded {
		if failure := v.checked[s.backups[len(s.backups)-1].ID()].failure; failure != nil {
			v.events.Warn(s.claim.ref(), "BackupsNotPruned", "the claim's backups could not be checked: %v", failure)
		}
	}
	return errors.Join(unchecked, v.pruneAll(ctx, v.doomed(crowded, func(b *backup) bool { return b.whole })))
}

// maxDeletions may run together, since each mostly waits for the snapshot-controller.
const maxDeletions = 16

func (v *view) pruneAll(ctx context.Context, doomed map[*backup]bool) error {
	failures := make([]error, len(doomed))
	var deletions errgroup.Group
	deletions.SetLimit(atOnce(len(doomed), maxDeletions))
	for i, b := range slices.Collect(maps.Keys(doomed)) {
		if b != b.together()[0] { // a set is pruned once
			continue
		}
		deletions.Go(func() error {
			if err := v.pruneTogether(ctx, b.together()); err != nil {
				failures[i] = fmt.Errorf("pruning the backups of %s/%s: %w", b.claim.Namespace, b.claim.Name, err)
			}
			return nil
		})
	}
	_ = deletions.Wait() // the errors are in failures
	return errors.Join(failures...)
}

// crowded returns each series that has a backup to prune, unless a check finds new damage.
func (v *view) crowded() (all []series) {
	for _, c := range v.claims {
		for _, s := range v.Schedules {
			counted := series{c, s.keep, slices.DeleteFunc(c.by(s), func(b *backup) bool {
				return !b.Ready() || slices.ContainsFunc(b.together(), (*backup).kept) || v.future(b.started())
			})}
			slices.SortStableFunc(counted.backups, func(a, b *backup) int {
				return cmp.Compare(a.sequence(), b.sequence())
			})
			if s.selects(c) {
				all = append(all, counted)
			}
		}
	}
	doomed := v.doomed(all, (*backup).good)
	return slices.DeleteFunc(all, func(s series) bool {
		return !slices.ContainsFunc(s.backups, func(b *backup) bool { return doomed[b] })
	})
}

// doomed returns the backups that can be deleted now. A set stays unless the series of each member can spare it.
func (v *view) doomed(all []series, whole func(*backup) bool) map[*backup]bool {
	spare := map[*backup]bool{}
	for _, s := range all {
		for _, b := range s.surplus(whole) {
			spare[b] = !v.held(b)
		}
	}
	maps.DeleteFunc(spare, func(b *backup, _ bool) bool {
		return slices.ContainsFunc(b.together(), func(member *backup) bool { return !spare[member] })
	})
	return spare
}

// surplus returns the backups that have enough whole ones after them. A member of a mixed set is a whole backup of its
// own claim, but it does not take the place of a set that is, or may be, one instant.
func (s series) surplus(whole func(*backup) bool) (found []*backup) {
	later, laterUnmixed := map[int]bool{}, map[int]bool{} // by sequence
	for _, b := range slices.Backward(s.backups) {
		successors := later
		if b.mayBeOneInstant() {
			successors = laterUnmixed
		}
		if len(successors) > s.keep || len(successors) == s.keep && !successors[b.sequence()] {
			found = append(found, b)
		}
		if whole(b) {
			later[b.sequence()] = true
			if why, _ := b.judge(whole); why == "" {
				laterUnmixed[b.sequence()] = true
			}
		}
	}
	return found
}

// held reports whether a backup is imported, or its VolumeSnapshot is in use.
func (v *view) held(b *backup) bool {
	return v.imported[b.ID()] || b.snapshot != nil &&
		(b.snapshot.DeletionTimestamp != nil || v.wanted[name{b.snapshot.Namespace, b.snapshot.Name}])
}

// pruneTogether first reads all the backups again, since a person may have kept or imported one while the targets were
// checked. If it is interrupted, what is left is an incomplete set, which a later round prunes.
func (v *view) pruneTogether(ctx context.Context, backups []*backup) (err error) {
	for _, b := range backups {
		var fresh backup
		if fresh.Content, err = snapshots.GetContent(ctx, v.client, b.Name); err != nil {
			return kube.IgnoreMissing(err)
		}
		if fresh.snapshot, err = snapshots.SnapshotOf(ctx, v.client, fresh.Content); err != nil || fresh.kept() {
			return err
		} else if fresh.ImportedSince(b.asListed()) {
			return fmt.Errorf("%s stays, since it has just been imported", b.Spec.VolumeSnapshotRef.Name)
		}
	}
	for _, b := range backups {
		ref := b.Spec.VolumeSnapshotRef
		klog.InfoS("Pruning a backup", "snapshot", klog.KRef(ref.Namespace, ref.Name))
		if err := snapshots.Dispose(ctx, v.client, b.asListed(), snapshots.Delete); err != nil {
			return err
		}
	}
	return nil
}
