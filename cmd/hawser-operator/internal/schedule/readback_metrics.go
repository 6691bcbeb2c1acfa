package schedule

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	unverifiedMetric = prometheus.NewDesc("hawser_backup_unverified_seconds",
		"The longest time for which any data of a claim's whole backups has not been read back.",
		[]string{claimNamespace, "claim", "target"}, nil)
	verifyOverdueMetric = prometheus.NewDesc("hawser_backup_verify_overdue_seconds",
		"By how much that time exceeds the target's verify.within; 0 if it does not.",
		[]string{claimNamespace, "claim", "target"}, nil)
	shortfallMetric = prometheus.NewDesc("hawser_backup_verify_shortfall_bytes",
		"How much verify.bytesPerDay lacks to read all of a target's backups in time; 0 if it is enough.",
		[]string{"target"}, nil)
)

// readings holds the time from which each series counts, and the size of each target's data.
type readings struct {
	unreadSince map[[3]string]time.Time
	bytes       map[string]int64
}

func (r *Verifier) show(v *view) {
	found := &readings{map[[3]string]time.Time{}, map[string]int64{}}
	repositories := map[[2]string]int64{}
	for _, b := range v.backups {
		if !b.verifiable() {
			continue
		}
		key := [3]string{b.Spec.VolumeSnapshotRef.Namespace, "", b.target}
		if b.claim != nil {
			key[1] = b.claim.Name
		}
		since := v.readAt.Add(v.verification(b).UnreadSince.Sub(v.now))
		if oldest, seen := found.unreadSince[key]; !seen || since.Before(oldest) {
			found.unreadSince[key] = since
		}
		recorded := b.Verification()
		repository := [2]string{b.target, recorded.Repository}
		repositories[repository] = max(repositories[repository], recorded.RepositoryBytes)
	}
	for repository, bytes := range repositories {
		found.bytes[repository[0]] += bytes
	}
	r.shown.Store(found)
}

// Describe is for Prometheus.
func (*Verifier) Describe(out chan<- *prometheus.Desc) {
	out <- unverifiedMetric
	out <- verifyOverdueMetric
	out <- shortfallMetric
}

// Collect works out the ages at each scrape, so they grow if the verifier stops.
func (r *Verifier) Collect(out chan<- prometheus.Metric) {
	gauge := func(metric *prometheus.Desc, value float64, labels ...string) {
		out <- prometheus.MustNewConstMetric(metric, prometheus.GaugeValue, max(0, value), labels...)
	}
	last := r.shown.Load()
	if last == nil { // on a standby
		return
	}
	for labels, since := range last.unreadSince {
		gauge(unverifiedMetric, time.Since(since).Seconds(), labels[:]...)
		if budget := r.budgets[labels[2]]; budget.on() {
			gauge(verifyOverdueMetric, (time.Since(since) - budget.within).Seconds(), labels[:]...)
		}
	}
	for target, budget := range r.budgets {
		if budget.on() {
			gauge(shortfallMetric, budget.shortfall(last.bytes[target]), target)
		}
	}
}
