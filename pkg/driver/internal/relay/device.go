package relay

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
)

// windowBytes is the unit of a device's reads and writes.
const windowBytes = 1 << 20

// device is a scratch volume on this node. Its I/O is direct, so that a copy fills no page cache, and so that a read
// shows what the store holds now.
type device struct {
	ctx        context.Context
	file       *os.File
	size       int64
	sectorSize uint32
	// window is aligned as direct I/O needs.
	window []byte
}

func openDevice(ctx context.Context, path string, o order) (_ *device, err error) {
	d, mode := &device{ctx: ctx, size: o.Size}, os.O_RDONLY
	if o.Write {
		mode = os.O_RDWR
	}
	if err := sysfs.MakeNode(path); err != nil {
		return nil, err
	}
	if d.file, err = os.OpenFile(path, mode|unix.O_DIRECT, 0); err != nil {
		return nil, err
	}
	size, sizeErr := d.file.Seek(0, io.SeekEnd)
	d.sectorSize, err = unix.IoctlGetUint32(int(d.file.Fd()), unix.BLKSSZGET)
	if err = cmp.Or(sizeErr, err); err == nil && size < d.size {
		err = fault.Unavailable.Errorf("%s has %d bytes, and its volume has %d", path, size, d.size)
	}
	if err == nil {
		d.window, err = unix.Mmap(-1, 0, windowBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	}
	if err != nil {
		return nil, errors.Join(err, d.file.Close())
	}
	return d, nil
}

func (d *device) close() { _, _ = d.file.Close(), unix.Munmap(d.window) }

func (d *device) windowAt(offset int64) []byte { return d.window[:min(windowBytes, d.size-offset)] }

// eachWindow reads from start up to end.
func (d *device) eachWindow(start, end int64, visit changes.Sink) error {
	for at := start; at < end; at += windowBytes {
		data := d.windowAt(at)
		if _, err := d.file.ReadAt(data, at); errors.Is(err, io.EOF) {
			return fault.Unavailable.Errorf("%s was taken away", d.file.Name())
		} else if err = cmp.Or(err, d.ctx.Err()); err != nil {
			return err
		}
		if err := visit(at, data); err != nil {
			return err
		}
	}
	return nil
}

func blank(data []byte) bool { return data[0] == 0 && bytes.Equal(data[1:], data[:len(data)-1]) }

// send leaves out zeros. These stores keep no format, so the header has the device's start for a restore to check.
func (d *device) send(out io.Writer) error {
	return transfer.Write(out, func(to *transfer.Writer) error {
		put := changes.SkipZeros(changes.Into(to))
		return d.eachWindow(0, d.size, func(offset int64, data []byte) error {
			if offset == 0 {
				header := transfer.Header{Size: d.size, SectorSize: d.sectorSize}
				if !blank(data) {
					header.Head = data[:min(len(data), catalog.SampleBytes)]
				}
				if err := to.Begin(header); err != nil {
					return err
				}
			}
			return put(offset, data)
		})
	})
}

// fill makes the device hold the stream's blocks, and zeros everywhere else.
func (d *device) fill(in io.Reader, o order) error {
	from, err := transfer.NewReader(in)
	if err != nil {
		return err
	} else if from.Size > d.size {
		return fault.OutOfRange.Errorf("%s has %d bytes, and the contents have %d", d.file.Name(), d.size, from.Size)
	}
	f := &filler{device: d, zeroed: o.Zeroed}
	if err := from.Blocks(changes.Sink(f.put)); err != nil || o.Formatted && !f.dirty {
		return err
	}
	return cmp.Or(f.flush(), f.erase(d.size), d.file.Sync())
}

// filler gathers blocks into whole windows.
type filler struct {
	*device
	zeroed bool
	// The window holds what goes at start, if it is dirty. The device is finished up to done.
	start, done int64
	dirty       bool
}

func (f *filler) put(offset int64, data []byte) error {
	for len(data) > 0 {
		if start := offset - offset%windowBytes; !f.dirty || start != f.start {
			if err := f.flush(); err != nil {
				return err
			}
			if start < f.done {
				return errors.New("the blocks came out of order")
			}
			clear(f.window)
			f.start, f.dirty = start, true
		}
		n := copy(f.window[offset-f.start:], data)
		offset, data = offset+int64(n), data[n:]
	}
	return nil
}

// flush writes the window before it erases the gap in front of it. On thin storage that does not zero new blocks,
// a write can bring old data to light around it.
func (f *filler) flush() error {
	if !f.dirty {
		return nil
	}
	if _, err := f.file.WriteAt(f.windowAt(f.start), f.start); err != nil {
		return err
	}
	err := f.erase(f.start)
	f.done, f.dirty = f.start+windowBytes, false
	return err
}

// erase writes zeros only over old data, so that a thin volume stays thin.
func (f *filler) erase(end int64) error {
	if f.zeroed {
		return nil
	}
	return f.eachWindow(f.done, end, func(offset int64, data []byte) (err error) {
		if !blank(data) {
			clear(data)
			_, err = f.file.WriteAt(data, offset)
		}
		return err
	})
}
