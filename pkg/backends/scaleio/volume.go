package scaleio

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const removalWait = time.Minute

var errOtherSource = fault.Exists.Errorf("the volume already exists, made from another source")

func (s *store) Volume(ctx context.Context, ref backends.Ref) (backends.Volume, error) {
	a := s.gateway.as(ref.Secrets)
	v, err := a.findVolume(ctx, ref.Handle)
	if err != nil {
		return backends.Volume{}, err
	}
	var hosts []host
	if len(v.MappedSdcInfo) > 0 {
		hosts, err = a.hosts(ctx)
	}
	return v.describe(hosts), err
}

func (s *store) Volumes(ctx context.Context, secrets backends.Secrets) ([]backends.Volume, error) {
	a := s.gateway.as(secrets)
	all, err := a.volumes(ctx)
	if err != nil {
		return nil, err
	}
	hosts, err := a.hosts(ctx)
	if err != nil {
		return nil, err
	}
	var ours []backends.Volume
	owner := s.owner() + "-"
	for _, v := range all {
		if strings.HasPrefix(v.Name, "hv"+owner) || strings.HasPrefix(v.Name, "he"+owner) {
			ours = append(ours, v.describe(hosts))
		}
	}
	return ours, nil
}

// Ownership reports no claim, since the array keeps only a name.
func (s *store) Ownership(ctx context.Context, ref backends.Ref) (backends.Ownership, error) {
	v, err := s.gateway.as(ref.Secrets).findByName(ctx, ref.Handle)
	return backends.Ownership{
		Created: time.Unix(v.CreationTime, 0), Alias: v.ID, User: describeMappings(v.MappedSdcInfo),
	}, err
}

// describe gives no origin for a copy, whose ancestor on the array changes when its source is deleted.
func (v volume) describe(hosts []host) backends.Volume {
	described := backends.Volume{Handle: v.Name, Size: v.size(), Format: formatOf(v.Name)}
	if !v.copied() {
		described.Origin = &backends.Origin{}
	}
	disconnected := slices.DeleteFunc(slices.Clone(v.MappedSdcInfo), func(m mapping) bool {
		return !hostByID(hosts, m.SdcID).disconnected()
	})
	if len(disconnected) > 0 {
		described.Problems = []backends.Problem{{
			Severity: backends.Degraded, Reason: "SDCDisconnected", Message: "the array has lost touch with " +
				describeMappings(disconnected),
		}}
	}
	return described
}

func (s *store) Create(ctx context.Context, req backends.CreateRequest) (backends.Volume, error) {
	create := s.createCopy
	if req.Origin == (backends.Origin{}) {
		create = s.createEmpty
	}
	if err := create(ctx, s.gateway.as(req.Secrets), req); err != nil {
		return backends.Volume{}, err
	}
	made, err := s.Volume(ctx, req.Ref)
	if err == nil && req.Origin == (backends.Origin{}) && strings.HasPrefix(req.Handle, s.ScratchPrefix()) {
		var pool object
		pool, err = s.gateway.as(req.Secrets).findPool(ctx, s.domain, s.pool)
		made.Zeroed = pool.ZeroPaddingEnabled
	}
	return made, err
}

func (s *store) createEmpty(ctx context.Context, a api, req backends.CreateRequest) error {
	switch v, err := a.findVolume(ctx, req.Handle); {
	case v.copied():
		return errOtherSource
	case !errors.Is(err, fault.NotFound):
		return err
	}
	pool, err := a.findPool(ctx, s.domain, s.pool)
	if err != nil {
		return err
	}
	mode := s.readClass(req.Params).mode
	switch {
	case pool.ZeroPaddingEnabled:
	case !s.allowUnpadded:
		return fault.Precondition.Errorf("the pool %q has no zero padding, so new volumes there can show old data; "+
			"use a padded pool, or set the store's allowUnpaddedPool", s.pool)
	case mode == thick && !req.Access.Block:
		return fault.Precondition.Errorf("a thick volume in the pool %q, which has no zero padding, "+
			"starts full of old data and would never be formatted; use storageMode %s", s.pool, thin)
	}
	return a.createVolume(ctx, req.Handle, pool.ID, mode, req.Size)
}

