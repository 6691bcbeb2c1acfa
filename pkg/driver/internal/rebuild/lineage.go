package rebuild

import (
	"fmt"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// place is the cluster and the namespace that a claim is in. It is zero without Kubernetes.
type place struct {
	cluster, namespace metadata
	// allowed is the UID of the namespace to which an administrator has given all backups of this name.
	// firstOwner is that of the first namespace in this cluster that other clusters' backups of this name were there for.
	allowed, firstOwner string
	// home is the namespace of the ConfigMap that has those two.
	home string
}

// inCluster and inNamespace go by the time where a backup does not say who made it. A time in the future
// does not show that the backup is newer than the namespace.
func (p place) inCluster(cluster string, taken time.Time) bool {
	return madeIn(p.cluster, cluster, taken)
}

func (p place) inNamespace(b backup.Backup) bool {
	return madeIn(p.namespace, b.NamespaceUID, b.Created) && (b.NamespaceUID != "" || !future(b))
}

func madeIn(here metadata, recorded string, taken time.Time) bool {
	return here.UID != "" && (recorded == here.UID || recorded == "" && !taken.Before(here.CreationTimestamp))
}

// known reports whether the target is the right one. This cluster's own backups do not show that, since its schedules
// would fill a mistyped prefix too.
func (p place) known(survey backup.Survey) bool {
	for cluster, oldest := range survey.Oldest {
		if !p.inCluster(cluster, oldest) {
			return true
		}
	}
	return survey.Confirmed
}

// permitted leaves out the backups of an earlier namespace of this name, unless an administrator has allowed them.
// A namespace in a new cluster continues the last one of its name in the old cluster, but none that it replaced there.
// Both lists have the newest first.
func (p place) permitted(all []backup.Backup) (permitted []backup.Backup) {
	if p.allowed == p.namespace.UID {
		return all
	}
	earlier := func(b backup.Backup) bool { return p.inCluster(b.Cluster, b.Created) && !p.inNamespace(b) }
	barred := p.firstOwner != "" && p.firstOwner != p.namespace.UID || slices.ContainsFunc(all, earlier)
	last := map[string]string{} // the UID of each cluster's last namespace
	for _, b := range all {
		if _, seen := last[b.Cluster]; !seen {
			last[b.Cluster] = b.NamespaceUID
		}
		own := p.inNamespace(b)
		barred = barred || !own && last[b.Cluster] != b.NamespaceUID
		if own || !barred {
			permitted = append(permitted, b)
		}
	}
	return permitted
}

// preferOwn leaves out a claim's backups from elsewhere once it has some from this namespace. Another cluster that uses
// the target then changes nothing here.
func (p place) preferOwn(all []backup.Backup) []backup.Backup {
	hasOwn := map[string]bool{}
	for _, b := range all {
		hasOwn[b.Source()] = hasOwn[b.Source()] || p.inNamespace(b)
	}
	return slices.DeleteFunc(slices.Clone(all), func(b backup.Backup) bool {
		return hasOwn[b.Source()] && !p.inNamespace(b)
	})
}

// clockSkew is far more than the clocks of working nodes differ by.
const clockSkew = time.Hour

func future(b backup.Backup) bool { return time.Until(b.Created) > clockSkew }

// rivalOf returns a backup of the same claim that may be the one to restore although it is older, and why.
// all has the newest first.
func (p place) rivalOf(chosen backup.Backup, all []backup.Backup) (rival backup.Backup, why string) {
	var first time.Time // of the claim's backups in the chosen one's cluster
	older := slices.DeleteFunc(slices.Clone(all), func(b backup.Backup) bool {
		return b.Source() != chosen.Source() || b.ID == chosen.ID || b.Created.After(chosen.Created)
	})
	for _, b := range append([]backup.Backup{chosen}, older...) {
		if b.Cluster == chosen.Cluster {
			first = b.Created
		}
	}
	for _, b := range older {
		switch {
		case future(chosen) && !future(b):
			return b, "is dated in the future"
		// A schedule names its backups by the API server's clock, and a node's clock dates them.
		case b.Cluster == chosen.Cluster && b.Series() != "" && b.Series() == chosen.Series() &&
			b.PlainName() > chosen.PlainName():
			return b, "is dated after one that its schedule made later, so a clock was wrong"
		case !chosen.BeganEmpty.IsZero() && b.Volume != chosen.Volume:
			return b, fmt.Sprintf("is of a claim that began empty at %s in place of another", stamp(chosen.BeganEmpty))
		case chosen.Waiting && b.Volume != chosen.Volume:
			return b, "was taken while the other claims of its set were still to be restored"
		case !p.inNamespace(chosen) && b.Cluster != chosen.Cluster && b.Cluster != "" && chosen.Cluster != "" &&
			b.Created.After(first):
			return b, "is from one of two clusters that were both making backups of it"
		}
	}
	return rival, ""
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }
