package snapshots

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/crc32"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// ChartClass returns the name of the chart's class for a driver's backups to a target.
// Labels would not tell that class from a copy that someone has changed.
func ChartClass(driver, target string) string {
	switch driver {
	case wellknown.LocalDriver:
		return "hawser-local-" + target
	case wellknown.NetworkDriver:
		return "hawser-network-" + target
	}
	return ""
}

// ErrNoClass means that a volume cannot be backed up to a target.
var ErrNoClass = errors.New("the chart has no VolumeSnapshotClass for the claim's driver")

// Source is a claim that can be backed up.
type Source struct {
	Claim string
	Class *Class
	// Node is empty unless the claim's volume is local.
	Node string

	volume *corev1.PersistentVolume
}

// SourceOf says how a claim, which is bound to volume, is backed up to a target.
func SourceOf(claim string, volume *corev1.PersistentVolume, classes []Class, target string) (Source, error) {
	node := kube.TopologyOf(volume)
	if len(validation.IsDNS1123Subdomain(node)) > 0 { // a long name that was cut at a dot cannot be part of another name
		node = ""
	}
	for i, class := range classes {
		csi := volume.Spec.CSI
		if csi != nil && class.Name == ChartClass(csi.Driver, target) && ClassTarget(class) == target {
			return Source{claim, &classes[i], node, volume}, nil
		}
	}
	return Source{}, fmt.Errorf("%w and the target %s", ErrNoClass, target)
}

// NewSet names a set of size members, of which sources take part. No other set of the namespace may have the same seed.
func NewSet(seed string, size int, sources []Source) backup.Membership {
	sum := sha256.Sum256([]byte(seed))
	set := backup.Membership{Name: fmt.Sprintf("%x", sum[:6]), Members: size}
	for _, s := range sources {
		set.Node = cmp.Or(set.Node, s.Node)
	}
	return set
}

// NewSnapshot returns the VolumeSnapshot that backs up the claim as a member of set. In its name, tag follows the claim.
//
// A claim that has left an earlier set is made a set of one. That tells a restore that the older sets no longer bind
// the claim. So is a claim whose own name would pass for a member's.
func (s Source) NewSnapshot(tag string, set backup.Membership, hasLeftSet bool) *snapshotv1.VolumeSnapshot {
	var made snapshotv1.VolumeSnapshot
	made.Spec.VolumeSnapshotClassName, made.Spec.Source.PersistentVolumeClaimName = new(s.Class.Name), &s.Claim
	made.Name = Name(s.Claim, tag)
	if _, lookalike := backup.ParseMembership(made.Name); set.Members > 1 || lookalike || hasLeftSet {
		set.Node = cmp.Or(s.Node, set.Node)
		made.Name = Name(s.Claim, tag+set.Suffix())
	}
	return &made
}

// Name names a backup's VolumeSnapshot. It starts with the claim's name, which a backup of an old volume records in no
// other way.
func Name(claim, suffix string) string {
	if len(claim)+len(suffix) > validation.DNS1123SubdomainMaxLength {
		suffix = fmt.Sprintf("-%08x%s", crc32.ChecksumIEEE([]byte(claim)), suffix)
		claim = strings.TrimRight(claim[:max(0, validation.DNS1123SubdomainMaxLength-len(suffix))], ".-")
	}
	return claim + suffix
}

// Failing reports whether the snapshot shows an error. Aborted is none: it is the driver's answer while a backup is at
// work and has no instant yet, which can last for hours.
func (s Snapshot) Failing() bool {
	return s.Failure() != "" && !strings.Contains(s.Failure(), "code = Aborted") && !s.awaitsBinding()
}
