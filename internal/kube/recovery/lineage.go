package recovery

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// lineage tells a claim's own copies from those that only have its namespace and name. The latter are of a claim that
// was deleted and made again, of an earlier tenant of the namespace's name, or of another cluster with the same target.
type lineage struct {
	namespace, name string
	// claim and volume are nil if there is none.
	claim  *corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
	// earlier has the ids of the volumes that the claim had before it was moved or restored.
	earlier map[string]bool
}

func (c *Catalog) lineages(ctx context.Context, namespace string, names []string) (all []lineage, _ error) {
	home, err := kube.Find(ctx, c.api.CoreV1().Namespaces(), namespace)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		l := lineage{namespace: namespace, name: name, earlier: map[string]bool{}}
		if l.claim, err = kube.Find(ctx, c.api.Claims(namespace), name); err != nil {
			return nil, err
		}
		l.volume = c.volumeOf(l.claim)
		if home != nil {
			c.findEarlier(l, home.CreationTimestamp)
		}
		all = append(all, l)
	}
	return all, nil
}

// findEarlier goes by the claim's former UIDs. A tenant can write those, so it ignores what is older than the namespace.
// If the claim does not exist, any claim that this namespace has had under the name counts.
func (c *Catalog) findEarlier(l lineage, since metav1.Time) {
	wasClaim := func(uid string) bool {
		if l.claim == nil {
			return true
		}
		former := l.claim.Annotations[mover.FormerUIDs]
		// Only a schedule's contents have a UID, which is the claim's own once it has inherited them.
		return uid == string(l.claim.UID) || former != "" && (uid == "" || slices.Contains(strings.Split(former, ","), uid))
	}
	for _, pv := range c.volumes {
		if ref := pv.Spec.ClaimRef; ref != nil && ref.Namespace == l.namespace && ref.Name == l.name &&
			wasClaim(string(ref.UID)) && !pv.CreationTimestamp.Before(&since) {
			l.earlier[handleOf(pv)] = true
		}
	}
	for i := range c.contents {
		if content := &c.contents[i]; content.Spec.VolumeSnapshotRef.Namespace == l.namespace && content.Dynamic() &&
			wasClaim(content.Labels[snapshots.ClaimLabel]) && !content.CreationTimestamp.Before(&since) {
			l.earlier[content.SourceVolume()] = true
		}
	}
}

// isOf reports whether a copy is of the claim's volume, or of any that a claim of its name has had.
func (l lineage) isOf(b backup.Backup) bool {
	if l.isCurrent(b) {
		return b.Origin() == "" || b.Origin() == l.namespace
	}
	return b.Origin() == l.namespace && b.Claim == l.name
}

func (l lineage) isCurrent(b backup.Backup) bool {
	return b.Volume != "" && b.Volume == handleOf(l.volume)
}

// owns is for a copy of which isOf is true.
func (l lineage) owns(b backup.Backup) bool { return l.isCurrent(b) || l.earlier[b.Volume] }
