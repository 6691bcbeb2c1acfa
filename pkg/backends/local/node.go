package local

import (
	"context"
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/internal/linux/writelog"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/internal/pathstore"
)

// connection is the note of an image volume. It finds the device even when the image is gone.
type connection struct {
	Device string `json:"device"`
	Label  string `json:"label"`
}

func (c connection) owns(status loop.Status) bool { return status.Label == c.Label }

func (s store) label(handle string) string {
	return "hawser:image:" + s.Env.Digest(filepath.Join(s.disk.path, handle))
}

func (s store) Connect(ctx context.Context, req backends.ConnectRequest) (backends.Source, error) {
	e, err := s.Find(ctx, req.Handle)
	if err == nil {
		err = e.Usable()
	}
	if err != nil {
		return backends.Source{}, err
	}
	path := filepath.Join(s.disk.path, e.Path)
	if e.Layout == pathstore.Directory {
		return directory(path, req.Access)
	}
	if device, status, err := attached(backends.Link{Note: req.Note}); err == nil && device != "" &&
		status.Inode != e.Inode {
		return backends.Source{}, fault.Precondition.Errorf("%s", replaced(device))
	}
	options := loop.Options{ReadOnly: req.Access.ReadOnly, SectorSize: e.SectorSize, Label: s.label(req.Handle)}
	var device string
	err = writelog.Across(path, func() (err error) {
		device, err = attach(path, options)
		return err
	})
	if err != nil {
		return backends.Source{}, err
	}
	// The note is saved last, so that attaching need not wait for the disk. Until then, the image leads to the device.
	return backends.Source{Device: device, Image: path}, req.Note.Save(connection{device, options.Label})
}

func directory(path string, access backends.Access) (backends.Source, error) {
	if access.Block {
		return backends.Source{}, fault.Invalid.Errorf("%s is a directory, which cannot be a raw block volume", path)
	}
	return backends.Source{Directory: path}, nil
}

// attach adopts the image's loop device if it has one, since two devices on one image would corrupt it.
func attach(image string, options loop.Options) (string, error) {
	devices, err := loopsOf(image)
	if err != nil {
		return "", err
	}
	if len(devices) == 0 {
		return loop.Attach(image, options)
	}
	for _, device := range devices {
		status, err := loop.Stat(device)
		if err != nil {
			return "", err
		}
		if status.Label != options.Label || status.ReadOnly != options.ReadOnly {
			return "", fault.InUse.Errorf("%s is attached to %s for another use; detach it first", image, device)
		}
	}
	return devices[0], loop.Refresh(devices[0])
}

func (s store) Disconnect(ctx context.Context, link backends.Link) error {
	return writelog.Across(filepath.Join(s.disk.path, link.Handle), func() error { return s.detach(ctx, link) })
}

func (s store) detach(ctx context.Context, link backends.Link) error {
	var c connection
	if err := link.Note.Load(&c); err != nil {
		return err
	}
	if c.Device != "" {
		ours := func(status loop.Status) bool { return c.owns(status) || status.FailedFile == link.Handle }
		if err := loop.Detach(ctx, c.Device, ours); err != nil {
			return err
		}
	}
	// A Connect that was killed may have attached a device that the note lacks. A missing image has no device.
	e, err := s.Find(ctx, link.Handle)
	if err != nil || e.Layout != pathstore.Image {
		return nil // teardown must not depend on the store
	}
	devices, err := loopsOf(filepath.Join(s.disk.path, e.Path))
	for _, device := range devices {
		err = errors.Join(err, loop.Detach(ctx, device, connection{Label: s.label(link.Handle)}.owns))
	}
	return err
}

// attached returns the status of the device in a volume's note. The device is empty if the volume is a directory.
func attached(link backends.Link) (device string, status loop.Status, err error) {
	var c connection
	if err := link.Note.Load(&c); err != nil || c.Device == "" {
		return "", status, err
	}
	status, err = loop.Stat(c.Device)
	if errors.Is(err, fault.NotFound) || err == nil && !c.owns(status) {
		err = fault.Precondition.Errorf("%s no longer holds the volume; stage it again", c.Device)
	}
	return c.Device, status, err
}

func (store) Rescan(_ context.Context, link backends.Link, _ int64) error {
	device, _, err := attached(link)
	if err != nil || device == "" {
		return err
	}
	return loop.Refresh(device)
}

func (s store) CheckHealth(ctx context.Context, link backends.Link) []backends.Problem {
	e, err := s.Find(ctx, link.Handle)
	if err != nil {
		return []backends.Problem{{Severity: backends.Inaccessible, Reason: "VolumeNotInStore", Message: err.Error()}}
	}
	if e.Lost != nil {
		return []backends.Problem{*e.Lost}
	}
	device, status, err := attached(link)
	switch {
	case err != nil:
		return []backends.Problem{{Severity: backends.Inaccessible, Reason: "DeviceMissing", Message: err.Error()}}
	case device != "" && status.Inode != e.Inode:
		return []backends.Problem{
			{Severity: backends.DataLoss, Reason: "BackingFileReplaced", Message: replaced(device)},
		}
	}
	var fs unix.Statfs_t
	if unix.Statfs(s.disk.path, &fs) == nil && int64(fs.Bavail)*fs.Frsize < fullBelow {
		message := "the disk under " + s.disk.path + " is full, so writes to new blocks fail; make room there"
		return []backends.Problem{{Severity: backends.Degraded, Reason: "PoolFull", Message: message}}
	}
	if device != "" && !status.DirectIO {
		return checkSectors(filepath.Join(s.disk.path, e.Path), e.SectorSize)
	}
	return nil
}

// fullBelow is more than a filesystem has left when it begins to refuse writes.
const fullBelow = 1 << 20

func replaced(device string) string {
	return "the image was replaced, and writes to " + device + " go to the old file; " +
		"copy what you need from the volume, then stop its pods to use the new image"
}

func (s store) Locate(ctx context.Context, handle string) (string, error) {
	e, err := s.Find(ctx, handle)
	if err != nil || e.Layout != pathstore.Image {
		return "", err
	}
	devices, err := loopsOf(filepath.Join(s.disk.path, e.Path))
	if len(devices) == 0 {
		return "", err
	}
	return devices[0], nil
}