// createCopy takes two steps, since a copy starts at its source's size. A copy of that size counts as unfinished.
func (s *store) createCopy(ctx context.Context, a api, req backends.CreateRequest) error {
	source, err := a.findOrigin(ctx, req.Origin)
	if errors.Is(err, fault.NotFound) { // an earlier try may have finished before the source was deleted
		_, err = a.findVolume(ctx, req.Handle)
		return err
	}
	if err != nil {
		return err
	}
	v, err := a.findVolume(ctx, req.Handle)
	if errors.Is(err, fault.NotFound) {
		err = req.PauseOrigin(func() error { return a.snapshotVolumes(ctx, true, snapshotDef{source.ID, req.Handle}) })
		if err == nil {
			v, err = a.findVolume(ctx, req.Handle)
		}
	}
	switch {
	case err != nil:
		return err
	case v.AncestorVolumeID != source.ID:
		return errOtherSource
	case v.size() > source.size(), v.size() >= req.Size:
		return nil
	}
	err = a.setSize(ctx, v, req.Size)
	if !errors.Is(err, fault.NoSpace) && !errors.Is(err, fault.OutOfRange) {
		return err
	}
	// The array also refuses the size that another controller has just given the copy.
	switch now, lookErr := a.findByID(ctx, v.ID); {
	case lookErr != nil:
		return fault.Unavailable.Errorf("%w; and then: %w", err, lookErr)
	case now.size() >= req.Size:
		return nil
	case len(now.MappedSdcInfo) == 0:
		logUndo(ctx, v, a.removeVolume(ctx, v))
	}
	return err
}

func (a api) findOrigin(ctx context.Context, origin backends.Origin) (volume, error) {
	if origin.Snapshot != "" {
		return a.findSnapshot(ctx, origin.Snapshot)
	}
	return a.findVolume(ctx, origin.Volume)
}

func (s *store) Delete(ctx context.Context, ref backends.Ref) error {
	a := s.gateway.as(ref.Secrets)
	v, err := a.findVolume(ctx, ref.Handle)
	if err != nil {
		return err
	}
	if len(v.MappedSdcInfo) == 0 {
		if err := statefile.Remove(s.limitsFile(v)); err != nil {
			return err
		}
	}
	return a.remove(ctx, v)
}

// remove returns once the volume or snapshot is gone, which may be some time after the array has agreed.
func (a api) remove(ctx context.Context, v volume) error {
	if len(v.MappedSdcInfo) > 0 {
		return fault.InUse.Errorf("%s is mapped to %s", v.Name, describeMappings(v.MappedSdcInfo))
	}
	if err := unlessGoing(a.removeVolume(ctx, v)); err != nil {
		return err
	}
	return poll.Until(ctx, removalWait, "the array to finish removing "+v.Name, func() (bool, error) {
		_, err := a.findByID(ctx, v.ID)
		return errors.Is(err, fault.NotFound), unlessGoing(err)
	})
}

func (s *store) Expand(ctx context.Context, ref backends.Ref, size int64) (int64, error) {
	a := s.gateway.as(ref.Secrets)
	v, err := a.findVolume(ctx, ref.Handle)
	if err != nil || v.size() >= size {
		return v.size(), err
	}
	if err := a.setSize(ctx, v, size); err != nil {
		return 0, err
	}
	v, err = a.findByID(ctx, v.ID)
	return v.size(), err
}

// poolRoom is in KiB.
type poolRoom struct {
	Size  int64  `json:"maxCapacityInKb"`
	Thick int64  `json:"capacityAvailableForVolumeAllocationInKb"`
	Thin  *int64 `json:"volumeAllocationLimitInKb"`
}

func (s *store) room(ctx context.Context, secrets backends.Secrets) (room poolRoom, _ error) {
	a := s.gateway.as(secrets)
	pool, err := a.findPool(ctx, s.domain, s.pool)
	if err == nil {
		err = a.get(ctx, instance("StoragePool", pool.ID)+"/relationships/Statistics", &room)
	}
	return room, err
}

func (s *store) Available(ctx context.Context, p *params.Set, secrets backends.Secrets) (int64, error) {
	free, err := s.room(ctx, secrets)
	if s.readClass(p).mode == thin && free.Thin != nil {
		return *free.Thin * kib, err
	}
	return free.Thick * kib, err
}
