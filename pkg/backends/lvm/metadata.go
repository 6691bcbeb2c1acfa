package lvm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
)

// A live pool's metadata can be read only through its metadata snapshot, which also keeps the pool from freeing blocks.
// The kernel keeps one at a time, also across a reboot, and does not say whose it is. So the store keeps a marker file
// from before it reserves the snapshot until it has released it.

// noRoot is what the pool's status shows while it has no metadata snapshot.
const noRoot = "-"

func (s *store) markerFile() string { return filepath.Join(s.env.Dir, "metadata-snapshot.v1") }

func (s *store) marked() bool {
	_, err := os.Stat(s.markerFile())
	return err == nil
}

// The mappings below a pool that has an active thin volume.
func (s *store) poolMapping() string     { return s.mapperName(s.pool) + "-tpool" }
func (s *store) metadataMapping() string { return s.mapperName(s.pool) + "_tmeta" }

func askMapper(ctx context.Context, args ...string) ([]string, error) {
	out, err := command.Command{Name: "dmsetup", Args: args, Env: []string{devmapper.NoUdev}}.Run(ctx)
	return strings.Fields(string(out)), err
}

// heldRoot returns the block of the pool's metadata snapshot, or noRoot.
func (s *store) heldRoot(ctx context.Context) (string, error) {
	const rootField = 6 // after the start, length, target, transaction, metadata and data
	status, err := askMapper(ctx, "status", "--noflush", s.poolMapping())
	if err == nil && len(status) <= rootField {
		err = fault.Precondition.Errorf("the thin pool %s has the status %q", s.path(s.pool), strings.Join(status, " "))
	}
	if err != nil {
		return "", err
	}
	return status[rootField], nil
}

// withMetadata gives read the pool's metadata device, while the store has its metadata snapshot.
func (s *store) withMetadata(ctx context.Context, read func(device string) error) error {
	return s.metadataSlot.Do(ctx, func() error {
		lasting := context.WithoutCancel(ctx)
		if err := s.releaseMarked(lasting); err != nil {
			return err
		}
		root, err := s.reserveMetadata(lasting)
		if err != nil {
			return err
		}
		readErr := read(devmapper.Named(s.metadataMapping()).Path())
		switch now, err := s.heldRoot(lasting); {
		case err != nil:
			return err
		case now != root:
			return errors.Join(statefile.Remove(s.markerFile()),
				fault.Busy.Errorf("another program released the thin pool's metadata snapshot while it was being read"))
		}
		return errors.Join(readErr, s.releaseMetadata(lasting))
	})
}

// reserveMetadata leaves the marker after a failure, unless the pool has refused.
func (s *store) reserveMetadata(ctx context.Context) (root string, err error) {
	if root, err = s.heldRoot(ctx); err != nil {
		return "", err
	} else if root != noRoot {
		return "", fault.Busy.Errorf("another program has the metadata snapshot of %s; if none is running, "+
			"run `dmsetup message %s 0 release_metadata_snap`", s.path(s.pool), s.poolMapping())
	}
	if err := statefile.Write(s.markerFile(), nil); err != nil {
		return "", err
	}
	if err := dmsetup(ctx, "message", s.poolMapping(), "0", "reserve_metadata_snap"); command.ExitCode(err) > 0 {
		return "", errors.Join(fault.Busy.Errorf("%w", err), statefile.Remove(s.markerFile()))
	} else if err != nil {
		return "", err
	}
	return s.heldRoot(ctx)
}

func (s *store) releaseMetadata(ctx context.Context) error {
	if err := dmsetup(ctx, "message", s.poolMapping(), "0", "release_metadata_snap"); err != nil {
		return err
	}
	return statefile.Remove(s.markerFile())
}

// releaseMarked releases the snapshot that a kill or a failure has left. It needs the metadataSlot. The marker may be
// older than another program's snapshot, so nothing is released while any program is reading the metadata.
func (s *store) releaseMarked(ctx context.Context) error {
	if !s.marked() || devmapper.Named(s.poolMapping()) == "" { // an inactive pool keeps its snapshot for later
		return nil
	}
	if root, err := s.heldRoot(ctx); err != nil {
		return err
	} else if root == noRoot {
		return statefile.Remove(s.markerFile())
	}
	users, err := askMapper(ctx, "info", "--columns", "--noheadings", "--options", "open", s.metadataMapping())
	if err != nil || !slices.Equal(users, []string{"1"}) { // the pool itself is one
		return err
	}
	return s.releaseMetadata(ctx)
}

// releaseLeftover does not wait for a reader of the metadata, which releases the snapshot itself.
func (s *store) releaseLeftover(ctx context.Context) (err error) {
	if s.marked() {
		waiting, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_ = s.metadataSlot.Do(waiting, func() error { err = s.releaseMarked(ctx); return nil })
	}
	return err
}
