package schedule

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/poll"
	stored "github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
)

const (
	// turnLength is how long one volume is read before the most urgent is chosen again.
	turnLength = 10 * time.Minute
	// restFor keeps a volume that fails, or that has nothing due by its target's clock, from holding up the others.
	restFor = time.Hour
	// lookEvery is how soon a new backup is noticed.
	lookEvery = 20 * time.Second
)

// Reader reads back, for one turn, what is due of the volume that has the backup of this id.
type Reader func(ctx context.Context, id string, budget Budget) (stored.Reading, error)

// ReadWith runs hawser-backup on the targets in a driver's config.
func ReadWith(config string) Reader {
	return func(ctx context.Context, id string, budget Budget) (done stored.Reading, err error) {
		args := []string{"read-back", "--config", config, "--older-than", budget.dueAfter().String(),
			"--bytes", fmt.Sprint(budget.turnBytes()), "--for", turnLength.String(), "--", id}
		out, err := command.Command{Name: "hawser-backup", Args: args, Limit: 2*checkLimit + turnLength}.Run(ctx)
		unread := json.Unmarshal(out, &done)
		if unread != nil { // it was killed, and may have read all that it was allowed to
			done.Bytes = budget.turnBytes()
		}
		return done, cmp.Or(err, unread)
	}
}

// Verifier reads backups back. It shares only the caches with the passes and with pruning, so it never holds them up.
// The targets keep its progress.
type Verifier struct {
	controller *Controller
	read       Reader
	budgets    map[string]Budget
	// shown is nil unless this replica leads.
	shown atomic.Pointer[readings]
}

// NewVerifier registers the verifier's metrics.
func NewVerifier(c *Controller, read Reader, budgets map[string]Budget, registry prometheus.Registerer) *Verifier {
	verifier := &Verifier{controller: c, read: read, budgets: budgets}
	registry.MustRegister(verifier)
	return verifier
}

// Run reads each target within its budget, until ctx ends. Only the leader may call it.
func (r *Verifier) Run(ctx context.Context) {
	for target, budget := range r.budgets {
		go func() {
			for q := (queue{r, target, map[string]time.Time{}}); budget.on() && ctx.Err() == nil; {
				poll.Sleep(ctx, q.turn(ctx))
			}
		}()
	}
	for ; ctx.Err() == nil; poll.Sleep(ctx, lookEvery) {
		if v := r.look(ctx); v != nil {
			r.show(v)
		}
	}
	r.shown.Store(nil)
}

// look returns nil if the cluster cannot be read, which the passes report.
func (r *Verifier) look(ctx context.Context) *view {
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	v, _ := r.controller.read(ctx)
	return v
}

// queue is the volumes of one target.
type queue struct {
	*Verifier
	target string
	// resting has the time at which each volume began to rest.
	resting map[string]time.Time
}

// turn reads from the volume whose data has gone unread the longest, and returns the wait that pays for that.
func (r queue) turn(ctx context.Context) time.Duration {
	v := r.look(ctx)
	if v == nil {
		return lookEvery
	}
	first := r.choose(v)
	if first == nil {
		return lookEvery
	}
	budget := r.budgets[r.target]
	done, err := r.read(ctx, first.ID(), budget)
	if err != nil || !done.More {
		r.resting[volumeOf(first)] = v.now
	}
	if err != nil && ctx.Err() == nil {
		klog.ErrorS(err, "Could not read backups back, and will try again", "backup", first.ID())
		if first.claim != nil {
			v.events.Warn(first.claim.ref(), "BackupsNotVerified", "the claim's backups could not be read back: %v", err)
		}
	}
	v.recordReading(ctx, done)
	return budget.cost(done.Bytes) - time.Since(v.readAt)
}

func volumeOf(b *backup) string {
	id, _ := stored.ParseID(b.ID())
	return id.Repository
}

// choose returns the most urgent backup that is due, if there is one.
func (r queue) choose(v *view) (first *backup) {
	maps.DeleteFunc(r.resting, func(_ string, since time.Time) bool { return v.now.Sub(since).Abs() >= restFor })
	for _, b := range v.backups {
		if _, rests := r.resting[volumeOf(b)]; rests || b.target != r.target || !b.verifiable() ||
			v.now.Sub(v.verification(b).Verified) < r.budgets[r.target].dueAfter() {
			continue
		}
		if first == nil || v.verification(b).UnreadSince.Before(v.verification(first).UnreadSince) {
			first = b
		}
	}
	return first
}

// verifiable leaves out imports, whose data the cluster that made them reads.
func (b *backup) verifiable() bool { return b.Dynamic() && b.DeletionTimestamp == nil && b.good() }

// targetSkew is how far ahead of the API server's clock a target's may be.
const targetSkew = time.Hour

// verification does not believe a time in the future. It dates a backup that has not been checked yet by its content.
func (v *view) verification(b *backup) stored.Verification {
	found, limit := b.Verification().Verification, v.now.Add(targetSkew)
	if found.UnreadSince.IsZero() || found.UnreadSince.After(limit) || found.Verified.After(limit) {
		return stored.Verification{UnreadSince: b.CreationTimestamp.Time}
	}
	return found
}

// recordReading marks damage at once. It leaves it to a check to clear damage, since a reading may have taken long.
func (v *view) recordReading(ctx context.Context, done stored.Reading) {
	ctx, cancel := context.WithTimeout(ctx, passLimit)
	defer cancel()
	for _, b := range v.backups {
		i := slices.IndexFunc(done.Backups, func(found stored.Backup) bool { return found.ID == b.ID() })
		if i < 0 || !b.Ready() {
			continue
		}
		found := done.Backups[i]
		found.Damage = cmp.Or(found.Damage, b.Damage())
		if err := kube.IgnoreMissing(b.SetFindings(ctx, v.client, found)); err != nil {
			klog.ErrorS(err, "Could not record the reading of a backup", "content", b.Name)
		}
	}
}
