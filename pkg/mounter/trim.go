package mounter

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/ioctl"
	"github.com/hawser-csi/hawser/internal/linux/mountroot"
)

const (
	ioctlTrim = 0xc0185879 // FITRIM
	// trimStep is how much one Trim covers, which bounds how long another call on the volume waits for it.
	trimStep = 1 << 30
)

// TrimStep is the result of one Trim.
type TrimStep struct {
	// Next is where the next range begins.
	Next int64
	// Discarded is the filesystem's own count. Some releases of xfs give the length of the whole range, so the counts of
	// all ranges may add up to more than Free, the filesystem's unused space.
	Discarded, Free int64
}

// Trim discards the unused blocks in one range of the filesystem mounted at path. It cannot be interrupted.
// It is a fault.Unsupported if the device takes no discards, and a fault.OutOfRange past the filesystem's end.
func Trim(path string, offset int64) (step TrimStep, err error) {
	err = mountroot.Do("trim", path, func(fd int) error {
		length := trimStepOn(fd)
		span := struct{ start, length, minLength uint64 }{uint64(offset), uint64(length), 0}
		if err := ioctl.Call(fd, ioctlTrim, &span); err != nil {
			return err
		}
		var usage unix.Statfs_t
		err := unix.Fstatfs(fd, &usage)
		step = TrimStep{Next: offset + length, Discarded: int64(span.length), Free: int64(usage.Bfree) * usage.Frsize}
		return err
	})
	switch {
	case errors.Is(err, unix.EOPNOTSUPP):
		return step, fault.Unsupported.Errorf("the volume's device takes no discards: %w", err)
	case errors.Is(err, unix.EINVAL) && offset > 0:
		return step, fault.OutOfRange.Errorf("%w", err)
	}
	return step, err
}

// trimStepOn rounds the step to whole xfs allocation groups before Linux 6.10, which walks a whole group for any part.
func trimStepOn(root int) int64 {
	var kernel unix.Utsname
	var major, minor int
	_ = unix.Uname(&kernel)
	_, _ = fmt.Sscanf(unix.ByteSliceToString(kernel.Release[:]), "%d.%d", &major, &minor)
	geometry, notXFS := readXFSGeometry(root)
	if notXFS != nil || major > 6 || major == 6 && minor >= 10 {
		return trimStep
	}
	group := int64(geometry.BlockSize) * int64(geometry.GroupBlocks)
	return max(1, trimStep/group) * group
}
