package catalog

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/linux/cgroup"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// KubernetesKey starts the parameters and attributes that the sidecars and kubelet add.
const KubernetesKey = "csi.storage.k8s.io/"

// Class is a StorageClass's parameters, or a volume's attributes, once they are checked.
type Class struct {
	Store  *Store
	Traits backends.Traits
	// Params are for the adapter to read again.
	Params    *params.Set
	Encrypted bool
	// KeyService names the service that wraps each volume's key. It is empty where a passphrase serves.
	KeyService string
	// AllowDiscards lets discards through the encryption.
	AllowDiscards bool
	ReadOnly      bool
	// Limit is for each pod that uses the volume.
	Limit cgroup.Limit
	// SubPath may hold variables.
	SubPath string
	// RestoreFrom names the target whose backups fill new claims. RestoredFrom is the backup that was chosen for one.
	RestoreFrom, RestoredFrom string
	// StandbyEvery is the time between the passes of a volume's standby, or zero if it is to have none.
	StandbyEvery time.Duration

	fsType      string
	mkfsOptions string
}

// Class reads a StorageClass's parameters.
func (c *Catalog) Class(ctx context.Context, parameters map[string]string) (Class, error) {
	p := params.New(parameters)
	name := strings.ToLower(p.String("store", ""))
	s := c.Named(name)
	switch {
	case name == "" && len(c.Stores) == 1:
		s = c.Stores[0]
	case name == "":
		return Class{}, fault.Invalid.Errorf(`the parameter "store" is required (configured stores: %s)`, c)
	case s == nil:
		return Class{}, fault.Invalid.Errorf(`the parameter "store": %q is not configured (configured stores: %s)`,
			name, c)
	}
	operation.SetStore(ctx, s.Label())
	if name := p.String("keyService", ""); name != "" {
		if _, err := c.KeyService(name); err != nil {
			return Class{}, fault.Invalid.Errorf("%w", err)
		}
	}
	class, err := s.readClass(p)
	if err == nil && class.StandbyEvery > 0 && !c.Standbys {
		err = fault.Invalid.Errorf("key %q: a controller places standbys on other nodes, and this server is not one "+
			"of those; run --mode controller and --mode node, each with peers in its config", standbyKey)
	}
	return class, err
}

// CheckClass checks a StorageClass's parameters as CreateVolume does, and returns how its volumes would be formatted.
func (c *Catalog) CheckClass(parameters map[string]string) (Class, mounter.Filesystem, error) {
	class, err := c.Class(context.Background(), parameters)
	if err != nil {
		return class, mounter.Filesystem{}, err
	}
	fs, err := class.Filesystem(parameters[KubernetesKey+"fstype"])
	return class, fs, err
}

// VolumeClass reads a volume's attributes, and returns its handle. An attribute "backend" makes it static, in no store.
func (c *Catalog) VolumeClass(
	ctx context.Context, id string, attributes map[string]string,
) (class Class, handle string, err error) {
	p := params.Attributes(attributes)
	var s *Store
	if _, _, ours := csiid.Volume.Parse(id); ours || !p.Has("backend") {
		if s, handle, err = c.Resolve(ctx, csiid.Volume, id); err != nil {
			return Class{}, "", err
		}
		if name := p.String("store", s.Name); !strings.EqualFold(name, s.Name) {
			p.Fail("store", "%q is not the store in the volume's handle", name)
		}
	} else if s, handle = c.statics[strings.ToLower(p.String("backend", ""))], id; s == nil {
		return Class{}, "", fault.Invalid.Errorf(`the attribute "backend": %q is not one of %s; `+
			`other volumes need a store, and a handle of the form v1:STORE:NAME`,
			p.String("backend", ""), strings.Join(slices.Sorted(maps.Keys(c.statics)), ", "))
	}
	operation.SetStore(ctx, s.Label())
	if strings.EqualFold(attributes[KubernetesKey+"ephemeral"], "true") {
		return Class{}, "", fault.Invalid.Errorf("inline ephemeral volumes are not served; use a PersistentVolumeClaim")
	}
	class, err = s.readClass(p)
	return class, handle, err
}

