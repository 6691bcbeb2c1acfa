package admin

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/meeting"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Metrics are the counters that a server adds to. Gauges are measured at each scrape. No label names a volume.
type Metrics struct {
	Duration                       *prometheus.HistogramVec
	Fences, KeyUses, Trims, Copied *prometheus.CounterVec
	Freezes, Sets, Restores        *prometheus.CounterVec
}

var (
	copiesMetric    = gaugeNamed("hawser_copies_in_progress", "Volumes being filled from elsewhere.", "store")
	remainingMetric = gaugeNamed("hawser_copies_remaining_bytes", "About how much those have yet to get.", "store")
	backupsMetric   = gaugeNamed("hawser_backups_in_progress", "Backups being uploaded, or waiting for that.")
	inFlightMetric  = gaugeNamed("hawser_calls_in_flight", "Calls whose work has not ended.")
	oldestMetric    = gaugeNamed("hawser_oldest_call_age_seconds", "Age of the oldest call in flight.")
	stagedMetric    = gaugeNamed("hawser_staged_volumes", "Volumes staged on this node.", "store")
	unhealthyMetric = gaugeNamed("hawser_unhealthy_volumes", "Staged volumes that have a problem.", "store", "reason")
	reachableMetric = gaugeNamed("hawser_store_reachable", "Whether the store answered during this scrape.", "store")
	classMetric     = gaugeNamed("hawser_class_valid", "Whether this node accepts a class of the chart.", "class")
	availableMetric = gaugeNamed("hawser_store_capacity_available_bytes", "Space left for new volumes.", "store")
	nodeMetric      = gaugeNamed("hawser_node_up", "Whether the node answers this controller.", "address", "node")
	expiryMetric    = gaugeNamed("hawser_certificate_expiry_timestamp_seconds",
		"When this server's certificate for the channel ends, or 0 if it has none.")
	usedMetric   = gaugeNamed("hawser_volume_used_bytes", "Space used in a staged filesystem.", "store", "volume")
	leftMetric   = gaugeNamed("hawser_volume_available_bytes", "Space that its pods can still use.", "store", "volume")
	inodesMetric = gaugeNamed("hawser_volume_inodes_used_ratio", "The fraction of its inodes in use.", "store", "volume")
)

func gaugeNamed(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

// NewMetrics makes the counters of a server with these stores.
func NewMetrics(stores []*catalog.Store) *Metrics {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	m := &Metrics{
		Duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "hawser_call_duration_seconds", Help: "Time from a call's arrival to the end of its work.",
			Buckets: []float64{.001, .005, .025, .1, .25, 1, 2.5, 10, 30, 120, 600},
		}, []string{"method", "store", "code"}),
		Copied: counter("hawser_copied_bytes_total",
			"Data taken from other stores, nodes and backups, or backed up.", "store"),
		Fences: counter("hawser_fences_total", "Nodes cut off from a volume that they had not let go of.", "store"),
		KeyUses: counter("hawser_key_service_uses_total",
			"Keys that a key service was asked to make, unwrap or rewrap.", "service", "code"),
		Trims: counter("hawser_trims_total", "Trims of a whole filesystem that have ended.", "store", "outcome"),
		Freezes: counter("hawser_freezes_total",
			"Freezes for copies in network stores, and pauses of pods, by how they went.", "store", "outcome"),
		Sets: counter("hawser_backup_sets_total", "Sets and groups of backups that met on this server.", "outcome"),
		Restores: counter("hawser_restore_from_total",
			"Claims that restoreFrom has filled or started empty, and tries at which one had to wait.", "outcome"),
	}
	m.Sets.WithLabelValues(string(meeting.Mixed))
	for _, s := range stores {
		m.Fences.WithLabelValues(s.Name) // from zero, so that the first fence shows as an increase
	}
	return m
}

