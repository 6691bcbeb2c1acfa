package tree

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// Xattr is an extended attribute. ACLs are among them.
type Xattr struct {
	Name  []byte `json:"name"`
	Value []byte `json:"value"`
}

// XattrMax is the kernel's limit on a list of extended attributes, and on one value.
const XattrMax = 64 << 10

// listXattrs goes through /proc only for a pinned file, since that lookup takes longer than the listing itself.
func listXattrs(file *os.File, list []byte) (int, error) {
	if size, err := unix.Flistxattr(int(file.Fd()), list); !errors.Is(err, unix.EBADF) {
		return size, err
	}
	return unix.Listxattr(pathOf(file), list)
}

func xattrNames(file *os.File) ([]string, error) {
	var list []byte
	size, err := listXattrs(file, nil) // far cheaper than with a buffer, and most files have none
	if err == nil && size > 0 {
		list = make([]byte, size)
		if size, err = listXattrs(file, list); errors.Is(err, unix.ERANGE) { // the list has grown
			list = make([]byte, XattrMax)
			size, err = listXattrs(file, list)
		}
	}
	switch {
	case errors.Is(err, unix.ENOTSUP):
		return nil, nil
	case errors.Is(err, unix.E2BIG):
		return nil, fault.Precondition.Errorf("%q has more extended attributes than Linux can list; remove some",
			file.Name())
	case err != nil:
		return nil, failed("list the attributes of", file.Name(), err)
	}
	return slices.DeleteFunc(strings.Split(string(list[:size]), "\x00"), func(name string) bool {
		return name == "" || slices.Contains(neverCopied, name)
	}), nil
}

func readXattrs(file *os.File, buffer []byte) (xattrs []Xattr, err error) {
	names, err := xattrNames(file)
	for _, name := range names {
		switch n, err := unix.Getxattr(pathOf(file), name, buffer); {
		case err == nil:
			xattrs = append(xattrs, Xattr{[]byte(name), bytes.Clone(buffer[:n])})
		case !errors.Is(err, unix.ENODATA) && !errors.Is(err, unix.ENOTSUP): // some are listed but have no value
			return nil, fmt.Errorf("read %q of %s: %w", name, file.Name(), err)
		}
	}
	return xattrs, err
}

// RemoveOtherXattrs removes the extended attributes that a file has and the entry lacks, such as an inherited ACL.
// It leaves those that the node or the filesystem adds to every file.
func (e Entry) RemoveOtherXattrs(file *os.File) error {
	names, err := xattrNames(file)
	for _, name := range names {
		wanted := slices.ContainsFunc(e.Xattrs, func(x Xattr) bool { return string(x.Name) == name })
		if !wanted && name != nfsACL && !slices.Contains(incidental, name) {
			err = errors.Join(err, os.NewSyscallError("remove "+name, unix.Removexattr(pathOf(file), name)))
		}
	}
	return err
}

// SetAttribute gives an extended attribute to everything in the tree, except to what is mounted in it.
// The root gets the attribute last, so a root that has it shows that there is nothing to do.
func (d Dir) SetAttribute(ctx context.Context, attribute string, value []byte) error {
	have := make([]byte, len(value))
	if n, err := unix.Fgetxattr(d.Fd(), attribute, have); err == nil && bytes.Equal(have[:n], value) {
		return nil
	}
	label := func(parent Dir, name string) error {
		return IgnoreMissing(failed("label", name, unix.Lsetxattr(procPath(parent.Fd())+"/"+name, attribute, value, 0)))
	}
	return d.walk(ctx, ".", visitor{leave: label, concurrent: true, enter: func(parent Dir, name string) (bool, error) {
		dir, err := parent.Open(name, unix.O_PATH|unix.O_DIRECTORY)
		switch {
		case err == nil:
			return true, dir.Close()
		case errors.Is(err, unix.EXDEV):
			return false, nil
		}
		return false, label(parent, name)
	}})
}
