// Package sysfs reads and writes the kernel's attributes of devices, which may go at any moment.
package sysfs

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// sectorBytes is the unit of a block device's size, whatever its own sectors are.
const sectorBytes = 512

// Read returns the text of an attribute, or nothing if its device has gone.
func Read(elements ...string) string {
	text, _ := os.ReadFile(filepath.Join(elements...))
	return strings.TrimSpace(string(text))
}

// Int is Read for a number.
func Int(elements ...string) int64 {
	value, _ := strconv.ParseInt(Read(elements...), 10, 64)
	return value
}

// Size returns the bytes of the block device that has this directory.
func Size(dir string) int64 { return Int(dir, "size") * sectorBytes }

// Write gives text to an attribute in one piece.
func Write(file, text string) error {
	attribute, err := os.OpenFile(file, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	start := time.Now()
	_, err = attribute.WriteString(text)
	klog.V(4).InfoS("Wrote to the kernel", "name", filepath.Base(file), "took", time.Since(start)) // text may hold a key
	return errors.Join(err, attribute.Close())
}

// MakeNode makes the node of a block device that /dev lacks.
// Where /dev is a tmpfs, as in kind and k3d, nothing else does.
func MakeNode(path string) error {
	if _, err := os.Lstat(path); !errors.Is(err, os.ErrNotExist) || filepath.Dir(path) != "/dev" {
		return nil
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(Read("/sys/class/block", filepath.Base(path), "dev"), "%d:%d", &major, &minor); err != nil {
		return nil // the kernel has no such device, as opening it will show
	}
	if err := unix.Mknod(path, unix.S_IFBLK|0o660, int(unix.Mkdev(major, minor))); err != nil &&
		!errors.Is(err, os.ErrExist) {
		return &os.PathError{Op: "mknod", Path: path, Err: err}
	}
	return nil
}
