package rebuild

import (
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// A claim's annotations. A person writes restoreKey, which is false or the id of a backup. The driver writes planKey.
const (
	restoreKey = "csi.hawser.io/restore"
	planKey    = "csi.hawser.io/restore-plan"
)

type metadata struct {
	Name, Namespace, UID, ResourceVersion string
	CreationTimestamp                     time.Time
	Labels, Annotations                   map[string]string
	OwnerReferences                       []struct{ Kind string }
}

// claim is a PersistentVolumeClaim.
type claim struct {
	Metadata metadata
	Spec     struct {
		VolumeName string
		DataSource *struct{}
	}
}

// says reports whether the claim's restoreKey is this truth value, in any of the spellings that parameters may have.
func (c claim) says(value bool) bool {
	p := params.New(map[string]string{restoreKey: c.Metadata.Annotations[restoreKey]})
	return p.Bool(restoreKey, !value) == value && p.Err() == nil
}

func (c claim) optsOut() bool { return c.says(false) }

// asks returns what should be the id of the backup that a person has picked for the claim, if there is any.
func (c claim) asks() string {
	if c.says(true) {
		return ""
	}
	return strings.TrimSpace(c.Metadata.Annotations[restoreKey])
}

// temporary is true of the plugin's own claims, and of a pod's ephemeral volume, whose name the next pod may have too.
func (c claim) temporary() bool {
	return mover.IsTemporary(c.Metadata.Name, c.Metadata.Labels[wellknown.NameLabel]) ||
		slices.Contains(c.Metadata.OwnerReferences, struct{ Kind string }{"Pod"})
}

// plan ignores an annotation that was copied from an earlier claim.
func (c claim) plan() (p plan) {
	if json.Unmarshal([]byte(c.Metadata.Annotations[planKey]), &p) != nil || p[c.Metadata.Name].UID != c.Metadata.UID {
		return nil
	}
	return p
}

// beganEmpty reports whether the claim was provisioned empty, though it did not opt out of a restore.
func (c claim) beganEmpty() bool {
	annotations := c.Metadata.Annotations
	return annotations["pv.kubernetes.io/bound-by-controller"] != "" && annotations[mover.FormerUIDs] == "" &&
		c.Spec.DataSource == nil && c.plan() == nil && !c.optsOut()
}
