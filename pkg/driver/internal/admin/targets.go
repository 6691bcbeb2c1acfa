package admin

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// How long a check of the targets is used again. Each check costs requests, which a provider may charge for,
// and anyone on the node's network can use the HTTP endpoint.
const (
	servedFor         = 10 * time.Second
	scrapedFor        = 15 * time.Minute
	failureScrapedFor = time.Minute
)

var targetMetric = gaugeNamed("hawser_backup_target_reachable",
	"Whether the backup target answered its last check, and accepted the keys and the passphrase.", "target")

// targetChecks has the last check of the backup targets, and the one that is running.
type targetChecks struct {
	running flight.Group[*targetCheck]
	last    atomic.Pointer[targetCheck]
}

type targetCheck struct {
	at      time.Time
	targets []adminapi.Target
}

func (c *targetCheck) olderThan(age time.Duration) bool { return c == nil || time.Since(c.at) > age }

// CheckTargets tries the backup targets, if this server is one that makes backups. Concurrent callers share one check.
func (a *Admin) CheckTargets(ctx context.Context, _ struct{}) ([]adminapi.Target, error) {
	check, err := a.targets.running.Share(ctx, "", func() *targetCheck {
		check := &targetCheck{}
		if slices.ContainsFunc(a.Catalog.Stores, a.answersFor) {
			a.Runner.RunAndLog(context.Background(), "Scrape", func(ctx context.Context) error {
				check.targets = a.Copies.Targets.Reach(ctx, a.NodeName)
				return nil
			})
		}
		check.at = time.Now()
		a.targets.last.Store(check)
		return check
	})
	if err != nil {
		return nil, err
	}
	return check.targets, nil
}

func (a *Admin) serveTargets(w http.ResponseWriter, r *http.Request) {
	if a.targets.last.Load().olderThan(servedFor) {
		if _, err := a.CheckTargets(r.Context(), struct{}{}); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(a.targets.last.Load().targets) // the client has left
}

// collectTargets shows the last check, and leaves a new one to the background, since it may outlast a scrape.
func (a *Admin) collectTargets(_ context.Context, gauge gaugeFunc) error {
	last, keep := a.targets.last.Load(), scrapedFor
	if last != nil {
		for _, target := range last.targets {
			gauge(targetMetric, passes[target.Problem == ""], target.Name)
			if target.Problem != "" {
				keep = failureScrapedFor
			}
		}
	}
	if last.olderThan(keep) && len(a.Copies.Targets.Names()) > 0 {
		go a.CheckTargets(context.Background(), struct{}{}) //nolint:errcheck // it fails only by a panic, which is logged
	}
	return nil
}
