// Package scrape serves metrics that name claims, on a port that any pod can reach.
package scrape

import (
	"bytes"
	"cmp"
	"crypto/subtle"
	"net/http"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
)

// Handler names claims only to a scraper that has the token in tokenFile. Others get the same metrics without the
// names, so that their alerts still fire.
func Handler(metrics prometheus.Gatherer, tokenFile string) http.Handler {
	named := promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})
	nameless := promhttp.HandlerFor(prometheus.GathererFunc(func() ([]*dto.MetricFamily, error) {
		families, err := metrics.Gather()
		for _, family := range families {
			family.Metric = withoutClaims(family.GetMetric())
		}
		return families, err
	}), promhttp.HandlerOpts{})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		shown := cmp.Or(r.Header.Get(adminapi.MetricsTokenHeader),
			strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "))
		token, err := os.ReadFile(tokenFile)
		if err == nil && shown != "" && subtle.ConstantTimeCompare([]byte(shown), bytes.TrimSpace(token)) == 1 {
			named.ServeHTTP(w, r)
		} else {
			nameless.ServeHTTP(w, r)
		}
	})
}

// withoutClaims keeps the highest of the gauges that differ only in their claim.
func withoutClaims(series []*dto.Metric) (kept []*dto.Metric) {
	places := map[string]int{}
	for _, one := range series {
		labels := slices.DeleteFunc(slices.Clone(one.GetLabel()), func(label *dto.LabelPair) bool {
			return strings.HasPrefix(label.GetName(), "claim")
		})
		one.Label = labels
		var key string
		for _, label := range labels {
			key += label.GetName() + "=" + label.GetValue() + "\x00"
		}
		if i, seen := places[key]; !seen {
			places[key], kept = len(kept), append(kept, one)
		} else if one.GetGauge().GetValue() > kept[i].GetGauge().GetValue() {
			kept[i] = one
		}
	}
	return kept
}
