package status

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// lateAfter is the threshold of the chart's alert HawserBackupOverdue.
const lateAfter = 3 * time.Hour

// checkSnapshots reports failing snapshots, mixed sets and damaged backups. A cluster without the snapshot CRDs has none.
func (s *collector) checkSnapshots(ctx context.Context) error {
	ours := map[string]bool{}
	for _, pv := range s.volumes {
		ours[nameOfVolume(&pv)] = pv.Spec.CSI != nil && wellknown.IsDriver(pv.Spec.CSI.Driver)
	}
	made, err := kube.All[snapshotv1.VolumeSnapshot](ctx, s.api.Snapshots.VolumeSnapshots(""))
	for _, object := range made {
		snapshot := snapshots.Snapshot{VolumeSnapshot: object}
		about := nameOfClaim(snapshot.Namespace, snapshot.SourceClaim())
		failure := snapshot.Failure()
		if failure != "" && !snapshot.Ready() && !s.busy[about] && ours[about] {
			s.add(about, "SnapshotFailing", "fix what the message names, or delete that VolumeSnapshot",
				"%s: %s", snapshot.Name, failure)
		}
	}
	if err != nil {
		return kube.IgnoreMissing(err)
	}
	contents, err := snapshots.ListContents(ctx, s.api)
	s.listBackups(contents)
	for _, content := range contents {
		ref := content.Spec.VolumeSnapshotRef
		if content.Mixed() != "" && content.DeletionTimestamp == nil {
			s.add("backup "+ref.Namespace+"/"+ref.Name, "BackupSetMixed", snapshots.MixedCure,
				"its set cannot be restored as one instant: %s", content.Mixed())
		}
		if content.Damage() != "" && content.DeletionTimestamp == nil {
			s.add("backup "+ref.Namespace+"/"+ref.Name, "BackupDamaged",
				"back the claim up again, which may repair the backup; or kubectl hawser backup delete "+content.ID(),
				"%s", content.Damage())
		}
	}
	return err
}

// overdue matches one of the operator's series. Kubernetes names need no escapes, and the labels are sorted.
var overdue = regexp.MustCompile(
	`(?m)^hawser_backup_overdue_seconds\{(?:claim="(.*)",claim_namespace="(.*)",)?schedule="(.*)"\} (\S+)$`)

var unchecked = regexp.MustCompile(`(?m)^hawser_backup_unchecked\{target="(.*)"\} (\S+)$`)

// checkSchedules asks the operator's pods, since only their leader knows when each backup was due.
func (s *collector) checkSchedules(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	for _, pod := range s.Pods {
		port := backupsPort(&pod)
		if port == 0 || pod.Status.Phase != corev1.PodRunning {
			continue
		}
		metrics, err := s.api.CoreV1().RESTClient().Get().Namespace(pod.Namespace).Resource("pods").
			Name(fmt.Sprint(pod.Name, ":", port)).SubResource("proxy").Suffix("metrics").
			SetHeader(adminapi.MetricsTokenHeader, s.metricsToken(ctx)).DoRaw(ctx)
		if err != nil {
			s.add("pod "+driverpod.Server{Pod: &pod}.String(), driverpod.NoAnswer, driverpod.SeeLogs(&pod), "%v", err)
		}
		s.checkReadings(&pod, string(metrics))
		for _, series := range unchecked.FindAllStringSubmatch(string(metrics), -1) {
			s.add("target "+series[1], "BackupsUnchecked", driverpod.SeeLogs(&pod),
				"%s backups in it could not be checked, so their claims' backups are not pruned", series[2])
		}
		for _, series := range overdue.FindAllStringSubmatch(string(metrics), -1) {
			if seconds, _ := strconv.ParseFloat(series[4], 64); seconds > lateAfter.Seconds() {
				about := nameOfClaim(series[2], series[1])
				if series[1] == "" {
					about = "a claim, whose name needs access to the Secret " + adminapi.MetricsSecret
				}
				s.add(about, "BackupLate",
					"see its newest VolumeSnapshot, or else the log of "+pod.Name,
					"its backup by the schedule %s was due %.0f hours ago", series[3], seconds/3600)
			}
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
