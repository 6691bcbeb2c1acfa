package tree

import (
	"bytes"
	"context"
	"errors"

	"golang.org/x/sys/unix"
)

// SetAttribute gives an extended attribute to everything in the tree, but for what is mounted in it.
// The root gets it last, so a root that has it shows that there is nothing to do.
func (d Dir) SetAttribute(ctx context.Context, attribute string, value []byte) error {
	have := make([]byte, len(value))
	if n, err := unix.Fgetxattr(d.Fd(), attribute, have); err == nil && bytes.Equal(have[:n], value) {
		return nil
	}
	return d.setAttribute(ctx, ".", attribute, value)
}

func (d Dir) setAttribute(ctx context.Context, name, attribute string, value []byte) error {
	err := d.each(ctx, name, func(dir Dir, child string) error { return dir.setAttribute(ctx, child, attribute, value) })
	switch {
	case errors.Is(err, unix.EXDEV):
		return nil
	case err != nil && !errors.Is(err, unix.ENOTDIR) && !errors.Is(err, unix.ELOOP):
		return err
	}
	return IgnoreMissing(failed("label", name, unix.Lsetxattr(procPath(d.Fd())+"/"+name, attribute, value, 0)))
}