func (a *Admin) metricsHandler(m *Metrics) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(m.Duration, m.Fences, m.Trims, m.Copied, m.KeyUses, m.Freezes, m.Sets, m.Restores)
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	// The registry runs its collectors side by side, so dead mounts and dead stores share one wait.
	registry.MustRegister(scraper{a.Runner, a.collectCalls}, scraper{a.Runner, a.collectVolumes},
		scraper{a.Runner, a.collectStores}, scraper{a.Runner, a.collectChannel}, scraper{a.Runner, a.collectTargets})
	registry.MustRegister(scraper{a.Runner, a.collectStandbys})
	// Concurrent scrapes share one Gather, and each returns when its client leaves. With promhttp's CoalesceGather
	// they would all wait for the Gather, and one slow client would keep stale figures in use.
	var gathers flight.Group[prometheus.GathererFunc]
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		result, err := gathers.Share(r.Context(), "", func() prometheus.GathererFunc {
			families, err := registry.Gather()
			return func() ([]*dto.MetricFamily, error) { return families, err }
		})
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		promhttp.HandlerFor(result, promhttp.HandlerOpts{}).ServeHTTP(w, r)
	})
}

// scraper is a collector that does not describe itself, since that would take a scrape.
type scraper struct {
	runner  *operation.Runner
	collect func(context.Context, gaugeFunc) error
}

type gaugeFunc func(desc *prometheus.Desc, value float64, labels ...string)

func (scraper) Describe(chan<- *prometheus.Desc) {}

func (s scraper) Collect(out chan<- prometheus.Metric) {
	s.runner.RunAndLog(context.Background(), "Scrape", func(ctx context.Context) error {
		return s.collect(ctx, func(desc *prometheus.Desc, value float64, labels ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
		})
	})
}

func (a *Admin) collectCalls(_ context.Context, gauge gaugeFunc) error {
	var count, oldest float64
	for _, op := range a.Runner.Running() {
		if !op.Background {
			count, oldest = count+1, max(oldest, time.Since(op.Began).Seconds())
		}
	}
	gauge(inFlightMetric, count)
	gauge(oldestMetric, oldest)
	imports, uploads := a.Copies.Running()
	if len(a.Copies.Targets.Names()) > 0 {
		gauge(backupsMetric, float64(len(uploads)))
	}
	copies, remaining := map[string]float64{}, map[string]float64{}
	for _, progress := range imports {
		copies[progress.Store]++
		remaining[progress.Store] += float64(max(0, progress.Total.Load()-progress.Done.Load()))
	}
	for store, count := range copies {
		gauge(copiesMetric, count, store)
		gauge(remainingMetric, remaining[store], store)
	}
	return nil
}

func (a *Admin) collectVolumes(ctx context.Context, gauge gaugeFunc) error {
	if a.Mode == config.ModeController {
		return nil
	}
	staged, unhealthy := map[string]float64{}, map[[2]string]float64{}
	for _, s := range a.Catalog.Stores {
		staged[s.Name] = 0
	}
	for _, report := range a.checkVolumes(ctx) {
		staged[report.Store]++
		if fs, measured := filesystemOf(report); measured {
			labels := []string{report.Store, adminapi.VolumeLabel(report.ID)}
			gauge(usedMetric, float64(fs.Used), labels...)
			gauge(leftMetric, float64(fs.Available), labels...)
			gauge(inodesMetric, fs.Inodes, labels...)
		}
		for _, problem := range report.Problems {
			unhealthy[[2]string{report.Store, problem.Reason}]++
		}
	}
	for store, count := range staged {
		gauge(stagedMetric, count, store)
	}
	for labels, count := range unhealthy {
		gauge(unhealthyMetric, count, labels[:]...)
	}
	return nil
}

var passes = map[bool]float64{true: 1}

func (a *Admin) collectChannel(_ context.Context, gauge gaugeFunc) error {
	if a.Peers != nil {
		gauge(expiryMetric, float64(max(0, a.Peers.Expiry().Unix())))
	}
	if a.Nodes != nil {
		for _, node := range a.Nodes.Report().Nodes {
			gauge(nodeMetric, passes[node.Problem == ""], node.Address, node.Name)
		}
	}
	return nil
}

func (a *Admin) collectStores(ctx context.Context, gauge gaugeFunc) error {
	for _, s := range a.checkStores(ctx) {
		if s.Asked {
			gauge(reachableMetric, passes[s.Problem == ""], s.Name)
		}
		if s.Room != nil {
			gauge(availableMetric, float64(*s.Room), s.Name)
		}
	}
	classes, err := a.installedClasses()
	for name, mistake := range a.checkClasses(ctx, classes) {
		gauge(classMetric, passes[mistake == ""], name)
	}
	return err
}
