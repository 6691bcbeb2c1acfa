package admin

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"net/http"

	"github.com/hawser-csi/hawser/internal/base/endpoint"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/driver/internal/placement"
)

var (
	lagMetric = gaugeNamed("hawser_standby_lag_seconds",
		"Age of the instant that a volume's newest whole standby holds.", "volume")
	lateMetric    = gaugeNamed("hawser_standby_late_seconds", "By how much that exceeds two intervals.", "volume")
	missingMetric = gaugeNamed("hawser_standby_missing", "Whether a volume lacks the standby that it should have.",
		"volume")
)

func (a *Admin) collectStandbys(_ context.Context, gauge gaugeFunc) error {
	if a.Placer == nil {
		return nil
	}
	all, missing := a.Placer.Recent(), map[string]bool{}
	for i, standby := range all.Copies {
		if standby.Whole && standby.PromotedTo == "" && (i == 0 || all.Copies[i-1].Volume != standby.Volume) {
			missing[standby.Volume] = false
			gauge(lagMetric, standby.Lag.Seconds(), adminapi.VolumeLabel(standby.Volume))
			gauge(lateMetric, standby.Late().Seconds(), adminapi.VolumeLabel(standby.Volume))
		}
	}
	for _, lack := range all.Missing {
		missing[lack.Volume] = true
	}
	for volume, lacks := range missing {
		gauge(missingMetric, passes[lacks], adminapi.VolumeLabel(volume))
	}
	return nil
}

// handleStandbys adds a controller's methods for standbys to mux, and returns the TLS by which they are reached.
func (a *Admin) handleStandbys(mux *http.ServeMux) *tls.Config {
	if a.Placer == nil {
		return nil
	}
	for method, handler := range a.Placer.Handlers() {
		mux.Handle("POST "+adminapi.StandbyPath+string(method), a.standbyHandler(method, handler))
	}
	return &tls.Config{GetConfigForClient: a.Peers.ControllerTLS}
}

func (a *Admin) standbyHandler(method adminapi.Method, handler placement.Handler) http.HandlerFunc {
	const maxRequestBytes = 1 << 20
	return func(w http.ResponseWriter, r *http.Request) {
		var request adminapi.StandbyRequest
		if !endpoint.Secure(r) {
			http.Error(w, "this needs TLS, and the certificate of "+adminapi.ControllerName, http.StatusForbidden)
			return
		} else if err := json.NewDecoder(io.LimitReader(r.Body, maxRequestBytes)).Decode(&request); err != nil {
			http.Error(w, "the request cannot be read: "+err.Error(), http.StatusBadRequest)
			return
		}
		var answer adminapi.Standbys
		spec := operation.Spec{Name: string(method), Limit: operation.ShortLimit, Observed: true}
		if err := a.Runner.Run(r.Context(), spec, func(ctx context.Context) (err error) {
			answer, err = handler(ctx, request)
			return err
		}); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(answer) // the client has left
	}
}
