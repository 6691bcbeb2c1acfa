package iscsi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/internal/rest"
)

const (
	// targetd keeps no labels, so names carry the kind, the version of their format and the cluster.
	volumePrefix     = "hawser-v1-"
	snapshotPrefix   = "hawser-s1-"
	clusterTagLength = 6
	// headerSuffix ends the name of a volume that has room for an encryption header.
	headerSuffix = "-luks"

	// extentSize is LVM's default, and a multiple of any ZFS volume's block.
	extentSize = 4 << 20
)

// targetdStore is a target whose LUNs are volumes in one of targetd's pools. A volume's handle is its name there.
type targetdStore struct {
	lunStore
	client *rest.Client
	pool   string
	// allowZFSBackups means that the server removes the ZFS snapshots that backups leave.
	allowZFSBackups bool
	// exporting keeps two volumes from choosing the same LUN number.
	exporting flight.Slots
}

func openTargetd(luns lunStore, keys *params.Set) targetdStore {
	s := targetdStore{
		lunStore:  luns,
		client:    rest.New(keys, "targetd.url", ""),
		pool:      keys.Required("targetd.pool", "a thin pool such as vg0/thin, or a ZFS dataset such as tank/volumes"),
		exporting: flight.NewSlots(1, "targetd"),
	}
	s.allowZFSBackups = keys.Bool("targetd.allowZFSBackups", false)
	s.client.URL = strings.TrimSuffix(s.client.URL, rpcPath)
	if s.pool != "" && !strings.Contains(s.pool, "/") {
		keys.Fail("targetd.pool", "%q is not a thin pool such as vg0/thin, or a ZFS dataset such as tank/volumes; "+
			"a new volume in a plain volume group would show the data of deleted ones", s.pool)
	}
	if s.target.initiatorName != "" {
		keys.Fail("initiatorName",
			"cannot be used with targetd, which tells nodes apart by their own names; leave it out")
	}
	return s
}

func (s targetdStore) api(secrets backends.Secrets) api { return api{s.client, s.pool, secrets} }

func (s targetdStore) Close() error { return s.client.Close() }

func (s targetdStore) Traits(p *params.Set) backends.Traits {
	p.Same("iqn", s.target.iqn)
	p.Same("pool", s.pool)
	traits := lunTraits(false)
	traits.Fences, traits.NeedsSecrets, traits.SizeStep = true, true, extentSize
	traits.MaxPerNode = firstSharedLUN // the scheduler cannot count by access mode
	return traits
}

// Ping leaves the portals alone, since targetd closes them while nothing is exported.
func (s targetdStore) Ping(ctx context.Context, secrets backends.Secrets) error {
	_, err := s.api(secrets).poolInfo(ctx)
	return cmp.Or(s.checkTargetName(), err)
}

func (s targetdStore) Available(ctx context.Context, _ *params.Set, secrets backends.Secrets) (int64, error) {
	pool, err := s.api(secrets).poolInfo(ctx)
	return pool.available(), err
}

// clusterTag tells this cluster's volumes and snapshots from those of others in the pool.
func (s targetdStore) clusterTag() string { return s.env.Digest("")[:clusterTagLength] }

func (s targetdStore) VolumeHandle(name string) string {
	return volumePrefix + s.clusterTag() + s.env.Digest(name)
}

func (s targetdStore) HeaderHandle(name string) string { return s.VolumeHandle(name) + headerSuffix }

func formatOf(volume string) backends.Format {
	if strings.HasPrefix(volume, volumePrefix) && strings.HasSuffix(volume, headerSuffix) {
		return backends.WithHeader
	}
	return ""
}

func (v volumeInfo) asVolume() backends.Volume {
	return backends.Volume{Handle: v.Name, Size: v.Size, Format: formatOf(v.Name)}
}

func (s targetdStore) Volume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	v, err := s.api(ref.Secrets).listedOrExported(ctx, ref.Handle)
	return v.asVolume(), err
}

func (s targetdStore) Volumes(ctx context.Context, secrets backends.Secrets) ([]backends.Volume, error) {
	all, err := s.api(secrets).volumes(ctx)
	var ours []backends.Volume
	for _, v := range all {
		if strings.HasPrefix(v.Name, volumePrefix+s.clusterTag()) {
			ours = append(ours, v.asVolume())
		}
	}
	return ours, err
}

