package schedule

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// claimNamespace is not "namespace", which Prometheus sets to where this program runs.
const claimNamespace = "claim_namespace"

var (
	ageMetric = prometheus.NewDesc("hawser_backup_age_seconds",
		"Age of a claim's newest whole backup in a target; +Inf if a schedule selects the claim and it has none.",
		[]string{claimNamespace, "claim", "target"}, nil)
	overdueMetric = prometheus.NewDesc("hawser_backup_overdue_seconds",
		"Time since the first scheduled backup of a claim that is not ready fell due; 0 if there is none.",
		[]string{claimNamespace, "claim", "schedule"}, nil)
	damagedMetric = prometheus.NewDesc("hawser_backup_damaged",
		"Backups that their last check found damaged. The claim is empty for those whose claim has gone.",
		[]string{claimNamespace, "claim", "target"}, nil)
	mixedMetric = prometheus.NewDesc("hawser_backup_mixed",
		"1 if a claim's newest scheduled set cannot be restored as one instant, and otherwise 0.",
		[]string{claimNamespace, "claim", "schedule"}, nil)
	passMetric = prometheus.NewDesc("hawser_backup_pass_age_seconds",
		"Time since the schedules last read the cluster, or else since they started.", nil, nil)
)

// moments holds the time from which each series counts. Ages are worked out at the scrape, so they grow if passes stop.
type moments struct {
	pass           time.Time
	newest, due    map[[3]string]time.Time
	damaged, mixed map[[3]string]float64
}

type metrics struct {
	last      atomic.Pointer[moments]
	unchecked *prometheus.GaugeVec
}

func newMetrics(registry prometheus.Registerer) *metrics {
	m := &metrics{unchecked: prometheus.NewGaugeVec(prometheus.GaugeOpts{
		Name: "hawser_backup_unchecked", Help: "Backups whose last check could not read the target.",
	}, []string{"target"})}
	m.last.Store(&moments{pass: time.Now()})
	registry.MustRegister(m, m.unchecked)
	return m
}

func (m *metrics) show(v *view) {
	found := &moments{pass: v.readAt, newest: map[[3]string]time.Time{}, due: map[[3]string]time.Time{}}
	found.mixed = map[[3]string]float64{}
	local := func(t time.Time) time.Time { return v.readAt.Add(t.Sub(v.now)) }
	for _, c := range v.claims {
		for _, s := range v.Schedules {
			if s.selects(c) {
				found.newest[[3]string{c.Namespace, c.Name, s.target}] = time.Time{}
				key := [3]string{c.Namespace, c.Name, s.name}
				found.due[key], found.mixed[key] = local(v.dueAfter(c, s, (*backup).good)), 0
				if c.newestMixed(s) != nil {
					found.mixed[key] = 1
				}
			}
		}
		for _, b := range c.history() {
			if b.good() && !v.future(b.started()) {
				found.newest[[3]string{c.Namespace, c.Name, b.target}] = local(b.CreationTimestamp.Time)
			}
		}
	}
	found.damaged = map[[3]string]float64{}
	for _, b := range v.backups {
		key := [3]string{b.Spec.VolumeSnapshotRef.Namespace, "", b.target}
		if b.claim != nil {
			key[1] = b.claim.Name
		}
		if b.damaged() {
			found.damaged[key]++
		}
	}
	m.last.Store(found)
}

func (m *metrics) showUnchecked(checked map[string]outcome) {
	m.unchecked.Reset()
	for id, last := range checked {
		if last.failure != nil {
			m.unchecked.WithLabelValues(snapshots.TargetOf(id)).Inc()
		}
	}
}

func (*metrics) Describe(out chan<- *prometheus.Desc) {
	out <- ageMetric
	out <- overdueMetric
	out <- damagedMetric
	out <- mixedMetric
	out <- passMetric
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	since := func(metric *prometheus.Desc, at time.Time, labels ...string) {
		seconds := max(0, time.Since(at).Seconds())
		if at.IsZero() {
			seconds = math.Inf(1)
		}
		out <- prometheus.MustNewConstMetric(metric, prometheus.GaugeValue, seconds, labels...)
	}
	last := m.last.Load()
	if last == nil { // on a standby
		return
	}
	since(passMetric, last.pass)
	for labels, at := range last.newest {
		since(ageMetric, at, labels[:]...)
	}
	for labels, count := range last.damaged {
		out <- prometheus.MustNewConstMetric(damagedMetric, prometheus.GaugeValue, count, labels[:]...)
	}
	for labels, mixed := range last.mixed {
		out <- prometheus.MustNewConstMetric(mixedMetric, prometheus.GaugeValue, mixed, labels[:]...)
	}
	for labels, at := range last.due {
		since(overdueMetric, at, labels[:]...)
	}
}
