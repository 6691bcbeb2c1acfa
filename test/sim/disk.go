package sim

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/linux/loop"
)

const (
	poolSize = 64 << 30
	// The ioctls FIFREEZE and FITHAW.
	freeze, thaw = 0xC0045877, 0xC0045878
)

// A Pool keeps disks as sparse files. It is a filesystem of its own, so that freezing it holds every disk still at one
// instant.
type Pool struct {
	// Dir is for the simulator's other files.
	Dir   string
	files string
	open  map[*Device]bool
	made  int
}

// NewPool makes a pool beneath dir, or in a temporary directory if that is empty. It needs root.
func NewPool(t testing.TB, dir string) *Pool {
	t.Helper()
	if dir == "" {
		dir = t.TempDir()
	}
	dir, err := os.MkdirTemp(dir, "sim")
	Must(t, err)
	p := &Pool{Dir: dir, files: filepath.Join(dir, "pool"), open: map[*Device]bool{}}
	image := &Disk{pool: p, path: p.files + ".img"}
	Must(t, errors.Join(os.Mkdir(p.files, 0o700), os.WriteFile(image.path, nil, 0o600), image.Resize(poolSize)))
	Must(t, Run("mkfs.ext4", "-q", "-T", "largefile4", "-O", "^has_journal,^resize_inode,sparse_super2", "-E",
		"nodiscard", image.path))
	device, err := image.Attach(false)
	Must(t, err)
	defer device.release()
	Must(t, unix.Mount(device.Path, p.files, "ext4", unix.MS_NOATIME, "nobarrier,noinit_itable"))
	t.Cleanup(func() {
		for device := range p.open {
			device.release()
		}
		Must(t, unix.Unmount(p.files, unix.MNT_DETACH))
	})
	return p
}

// A Disk is a volume's bytes.
type Disk struct {
	pool *Pool
	path string
}

// NewDisk makes a disk that reads as zeros.
func (p *Pool) NewDisk(size int64) (*Disk, error) {
	d := p.nextDisk()
	return d, errors.Join(os.WriteFile(d.path, nil, 0o600), d.Resize(size))
}

func (p *Pool) nextDisk() *Disk {
	p.made++
	return &Disk{pool: p, path: filepath.Join(p.files, fmt.Sprint("disk", p.made))}
}

// Copy copies disks as they all are at one instant.
func (p *Pool) Copy(sources ...*Disk) (copies []*Disk, err error) {
	root, err := os.Open(p.files)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	if err := unix.IoctlSetInt(int(root.Fd()), freeze, 0); err != nil {
		return nil, fmt.Errorf("freeze the pool: %w", err)
	}
	aside := func(i int) string { return filepath.Join(p.Dir, fmt.Sprint("copy", i)) }
	for i, source := range sources {
		err = errors.Join(err, Run("cp", "--sparse=always", source.path, aside(i)))
	}
	err = errors.Join(err, unix.IoctlSetInt(int(root.Fd()), thaw, 0))
	for i := range sources {
		copies = append(copies, p.nextDisk())
		err = errors.Join(err, Run("cp", "--sparse=always", aside(i), copies[i].path), os.Remove(aside(i)))
	}
	return copies, err
}

// Path is the disk's file.
func (d *Disk) Path() string { return d.path }

// Resize sets the disk's size. Its devices keep theirs until they are refreshed.
func (d *Disk) Resize(size int64) error { return os.Truncate(d.path, size) }

// Soil puts old data at the start, the middle and the end of a disk of this size, as a thick volume may have.
func (d *Disk) Soil(size int64) error {
	file, err := os.OpenFile(d.path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	old := []byte(strings.Repeat("old data", 1<<18))
	for _, offset := range []int64{0, size / 2, size - int64(len(old))} {
		_, writeErr := file.WriteAt(old, offset)
		err = errors.Join(err, writeErr)
	}
	return errors.Join(err, file.Close())
}

// Remove destroys the disk.
func (d *Disk) Remove() error { return os.Remove(d.path) }

// Format makes an ext4 or xfs filesystem that holds the files, by name and content.
func (d *Disk) Format(filesystem string, files map[string]string) error {
	if err := Run("mkfs."+filesystem, "-q", d.path); err != nil || len(files) == 0 {
		return err
	}
	device, err := d.Attach(false)
	if err != nil {
		return err
	}
	defer device.release()
	dir := filepath.Join(d.pool.Dir, "seed")
	if err := errors.Join(os.MkdirAll(dir, 0o700), unix.Mount(device.Path, dir, filesystem, 0, "")); err != nil {
		return err
	}
	for name, content := range files {
		path := filepath.Join(dir, name)
		err = errors.Join(err, os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644))
	}
	return errors.Join(err, unix.Unmount(dir, 0))
}

// A Device is one host's view of a disk: a loop device, which the kernel frees by itself if the test dies.
type Device struct {
	Path string
	pool *Pool
	file *os.File
}

// Attach makes a new device for the disk.
func (d *Disk) Attach(readOnly bool) (*Device, error) {
	path, err := loop.Attach(d.path, loop.Options{ReadOnly: readOnly, SectorSize: 512})
	if err != nil {
		return nil, err
	}
	device := &Device{Path: path, pool: d.pool}
	if device.file, err = os.Open(path); err != nil {
		return nil, err
	}
	d.pool.open[device] = true
	return device, device.change(func(info *unix.LoopInfo64) { info.Flags |= unix.LO_FLAGS_AUTOCLEAR })
}

// Refresh makes the device show its disk's present size.
func (d *Device) Refresh() error { return loop.Refresh(d.Path) }

// Cut takes the device away, as an array does: whoever still has it open or mounted gets I/O errors.
func (d *Device) Cut() error {
	defer d.release()
	return d.change(func(info *unix.LoopInfo64) { info.Offset = 1 << 60 })
}

func (d *Device) release() {
	delete(d.pool.open, d)
	_ = d.file.Close()
}

func (d *Device) change(edit func(*unix.LoopInfo64)) error {
	info, err := unix.IoctlLoopGetStatus64(int(d.file.Fd()))
	if err != nil {
		return err
	}
	edit(info)
	return unix.IoctlLoopSetStatus64(int(d.file.Fd()), info)
}

// Run runs a program, and puts its output in the error if it fails.
func Run(name string, args ...string) error {
	if output, err := exec.Command(name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", name, err, strings.TrimSpace(string(output)))
	}
	return nil
}
