package portworx

import (
	"cmp"
	"context"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/labels"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

func (s *store) Volume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	v, err := api{s.cluster, ref.Secrets}.findVolume(ctx, ref.Handle)
	return v.describe(ref.Handle), err
}

func (s *store) Volumes(ctx context.Context, secrets backends.Secrets) ([]backends.Volume, error) {
	owned, err := s.owned(ctx, secrets, volumeName)
	var volumes []backends.Volume
	for _, v := range owned {
		volumes = append(volumes, v.describe(v.Locator.Name))
	}
	return volumes, err
}

// owned lists the store's volumes or its snapshots, one of each name. Scheduled snapshots inherit their source's
// labels, so the name must fit too.
func (s *store) owned(ctx context.Context, secrets backends.Secrets, name *regexp.Regexp) ([]volume, error) {
	owned, err := api{s.cluster, secrets}.search(ctx, filter{Labels: map[string]string{labels.OwnerKey: s.env.Owner()}})
	owned = slices.DeleteFunc(owned, func(v volume) bool { return v.deleted() || !name.MatchString(v.Locator.Name) })
	slices.SortFunc(owned, func(a, b volume) int {
		return cmp.Or(cmp.Compare(a.Locator.Name, b.Locator.Name), a.Ctime.Compare(b.Ctime))
	})
	return slices.CompactFunc(owned, func(a, b volume) bool { return a.Locator.Name == b.Locator.Name }), err
}

func (v volume) describe(handle string) backends.Volume {
	described := backends.Volume{Handle: handle, Size: v.Spec.Size, Problems: v.problems()}
	switch source := v.Locator.Labels[sourceLabel]; {
	case strings.HasPrefix(source, importedFrom):
		described.Origin = &backends.Origin{Import: strings.TrimPrefix(source, importedFrom)}
	case snapshotName.MatchString(source):
		described.Origin = &backends.Origin{Snapshot: source}
	case v.Locator.Labels[labels.FormatKey] == labels.FormatVersion:
		described.Origin = &backends.Origin{Volume: source}
	}
	return described
}

func (s *store) Ownership(ctx context.Context, ref backends.Ref) (backends.Ownership, error) {
	v, err := api{s.cluster, ref.Secrets}.find(ctx, ref.Handle)
	ownership := labels.Ownership(v.Locator.Labels)
	ownership.Created, ownership.Alias, ownership.User = v.Ctime, v.ID, v.AttachedOn
	return ownership, err
}

func (v volume) problems() []backends.Problem {
	switch v.Status {
	case "VOLUME_STATUS_DEGRADED":
		return []backends.Problem{{
			Severity: backends.Degraded, Reason: "ReplicaDown",
			Message: cmp.Or(v.Error, "a replica is down or catching up"),
		}}
	case "VOLUME_STATUS_DOWN", "VOLUME_STATUS_NOT_PRESENT":
		return []backends.Problem{{
			Severity: backends.Inaccessible, Reason: "VolumeDown",
			Message: cmp.Or(v.Error, "no replica is up to date and reachable"),
		}}
	}
	return nil
}

func (s *store) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	a, c := api{s.cluster, req.Secrets}, readClass(req.Params)
	wanted, err := c.specFor(req.Size, req.Access)
	if err != nil {
		return backends.Volume{}, err
	}
	if isScratch(req.Handle) { // a shared volume's device may be on another node than the one that attaches it
		wanted.Shared, wanted.SharedV4 = false, false
	}
	own := s.labels(c, req.Claim, sourceHandle(req.Origin), req.Origin != backends.Origin{})
	v, err := a.ensure(ctx, req.Handle, func() error { return a.begin(ctx, req, wanted, own) })
	if err != nil || v.Locator.Labels[unfinishedLabel] != "true" ||
		v.Locator.Labels[sourceLabel] != sourceHandle(req.Origin) {
		return v.describe(req.Handle), err
	}
	if err := a.finishClone(ctx, v, wanted); err != nil {
		return backends.Volume{}, err
	}
	return s.Volume(ctx, req.Ref)
}

// labels returns those of a new volume.
func (s *store) labels(c class, claim backends.Claim, source string, unfinished bool) map[string]string {
	maps.Copy(c.labels, labels.New(s.env, claim, map[string]string{
		sourceLabel: source, unfinishedLabel: strconv.FormatBool(unfinished),
	}))
	return c.labels
}

