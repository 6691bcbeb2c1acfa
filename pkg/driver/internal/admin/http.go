package admin

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/hawser-csi/hawser/internal/base/endpoint"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
	"github.com/hawser-csi/hawser/pkg/driver/config"
)

// ServeEndpoint answers on the HTTP endpoint until ctx ends.
func (a *Admin) ServeEndpoint(ctx context.Context, address string, metrics *Metrics) error {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", a.metricsHandler(metrics))
	mux.Handle("GET "+adminapi.StatusPath, a.statusHandler())
	mux.HandleFunc("GET "+adminapi.TargetsPath, a.serveTargets)
	if a.Mode != config.ModeController {
		mux.HandleFunc("GET "+fencing.StagedPath, a.serveStaged)
	}
	return endpoint.ServeBoth(ctx, address, mux, a.handleStandbys(mux))
}

// serveStaged answers about one volume and lists none, since anyone on the node's network can ask.
func (a *Admin) serveStaged(w http.ResponseWriter, r *http.Request) {
	id := r.URL.Query().Get(fencing.VolumeParameter)
	if id == "" {
		http.Error(w, "give a volume's id, as ?"+fencing.VolumeParameter+"=ID", http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	staged := fencing.Staged{Driver: a.DriverName, Node: a.NodeName, Held: a.Node.MayBeStaged(id)}
	_ = json.NewEncoder(w).Encode(staged) // the client has left
}

// statusHandler names no volume, since anyone on the node's network can ask. Concurrent callers share one check.
func (a *Admin) statusHandler() http.HandlerFunc {
	var checks flight.Group[*adminapi.Status]
	return func(w http.ResponseWriter, r *http.Request) {
		status, _ := checks.Share(r.Context(), "", func() (status *adminapi.Status) {
			a.Runner.RunAndLog(context.Background(), "Scrape", func(ctx context.Context) error {
				classes, err := a.installedClasses()
				if err == nil {
					status = new(a.overview(ctx, classes))
				}
				return err
			})
			return status
		})
		if status == nil {
			http.Error(w, "the status is not available; see the server's log", http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(status) // the client has left
	}
}