// Ownership reports no claim, since targetd keeps only a name. It reports any export, which a static volume may use.
func (s targetdStore) Ownership(ctx context.Context, ref backends.Ref) (ownership backends.Ownership, err error) {
	a := s.api(ref.Secrets)
	exports, err := a.exports(ctx)
	for _, e := range exports {
		if a.toNode(e, ref.Handle) {
			ownership.User = fmt.Sprintf("%s, as LUN %d", e.Initiator, e.LUN)
		}
	}
	return ownership, err
}

func (s targetdStore) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	if err := s.checkTargetName(); err != nil {
		return backends.Volume{}, err
	}
	a := s.api(req.Secrets)
	v, err := a.volume(ctx, req.Handle)
	missing := errors.Is(err, fault.NotFound)
	switch {
	case err != nil && !missing:
	case req.Origin != (backends.Origin{}):
		v, err = a.finishCopy(ctx, v, req)
	case missing:
		v, err = a.create(ctx, req)
	}
	return v.asVolume(), err
}

func (a api) create(ctx context.Context, req backends.CreateRequest) (volumeInfo, error) {
	err := a.allocate(ctx, "vol_create", arguments{"pool": a.pool, "name": req.Handle, "size": req.Size}, req.Size)
	if err != nil && !errors.Is(err, fault.Exists) {
		return volumeInfo{}, err
	}
	v, err := a.volume(ctx, req.Handle)
	if errors.Is(err, fault.NotFound) {
		return v, fault.Precondition.Errorf("the thin pool %s refused the volume, "+
			"and targetd made a thick one beside it that it cannot manage; "+
			"repair the pool, and remove %s with lvremove, or its classic snapshot if it has one", a.pool, req.Handle)
	}
	return v, err
}

// finishCopy copies the origin unless v is that copy already, and then grows it.
func (a api) finishCopy(ctx context.Context, v volumeInfo, req backends.CreateRequest) (volumeInfo, error) {
	if v.Size >= req.Size {
		return v, nil
	}
	origin, err := a.find(ctx, func(other volumeInfo) bool {
		return other.Name == req.Origin.Volume || other.isSnapshot(req.Origin.Snapshot)
	})
	if err != nil {
		return volumeInfo{}, err
	}
	isNew := v.Name == ""
	if isNew {
		if err := req.PauseOrigin(func() error { return a.copy(ctx, origin.Name, req.Handle) }); err != nil {
			return volumeInfo{}, err
		}
		if v, err = a.volume(ctx, req.Handle); err != nil {
			return volumeInfo{}, err
		}
	}
	if v.Size > origin.Size {
		return v, nil // an earlier request has finished this copy
	}
	grown, err := a.grow(ctx, v, req.Size)
	if isNew && errors.Is(err, fault.NoSpace) { // a final refusal, after which nobody would delete the copy
		if undoErr := a.destroy(ctx, v.Name); undoErr != nil {
			klog.FromContext(ctx).Error(undoErr, "Could not remove a copy that has no room to grow", "volume", v.Name)
		}
	}
	return grown, err
}

func (s targetdStore) Expand(ctx context.Context, ref backends.Ref, size int64) (int64, error) {
	a := s.api(ref.Secrets)
	v, err := a.volume(ctx, ref.Handle)
	if err == nil {
		v, err = a.grow(ctx, v, size)
	}
	return v.Size, err
}

// targetdName matches the names that targetd's library takes, which are fewer than open-iscsi's.
var targetdName = regexp.MustCompile(
	`(?i)^(iqn\.\d{4}-[01]\d\.[^_]*\.[^_]*|naa\.[125][\da-f]{15}|eui\.[\da-f]{16})$`)

const nameRule = "an IQN needs a further dot after the date's, and no underscore, as in iqn.2003-01.com.example:name"

func (s targetdStore) checkTargetName() error {
	if !targetdName.MatchString(s.target.iqn) {
		return fault.Precondition.Errorf("targetd cannot serve the target %s: %s; "+
			"change target_name and the store's iqn",
			s.target.iqn, nameRule)
	}
	return nil
}

func checkInitiatorName(name string) error {
	if !targetdName.MatchString(name) {
		return fault.Precondition.Errorf("targetd refuses the node's initiator name %s: %s; "+
			"change it in %s, and restart iscsid and the driver there", name, nameRule, initiatorNameFile)
	}
	return nil
}

func (s targetdStore) CheckHost(ctx context.Context) []backends.Finding {
	findings := s.lunStore.CheckHost(ctx)
	if _, name, err := s.Identify(ctx, nil); err == nil && checkInitiatorName(name) != nil {
		findings = append(findings, backends.Finding{
			Problem: "targetd refuses the initiator name " + name + ": " + nameRule,
			Cure:    "change it in " + initiatorNameFile + ", and restart iscsid",
		})
	}
	return findings
}