func (s *Store) readClass(p *params.Set) (Class, error) {
	c := Class{
		Store: s, Params: p, Traits: s.Adapter.Traits(p),
		fsType: p.String("fsType", ""), mkfsOptions: p.String("mkfsOptions", ""),
		Encrypted: p.Bool("encrypted", false), SubPath: p.String("subPath", ""),
	}
	c.Limit, c.StandbyEvery = c.readLimit(p), c.readStandbyEvery(p)
	if Has[backends.Importer](s) || Has[backends.ScratchKeeper](s) {
		c.RestoreFrom = strings.ToLower(p.String("restoreFrom", ""))
	}
	if c.RestoreFrom != "" {
		c.RestoredFrom = p.String(wellknown.RestoredFrom, "")
	}
	if s.Name == "" {
		c.ReadOnly = p.Bool("readOnly", false)
	}
	if _, err := c.filesystemType(c.fsType); err != nil {
		p.Fail("fsType", "%v", err)
	}
	if c.Encrypted && !c.mayBeDevice() {
		p.Fail("encrypted", "only volumes on a block device can be encrypted, and these are directories")
	}
	if c.KeyService = p.String("keyService", ""); c.KeyService != "" && !c.Encrypted {
		p.Fail("keyService", `needs encrypted: "true"`)
	}
	if c.AllowDiscards = p.Bool("allowDiscards", false); c.AllowDiscards && !c.Encrypted {
		p.Fail("allowDiscards", `needs encrypted: "true"; other volumes pass discards on in any case`)
	}
	if c.mkfsOptions != "" && !c.mayBeDevice() {
		p.Fail("mkfsOptions", "Hawser does not format these volumes")
	}
	if _, err := ExpandSubPath(c.SubPath, map[string]string{
		KubernetesKey + "pod.name": "pod", KubernetesKey + "pod.namespace": "namespace",
	}); err != nil {
		p.Fail("subPath", "%v", err)
	}
	return c, p.Err()
}

// mayBeDevice allows for a static local path, which only the node can tell to be a device.
func (c Class) mayBeDevice() bool { return c.Traits.Device || c.Store.Name == "" && c.Traits.RawBlock }

// filesystemType returns the type that text asks for, or none.
func (c Class) filesystemType(text string) (string, error) {
	switch fsType := strings.ToLower(strings.TrimSpace(text)); {
	case fsType == "", fsType == mounter.Ext4, fsType == mounter.XFS:
		return fsType, nil
	case c.Traits.ShareType != "" && strings.HasPrefix(fsType, c.Traits.ShareType):
		return "", nil
	}
	return "", fault.Invalid.Errorf("the filesystem %q is not one of ext4, xfs", text)
}

// Filesystem returns how a blank volume would be formatted, given the type that a request asks for.
func (c Class) Filesystem(asked string) (fs mounter.Filesystem, err error) {
	fromClass, _ := c.filesystemType(c.fsType)
	if fs.Type, err = c.filesystemType(cmp.Or(asked, fromClass)); err != nil {
		return fs, err
	}
	if fromClass != "" && fs.Type != fromClass {
		return fs, fault.Invalid.Errorf("the filesystem is given both as %s and, in the key \"fsType\", "+
			"as %s; keep one", fs.Type, fromClass)
	}
	fs.Default = cmp.Or(fs.Type, c.Traits.Filesystem, mounter.Ext4)
	if fs.Mkfs, err = mounter.ParseMkfsOptions(fs.Default, c.mkfsOptions); err != nil {
		return fs, fault.Invalid.Errorf(`key "mkfsOptions": %w`, err)
	}
	return fs, nil
}

