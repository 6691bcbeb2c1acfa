package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
)

// nameUnrecorded finds the claims of volumes that keep no record of them, as on targetd and ScaleIO. It goes by the
// PersistentVolume, and once that has gone by the name of any of the volume's scheduled backups.
func (c Client) nameUnrecorded(ctx context.Context, all List) error {
	unnamed := func(b backup.Backup) bool { return b.Claim == "" && b.SnapshotNamespace != "" }
	if !slices.ContainsFunc(all, unnamed) {
		return nil
	}
	type volume struct{ namespace, id string }
	claims := map[volume]string{}
	unlisted := kube.Each(ctx, c.API.Volumes(), metav1.ListOptions{}, func(pv *corev1.PersistentVolume) error {
		if ref := pv.Spec.ClaimRef; ref != nil && pv.Spec.CSI != nil {
			claims[volume{ref.Namespace, pv.Spec.CSI.VolumeHandle}] = ref.Name
		}
		return nil
	})
	schedules, unread := c.schedules(ctx)
	for _, b := range all {
		key := volume{b.SnapshotNamespace, b.Volume}
		claims[key] = cmp.Or(claims[key], scheduledClaim(b, schedules))
	}
	for i, b := range all {
		if claim := claims[volume{b.SnapshotNamespace, b.Volume}]; unnamed(b) && claim != "" {
			all[i].Namespace, all[i].Claim = b.SnapshotNamespace, claim
		}
	}
	// A user who may not read these can still restore, by the names of the VolumeSnapshots.
	return errors.Join(slices.DeleteFunc([]error{unlisted, unread}, apierrors.IsForbidden)...)
}

// schedules returns the chart's backupSchedules.
func (c Client) schedules(ctx context.Context) (named map[string]any, _ error) {
	found, err := kube.Find(ctx, c.API.CoreV1().ConfigMaps(c.Installed.Namespace), "hawser-backups")
	if found == nil {
		return nil, err
	} else if err := yaml.Unmarshal([]byte(found.Data["schedules.yaml"]), &named); err != nil {
		return nil, fmt.Errorf("the ConfigMap %s/%s: %w", found.Namespace, found.Name, err)
	}
	return named, nil
}

// longestUncut is the length up to which a scheduled name is sure to have all of its claim's name.
const longestUncut = 250

// scheduledClaim returns nothing unless the backup's name fits exactly one of the schedules.
func scheduledClaim(b backup.Backup, schedules map[string]any) string {
	var fitting []string
	series := b.Series()
	for schedule := range schedules {
		if claim, fits := strings.CutSuffix(series, "-"+schedule); fits {
			fitting = append(fitting, claim)
		}
	}
	if len(fitting) != 1 || len(b.SnapshotName) > longestUncut {
		return ""
	}
	return fitting[0]
}
