package mounter

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/command"
)

const (
	// edgeBytes at each end of a device must be zero for it to be blank.
	edgeBytes = 1 << 20
	pageBytes = 4096
	// superblockEnd is where the primary superblocks of ext4 and xfs, and the LUKS magic, have all ended.
	superblockEnd = 2048
	// xfsInProgress is the offset of sb_inprogress, which mkfs.xfs clears last.
	xfsInProgress = 126
	blkidNothing  = 2
)

// contents is what a device holds.
type contents struct {
	// signature is blkid's name for it, or empty.
	signature string
	// vacant means that the device is blank, or holds only a first format that was cut short.
	vacant bool
	marked bool
	// remnant is what lies further in, on a device whose ends are blank.
	remnant string
}

func (c contents) String() string {
	return cmp.Or(c.signature, c.remnant, "data with no known signature")
}

// probe reads the device itself, since blkid cannot tell a blank device from an unreadable one.
func (d *disk) probe(ctx context.Context, image string) (contents, error) {
	// blkid reads cached pages, which may date from before another node wrote to the device.
	if err := unix.IoctlSetInt(int(d.file.Fd()), unix.BLKFLSBUF, 0); err != nil {
		return contents{}, fmt.Errorf("drop the cache of %s: %w", d.path, err)
	}
	head, err := d.read(0, pageBytes)
	if err != nil {
		return contents{}, err
	}
	var found contents
	if found.marked, err = d.formatMark().present(); err != nil {
		return contents{}, err
	}
	if found.signature, err = signature(ctx, d.path); err != nil {
		return contents{}, err
	}
	switch {
	case found.marked && bytes.HasPrefix(head, []byte("XFSB")):
		found.vacant = head[xfsInProgress] != 0
	case found.signature != "" || !zeros(head[:superblockEnd]):
	case found.marked: // mke2fs and cryptsetup write their primary header last
		found.vacant = true
	default:
		if found.vacant, err = d.blankEnds(); found.vacant {
			found.remnant, err = d.remnant(ctx, image)
			found.vacant = found.remnant == "" && err == nil
		}
	}
	return found, err
}

func (d *disk) blankEnds() (bool, error) {
	for _, offset := range []int64{0, d.size - edgeBytes} {
		if edge, err := d.read(offset, edgeBytes); err != nil || !zeros(edge) {
			return false, err
		}
	}
	return true, nil
}

func zeros(data []byte) bool { return bytes.Count(data, []byte{0}) == len(data) }

// signature asks blkid to read the device, bypassing its cache and udev's database.
func signature(ctx context.Context, device string) (string, error) {
	out, err := command.Run(ctx, "blkid", "-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export", device)
	if command.ExitCode(err) == blkidNothing {
		return "", nil
	} else if err != nil {
		return "", fmt.Errorf("cannot tell what %s holds, so it was left untouched: %w", device, err)
	}
	found := ""
	for line := range strings.Lines(string(out)) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "PTTYPE":
			return "a " + value + " partition table", nil
		case "TYPE":
			found = value
		}
	}
	return found, nil
}

// PrepareRaw readies a device for raw use. Its user's bytes must never pass for a format that was cut short.
func PrepareRaw(device string) error {
	if id, err := IdentifyDevice(device); err != nil || id.Size() < 2*edgeBytes {
		return err
	}
	d, err := openDisk(device)
	if err != nil {
		return err
	}
	defer d.close()
	return d.formatMark().drop()
}
