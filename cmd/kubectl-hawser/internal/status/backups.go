package status

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// lateAfter is the threshold of the chart's alert HawserBackupOverdue.
const lateAfter = 3 * time.Hour

// checkSnapshots reports failing snapshots, mixed sets and damaged backups.
// No cure deletes one before its claim has a newer one, since even a part of a backup may be all that is left.
func (s *collector) checkSnapshots() {
	for _, snapshot := range s.unfinished {
		about := nameOfClaim(snapshot.Namespace, snapshot.SourceClaim())
		if snapshot.Failing() && !snapshot.Ready() && !s.busy[about] && isOurs(s.volumeOf[about]) {
			s.add(about, "SnapshotFailing", s.cureOfCall(snapshot.Failure(), "snapshotter")+"; once a newer one is "+
				"ready, kubectl -n "+snapshot.Namespace+" delete volumesnapshot "+snapshot.Name,
				"%s: %s", snapshot.Name, snapshot.Failure())
		}
	}
	s.listBackups(s.contents)
	byHandle := map[string]boundClaim{}
	for _, c := range s.bound {
		byHandle[c.volume.Spec.CSI.VolumeHandle] = c
	}
	for _, content := range s.contents {
		if content.DeletionTimestamp != nil {
			continue
		}
		ref := content.Spec.VolumeSnapshotRef
		about := "backup " + ref.Namespace + "/" + ref.Name
		if content.Mixed() != "" {
			s.add(about, "BackupSetMixed", "kubectl -n "+ref.Namespace+" get events shows why a member failed or "+
				"could not be paused; kubectl hawser backup now -n "+ref.Namespace+" pod/POD takes a whole set; for "+
				"claims that need no common instant, use a schedule with oneInstant: false",
				"its set cannot be restored as one instant: %s", content.Mixed())
		}
		if content.Damage() == "" {
			continue
		}
		cure := "keep it, since its volume is gone or out of reach; put the target's lost objects back from the " +
			"bucket's versions or a copy, and then kubectl hawser backup verify " + content.ID()
		if c, bound := byHandle[content.SourceVolume()]; bound && !s.homes.HomeOf(c.volume).Lost() {
			cure = "kubectl hawser backup now " + c.args() + ", which may repair it; if it is still damaged once " +
				"that has succeeded, kubectl hawser backup delete " + content.ID()
		}
		s.add(about, "BackupDamaged", cure, "%s", content.Damage())
	}
}

// sample is a line of an operator's metrics.
type sample struct {
	labels map[string]string
	value  float64
}

// samplesOf returns the samples of one metric. Kubernetes names need no escapes.
func samplesOf(metrics, name string) (samples []sample) {
	name += "{"
	for line := range strings.Lines(metrics) {
		rest, found := strings.CutPrefix(line, name)
		if !found {
			continue
		}
		labels, value, _ := strings.Cut(rest, "} ")
		s := sample{labels: map[string]string{}}
		s.value, _ = strconv.ParseFloat(strings.TrimSpace(value), 64)
		for pair := range strings.SplitSeq(labels, ",") {
			key, quoted, _ := strings.Cut(pair, "=")
			s.labels[key] = strings.Trim(quoted, `"`)
		}
		samples = append(samples, s)
	}
	return samples
}

// about names the claim or the namespace of a sample.
func (s sample) about() string {
	namespace, claim := s.labels["claim_namespace"], s.labels["claim"]
	if namespace == "" {
		return "a claim, whose name needs access to the Secret " + adminapi.MetricsSecret
	} else if claim == "" {
		return "namespace " + namespace
	}
	return nameOfClaim(namespace, claim)
}

// scrape is the backup metrics of one of the operator's pods.
type scrape struct {
	pod     *corev1.Pod
	metrics string
	err     error
}

// scrapeOperators asks each of the operator's pods, since only their leader knows when each backup was due.
func (s *collector) scrapeOperators(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	for _, pod := range s.Pods {
		if port := backupsPort(&pod); port != 0 && pod.Status.Phase == corev1.PodRunning {
			metrics, err := s.api.CoreV1().RESTClient().Get().Namespace(pod.Namespace).Resource("pods").
				Name(fmt.Sprint(pod.Name, ":", port)).SubResource("proxy").Suffix("metrics").
				SetHeader(adminapi.MetricsTokenHeader, s.metricsToken(ctx)).DoRaw(ctx)
			s.scrapes = append(s.scrapes, scrape{&pod, string(metrics), err})
		}
	}
}

func (s *collector) checkSchedules() {
	for _, seen := range s.scrapes {
		logs := driverpod.SeeLogs(seen.pod)
		if seen.err != nil {
			s.add("pod "+driverpod.Server{Pod: seen.pod}.String(), driverpod.NoAnswer, logs, "%v", seen.err)
		}
		s.checkReadings(seen.pod, seen.metrics)
		for _, found := range samplesOf(seen.metrics, "hawser_backup_unchecked") {
			s.add("target "+found.labels["target"], "BackupsUnchecked", "first cure any other problem of the target; "+logs,
				"%.0f backups in it could not be checked, so their claims' backups are not pruned", found.value)
		}
		for _, overdue := range samplesOf(seen.metrics, "hawser_backup_overdue_seconds") {
			if s.scheduled[overdue.about()] = true; overdue.value <= lateAfter.Seconds() {
				continue
			}
			cure := logs
			if namespace, claim := overdue.labels["claim_namespace"], overdue.labels["claim"]; claim != "" {
				cure = "kubectl -n " + namespace + " describe pvc " + claim + " shows why in its events; meanwhile, " +
					"kubectl hawser backup now -n " + namespace + " " + claim
			}
			s.add(overdue.about(), "BackupLate", cure,
				"its backup by the schedule %s was due %.0f hours ago", overdue.labels["schedule"], overdue.value/3600)
		}
	}
}

// metricsToken is empty for a user who may not read the Secret. The metrics then name no claim.
func (s *collector) metricsToken(ctx context.Context) string {
	secret, err := kube.Get(ctx, s.api.CoreV1().Secrets(s.Namespace), adminapi.MetricsSecret)
	if err != nil {
		return ""
	}
	return string(secret.Data["token"])
}

// backupsPort returns the port of an operator's backup metrics, or 0 if backups are off.
func backupsPort(pod *corev1.Pod) int32 {
	for _, container := range pod.Spec.Containers {
		for _, port := range container.Ports {
			if port.Name == "backups" {
				return port.ContainerPort
			}
		}
	}
	return 0
}