func sourceHandle(origin backends.Origin) string { return cmp.Or(origin.Snapshot, origin.Volume) }

func (a api) begin(ctx context.Context, req backends.CreateRequest, wanted spec, labels map[string]string) error {
	if req.Origin == (backends.Origin{}) {
		return a.call(ctx, http.MethodPost, "/v1/volumes", struct {
			Name   string            `json:"name"`
			Labels map[string]string `json:"labels"`
			Spec   spec              `json:"spec"`
		}{req.Handle, labels, wanted}, nil)
	}
	find := a.findVolume
	if req.Origin.Snapshot != "" {
		find = a.findSnapshot
	}
	source, err := find(ctx, sourceHandle(req.Origin))
	if err != nil {
		return err
	}
	if !source.Spec.formatted() && !req.Access.Block {
		return fault.Invalid.Errorf("the source is a raw block volume, so its copy needs volumeMode: Block")
	}
	return a.clone(ctx, source, req.Handle, labels)
}

func (a api) clone(ctx context.Context, source volume, name string, labels map[string]string) error {
	return a.call(ctx, http.MethodPost, "/v1/volumes/clone", struct {
		Name   string            `json:"name"`
		Parent string            `json:"parent_id"`
		Labels map[string]string `json:"additional_labels"`
	}{name, source.ID, labels}, nil)
}

// changeTo returns what gives the volume the wanted size and sharing.
func (v volume) changeTo(wanted spec) (c change) {
	if wanted.Size > v.Spec.Size {
		c.Size = wanted.Size
	}
	if wanted.shared() != v.Spec.shared() {
		c.Shared, c.SharedV4 = changed(v.Spec.Shared, wanted.Shared), changed(v.Spec.SharedV4, wanted.SharedV4)
	}
	return c
}

// finishClone gives a clone, which starts with its source's spec, its own size and sharing. It removes a clone that
// Portworx refuses to change.
func (a api) finishClone(ctx context.Context, v volume, wanted spec) error {
	err := a.update(ctx, v, v.changeTo(wanted), map[string]string{unfinishedLabel: "false"})
	if err == nil || fault.Transient(err) {
		return err
	}
	// Portworx may have refused because another controller has just made the same change.
	switch now, lookErr := a.find(ctx, v.ID); {
	case lookErr != nil:
		return fault.Unavailable.Errorf("%w; and then: %w", err, lookErr)
	case now.Locator.Labels[unfinishedLabel] != "true":
		return nil
	}
	if err := a.remove(ctx, v); err != nil {
		klog.FromContext(ctx).Error(err, "Could not remove an unfinished clone", "volume", v.Locator.Name)
	}
	return err
}

func changed(from, to bool) *bool {
	if from == to {
		return nil
	}
	return &to
}

func (s *store) Delete(ctx context.Context, ref backends.Ref) error {
	a := api{s.cluster, ref.Secrets}
	v, err := a.findVolume(ctx, ref.Handle)
	if err != nil {
		return err
	} else if isScratch(v.Locator.Name) {
		return a.discard(ctx, v)
	}
	return a.remove(ctx, v)
}

// Expand compares sizes itself, since the SDK would shrink a volume if asked.
func (s *store) Expand(ctx context.Context, ref backends.Ref, size int64) (int64, error) {
	a := api{s.cluster, ref.Secrets}
	v, err := a.findVolume(ctx, ref.Handle)
	if err != nil || v.Spec.Size >= size {
		return v.Spec.Size, err
	}
	if err := a.update(ctx, v, change{Size: size}, nil); err != nil {
		return 0, err
	}
	if v, err = a.find(ctx, v.ID); err == nil && v.Spec.Size < size {
		err = fault.Unavailable.Errorf("Portworx agreed to grow the volume, which still has %d bytes", v.Spec.Size)
	}
	return v.Spec.Size, err
}

func (s *store) Available(ctx context.Context, p *params.Set, secrets backends.Secrets) (int64, error) {
	nodes, err := api{s.cluster, secrets}.nodes(ctx)
	if err != nil {
		return 0, err
	}
	var free, storageNodes int64
	for _, n := range nodes {
		if n.Status != statusOK || len(n.Pools) == 0 {
			continue
		}
		storageNodes++
		for _, pool := range n.Pools {
			free += max(0, pool.TotalSize-pool.Used)
		}
	}
	if replicas := readClass(p).spec.Replicas; storageNodes >= replicas {
		return free / replicas, nil
	}
	return 0, nil
}
