package mounter

import (
	"bytes"
	"context"
	"time"

	"github.com/hawser-csi/hawser/internal/command"
	"github.com/hawser-csi/hawser/internal/fault"
)

const (
	fsckLimit = 6 * time.Hour
	// fsckRepaired is the highest exit status of e2fsck that leaves a sound filesystem.
	fsckRepaired = 3
	// wholeBlocks makes e2fsprogs write a superblock in one piece. By default it writes the fields
	// that changed one by one, and a kill between two leaves a checksum that nothing accepts.
	wholeBlocks = "UNIX_IO_FORCE_BOUNCE=1"
)

// growthMark is in a device's last page, past the end of a filesystem that was just found sound, while that is being grown.
var growthMark = bytes.Repeat([]byte("hawser v1: growth has begun.  \n\x00"), pageBytes/32)

func (d *disk) lastPage() int64 { return d.size&^(pageBytes-1) - pageBytes }

// readyExt4 repairs what is safe to repair on an unmounted ext4. xfs checks itself as it mounts.
// A driver that may not grow a mounted ext4 grows it now; others leave that to Grow, which is journalled.
func (d *disk) readyExt4(ctx context.Context) error {
	if err := d.mendGrowth(ctx); err != nil {
		return err
	}
	if err := d.fsck(ctx, "-p"); err != nil {
		return err
	}
	super, err := d.readExt4()
	if err != nil || CanGrowMountedExt4() || !super.fallsShort(d.size) {
		return err
	}
	return d.growUnmounted(ctx)
}

func (d *disk) growUnmounted(ctx context.Context) error {
	if err := d.fsck(ctx, "-fp"); err != nil {
		return err
	}
	if err := d.write(d.lastPage(), growthMark); err != nil {
		return err
	}
	resize := command.Command{Name: "resize2fs", Args: []string{d.path}, Env: []string{wholeBlocks}, Limit: fsckLimit, OutliveDriver: true}
	if _, err := resize.Run(context.WithoutCancel(ctx)); err != nil {
		return err
	}
	return d.dropGrowthMark()
}

// mendGrowth makes the repair that resize2fs prescribes for a run that was cut short, and that e2fsck -p declines.
func (d *disk) mendGrowth(ctx context.Context) error {
	if begun, err := d.growthBegun(); err != nil || !begun {
		return err
	}
	if err := d.fsck(ctx, "-fy"); err != nil {
		return err
	}
	return d.dropGrowthMark()
}

func (d *disk) growthBegun() (bool, error) {
	page, err := d.read(d.lastPage(), pageBytes)
	return bytes.Equal(page, growthMark), err
}

// dropGrowthMark leaves the page alone if the filesystem has taken it.
func (d *disk) dropGrowthMark() error {
	if begun, err := d.growthBegun(); err != nil || !begun {
		return err
	}
	return d.write(d.lastPage(), make([]byte, pageBytes))
}

func (d *disk) fsck(ctx context.Context, flags string) error {
	fsck := command.Command{Name: "e2fsck", Args: []string{flags, d.path}, Env: []string{wholeBlocks}, Limit: fsckLimit}
	switch _, err := fsck.Run(ctx); {
	case command.ExitCode(err) > fsckRepaired:
		return fault.Precondition.Errorf("the filesystem needs a repair by hand; take a snapshot, then run e2fsck on it: %w", err)
	case command.ExitCode(err) < 0:
		return err
	}
	return nil
}
