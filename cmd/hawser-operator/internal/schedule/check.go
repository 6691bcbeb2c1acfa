package schedule

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/command"
	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

const (
	// checkLimit is time to read the directories of a large volume. hawser-backup gives up a silent target by itself.
	checkLimit = 30 * time.Minute
	// checkEvery is how soon damage is reported where no new backup brings on a check.
	checkEvery, retryCheckAfter = 6 * time.Hour, 10 * time.Minute
	// maxChecks is small, since each is a process of up to 256 MiB.
	maxChecks = 4
)

// Inspector describes the backups of these ids. It omits any that it cannot check, and then returns an error.
type Inspector func(ctx context.Context, ids []string) ([]stored.Backup, error)

// InspectWith runs hawser-backup on the targets in a driver's config.
func InspectWith(config string) Inspector {
	return func(ctx context.Context, ids []string) (found []stored.Backup, err error) {
		args := append([]string{"list", "--config", config, "-o", "json", "--"}, ids...)
		out, err := command.Command{Name: "hawser-backup", Args: args, Limit: checkLimit}.Run(ctx)
		unread := json.Unmarshal(out, &found)
		return found, cmp.Or(err, unread)
	}
}

// outcome is that of a backup's last check.
type outcome struct {
	// at is when the target was last asked about the backup.
	at      time.Time
	failure error
}

// review checks each volume's backups when a deletion waits for the check, when the volume has a new backup, which may
// have found or repaired damage, and otherwise every checkEvery.
//
// A check that fails can take long, so it is the last to start on its target in this round. The volumes that have waited
// longest go first, so that one which always fails holds up no other.
func (v *view) review(ctx context.Context) error {
	volumes, exists := map[stored.ID][]*backup{}, map[string]bool{}
	for _, b := range v.backups {
		if id, ok := stored.ParseID(b.ID()); ok && (b.Ready() && b.DeletionTimestamp == nil || b.unsure()) {
			id.Name = ""
			volumes[id], exists[b.ID()] = append(volumes[id], b), true
		}
	}
	maps.DeleteFunc(v.checked, func(id string, _ outcome) bool { return !exists[id] })
	queue := slices.DeleteFunc(slices.Collect(maps.Values(volumes)), func(backups []*backup) bool {
		return !slices.ContainsFunc(backups, v.needsCheck)
	})
	slices.SortFunc(queue, func(a, b []*backup) int { return v.checked[a[0].ID()].at.Compare(v.checked[b[0].ID()].at) })
	failures, began := map[string]error{}, time.Now()
	var mu sync.Mutex // guards failures and checked
	var checks errgroup.Group
	checks.SetLimit(atOnce(len(queue), maxChecks))
	for _, backups := range queue {
		checks.Go(func() error {
			mu.Lock()
			defer mu.Unlock()
			if target := backups[0].target; failures[target] != nil {
				for _, b := range backups {
					v.checked[b.ID()] = outcome{v.checked[b.ID()].at, failures[target]}
				}
			} else if time.Since(began) < passLimit { // the next round has a fresher view
				mu.Unlock()
				outcomes, failure := v.check(ctx, backups)
				mu.Lock()
				maps.Copy(v.checked, outcomes)
				failures[target] = cmp.Or(failures[target], failure)
			}
			return nil
		})
	}
	_ = checks.Wait() // the errors are in failures
	v.metrics.showUnchecked(v.checked)
	return errors.Join(slices.Collect(maps.Values(failures))...)
}

// atOnce returns how many tasks run together. A small cluster has one at a time, and so needs little memory.
func atOnce(tasks, most int) int { return min(1+tasks/100, most) }

func (v *view) needsCheck(b *backup) bool {
	last := v.checked[b.ID()]
	age := v.now.Sub(last.at).Abs()
	unrecorded := b.set != nil && b.good() && b.Set() == nil && age >= retryCheckAfter
	return b.urgent || b.unsure() || unrecorded || age >= checkEvery || last.failure != nil && age >= retryCheckAfter
}

// check asks the target whether these backups are whole, and acts on the answers.
func (v *view) check(ctx context.Context, backups []*backup) (map[string]outcome, error) {
	var ids []string
	for _, b := range backups {
		ids = append(ids, b.ID())
	}
	found, failure := v.Inspect(ctx, ids)
	outcomes := map[string]outcome{}
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	for _, b := range backups {
		i := slices.IndexFunc(found, func(answer stored.Backup) bool { return answer.ID == b.ID() })
		if i < 0 {
			failure = cmp.Or(failure, fmt.Errorf("hawser-backup said nothing of %s", b.ID()))
			outcomes[b.ID()] = outcome{v.now, failure}
			continue
		}
		outcomes[b.ID()] = outcome{at: v.now}
		err := cmp.Or(v.record(ctx, b, found[i]), v.recordSet(ctx, b, found[i]))
		if kube.IgnoreMissing(err) != nil {
			klog.ErrorS(err, "Could not act on the check of a backup", "content", b.Name)
		}
	}
	return outcomes, failure
}

func (v *view) record(ctx context.Context, b *backup, found stored.Backup) error {
	switch {
	case b.Ready():
		b.whole = found.Damage == ""
		return b.SetFindings(ctx, v.client, found)
	case found.Damage != "":
		return v.deleteUnbound(ctx, b, snapshots.Delete)
	}
	klog.InfoS("Keeping a backup that was finished after all", "content", b.Name)
	return b.SetReady(ctx, v.client)
}

// reportDamage records an event on each claim that has damaged backups, and on each damaged content that has no claim.
func (v *view) reportDamage() {
	count := map[*claim]int{}
	for _, b := range v.backups {
		if b.damaged() && b.claim != nil {
			count[b.claim]++
		} else if b.damaged() {
			v.events.Warn(new(b.Reference()), "BackupDamaged", "%s cannot be restored: %s", b.ID(), b.Damage())
		}
	}
	for c, n := range count {
		v.events.Warn(c.ref(), "BackupDamaged",
			"%d of its backups cannot be restored; kubectl hawser backup list says which, and why", n)
	}
}