// ExpandSubPath fills in the pod's name and namespace, which kubelet puts among the attributes.
func ExpandSubPath(template string, attributes map[string]string) (mounter.SubPath, error) {
	if template == "" {
		return "", nil
	}
	const cure = "the CSIDriver needs podInfoOnMount: true"
	expanded, err := params.Expand(template,
		params.Variable{Name: "pod.name", Value: attributes[KubernetesKey+"pod.name"], Cure: cure},
		params.Variable{Name: "pod.namespace", Value: attributes[KubernetesKey+"pod.namespace"], Cure: cure})
	if err != nil {
		return "", fault.Invalid.Errorf("in subPath, %w", err)
	}
	return mounter.ParseSubPath(expanded)
}

// claimKeys are the provisioner's parameters that stay with a volume, so that a node can tell whose it is.
var claimKeys = []string{KubernetesKey + "pvc/namespace", KubernetesKey + "pvc/name", KubernetesKey + "pv/name"}

// ClaimIn reads a request's parameters, or a volume's attributes.
func ClaimIn(values map[string]string) backends.Claim {
	return backends.Claim{Namespace: values[claimKeys[0]], Name: values[claimKeys[1]], Volume: values[claimKeys[2]]}
}

// AttributesOf makes a volume's attributes from its class's parameters and what its adapter chose.
func AttributesOf(parameters, chosen map[string]string) map[string]string {
	attributes := map[string]string{}
	overridden := params.New(chosen)
	for key, value := range parameters {
		if (!params.Reserved(key) || slices.Contains(claimKeys, key)) && !overridden.Has(key) {
			attributes[key] = value
		}
	}
	maps.Copy(attributes, chosen)
	return attributes
}

const (
	iopsKey      = "iopsLimit"
	bandwidthKey = "bandwidthLimitInKbps"
)

// readLimit returns the limit that the node is to put on each pod.
func (c Class) readLimit(p *params.Set) cgroup.Limit {
	if c.Traits.LimitsIO {
		return cgroup.Limit{}
	}
	limit := cgroup.Limit{
		IOPS: p.Int(iopsKey, 0, 0, math.MaxInt32), BytesPerSecond: p.Int(bandwidthKey, 0, 0, math.MaxInt32) << 10,
	}
	const noDevice = "only volumes on a block device can be limited, and these are directories"
	isDevice := c.Traits.Device || c.Traits.RawBlock
	if limit.IOPS == 1 { // which older kernels refuse
		p.Fail(iopsKey, "must be at least 2, or 0 for no limit")
	} else if limit.IOPS > 0 && !isDevice {
		p.Fail(iopsKey, noDevice)
	}
	if limit.BytesPerSecond > 0 && !isDevice {
		p.Fail(bandwidthKey, noDevice)
	}
	return limit
}

const (
	standbyKey = "standbyEvery"
	// Each pass freezes the volume, and a standby that is over a day behind is better kept as a backup.
	shortestStandbyEvery, longestStandbyEvery = time.Second, 24 * time.Hour
)

func (c Class) readStandbyEvery(p *params.Set) time.Duration {
	text := p.String(standbyKey, "0")
	switch every, err := time.ParseDuration(strings.ToLower(text)); {
	case err != nil || every != 0 && (every < shortestStandbyEvery || every > longestStandbyEvery):
		p.Fail(standbyKey, "%q is not a time from 1s to 24h, such as 10s or 5m, or 0 for no standby", text)
	case every == 0:
	case c.Store.Name == "":
		p.Fail(standbyKey, "only volumes that a local store has made can have a standby, and this one is static")
	case !c.Traits.NodeLocal:
		p.Fail(standbyKey, "only local volumes can have a standby, and these outlive their node already; leave it out")
	case !c.Traits.Device:
		p.Fail(standbyKey, "only volumes on a block device can have a standby, and these are directories; "+
			"use layout: image")
	default:
		return every
	}
	return 0
}

// LimitsOnlyRaw reports whether the class has an I/O limit, and a backend that mounts its filesystems itself.
func (c Class) LimitsOnlyRaw() bool { return c.Limit != cgroup.Limit{} && !c.mayBeDevice() }
