package mounter

import (
	"errors"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

const ioctlTrim = 0xc0185879 // FITRIM

// Trim discards the unused blocks in a range of the filesystem mounted at path. It cannot be interrupted.
// It is a fault.Unsupported if the device takes no discards, and a fault.OutOfRange past the filesystem's end.
func Trim(path string, offset, length int64) error {
	span := struct{ start, length, minLength uint64 }{uint64(offset), uint64(length), 0}
	err := onMount("trim", path, func(fd int) error {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), ioctlTrim, uintptr(unsafe.Pointer(&span)))
		if errno != 0 {
			return errno
		}
		return nil
	})
	switch {
	case errors.Is(err, unix.EOPNOTSUPP):
		return fault.Unsupported.Errorf("its device takes no discards: %w", err)
	case errors.Is(err, unix.EINVAL) && offset > 0:
		return fault.OutOfRange.Errorf("%w", err)
	}
	return err
}
