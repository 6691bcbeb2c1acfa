package iscsi

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// targetd keeps neither a copy's parent nor its time, so a snapshot is named <handle>-<Unix time in base 36>-<volume>.
var snapshotName = regexp.MustCompile(`^(` + snapshotPrefix + `[a-z2-7]{30})-([0-9a-z]{1,8})-(.+)$`)

const (
	timeBase = 36
	// maxSourceName keeps a snapshot's name, with its volume group's, within LVM's 127 bytes.
	maxSourceName = 56
)

func formatSnapshot(s backends.Snapshot) string {
	return s.Handle + "-" + strconv.FormatInt(s.Created.Unix(), timeBase) + "-" + s.Volume
}

func parseSnapshot(name string) (backends.Snapshot, bool) {
	parts := snapshotName.FindStringSubmatch(name)
	if parts == nil {
		return backends.Snapshot{}, false
	}
	seconds, err := strconv.ParseInt(parts[2], timeBase, 64)
	return backends.Snapshot{Handle: parts[1], Created: time.Unix(seconds, 0), Volume: parts[3]}, err == nil
}

func (v volumeInfo) asSnapshot() backends.Snapshot {
	snapshot, _ := parseSnapshot(v.Name)
	snapshot.Size, snapshot.Format = v.Size, formatOf(snapshot.Volume)
	return snapshot
}

func (v volumeInfo) isSnapshot(handle string) bool {
	return handle != "" && v.asSnapshot().Handle == handle
}

func (s targetdStore) SnapshotHandle(name string) string {
	return snapshotPrefix + s.clusterTag() + s.env.Digest(name)
}

func (s targetdStore) Snapshot(ctx context.Context, ref backends.Ref) (backends.Snapshot, error) {
	v, err := s.api(ref.Secrets).find(ctx, func(v volumeInfo) bool { return v.isSnapshot(ref.Handle) })
	return v.asSnapshot(), err
}

func (s targetdStore) Snapshots(ctx context.Context, secrets backends.Secrets) ([]backends.Snapshot, error) {
	all, err := s.api(secrets).volumes(ctx)
	var ours []backends.Snapshot
	for _, v := range all {
		if snapshot := v.asSnapshot(); strings.HasPrefix(snapshot.Handle, snapshotPrefix+s.clusterTag()) {
			ours = append(ours, snapshot)
		}
	}
	return slices.CompactFunc(ours, func(a, b backends.Snapshot) bool { return a.Handle == b.Handle }), err
}

func (s targetdStore) CreateSnapshot(ctx context.Context, req backends.SnapshotRequest) (backends.Snapshot, error) {
	if existing, err := s.Snapshot(ctx, req.Ref); !errors.Is(err, fault.NotFound) {
		return existing, err
	}
	a := s.api(req.Secrets)
	source, err := a.volume(ctx, req.Volume)
	if err != nil {
		return backends.Snapshot{}, err
	}
	if len(source.Name) > maxSourceName {
		return backends.Snapshot{},
			fault.Invalid.Errorf("a snapshot's name holds its volume's, which must be at most %d bytes", maxSourceName)
	}
	name := formatSnapshot(backends.Snapshot{Handle: req.Handle, Created: time.Now(), Volume: source.Name})
	if err := req.Writers.Pause(func() error { return a.copy(ctx, source.Name, name) }); err != nil {
		return backends.Snapshot{}, err
	}
	taken, err := s.Snapshot(ctx, req.Ref)
	if _, inSet := req.Writers.(backends.SetWriters); inSet && err == nil && formatSnapshot(taken) != name {
		return backends.Snapshot{}, backends.ErrLateSnapshot
	}
	return taken, err
}

// DeleteSnapshot removes every snapshot with the handle. A retry that overtook its first attempt may have made two.
func (s targetdStore) DeleteSnapshot(ctx context.Context, ref backends.Ref) error {
	a := s.api(ref.Secrets)
	all, err := a.volumes(ctx)
	for _, v := range all {
		if err == nil && v.isSnapshot(ref.Handle) {
			err = a.destroy(ctx, v.Name)
		}
	}
	return err
}
