package portworxsim

import (
	"errors"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/sim"
)

type nodeRequest[Options any] struct {
	Volume        string  `json:"volume_id"`
	Path          string  `json:"mount_path"`
	Options       Options `json:"options"`
	DriverOptions struct {
		Flags string `json:"csi_mount_options"`
	} `json:"driver_options"`
}

type secretOptions struct {
	Name string `json:"secret_name"`
}

type unmountOptions struct {
	DeletePath bool `json:"delete_mount_path"`
	NoDelay    bool `json:"no_delay_before_deleting_mount_path"`
}

type detachOptions struct {
	Redirect bool `json:"redirect"`
	Force    bool `json:"force"`
}

func (c *Cluster) nodeRoutes(mux *http.ServeMux, n *node) {
	mux.Handle("POST /v1/mountattach/attach", onNode(c, n, c.attach))
	mux.Handle("POST /v1/mountattach/mount", onNode(c, n, c.mount))
	mux.Handle("POST /v1/mountattach/unmount", onNode(c, n, c.unmount))
	mux.Handle("POST /v1/mountattach/detach", onNode(c, n, c.detach))
}

func onNode[Options any](
	c *Cluster, n *node, handle func(*node, *volume, nodeRequest[Options]) sim.Answer,
) http.Handler {
	return sim.Handle(c.Server, func(r *http.Request, req nodeRequest[Options]) sim.Answer {
		detach, _ := any(req.Options).(detachOptions)
		switch verb, gone := filepath.Base(r.URL.Path), c.find(req.Volume) == nil; {
		case n == nil && !detach.Redirect:
			return c.malformed("%s was sent to the Service, and would act on any node", verb)
		case gone && verb == "detach":
			return sim.OK(sim.None{})
		case gone && verb == "unmount":
			return refuse(internal, "Failed to unmount volume %s: Key not found", req.Volume)
		}
		return c.with(r, req.Volume, func(v *volume) sim.Answer { return handle(n, v, req) })
	})
}

func (n *node) holds(path string) bool { return filepath.Dir(path) == n.mountDir }

func (v *volume) shared() bool { return v.Spec.Shared || v.Spec.Sharedv4 }

func (v *volume) filesystem() string {
	return strings.ToLower(strings.TrimPrefix(v.Spec.Format, "FS_TYPE_"))
}

func (c *Cluster) attach(n *node, v *volume, req nodeRequest[secretOptions]) sim.Answer {
	switch {
	case req.Options.Name != v.Spec.Passphrase:
		return refuse(internal, "failed  to attach volume: wrong secret")
	case v.attachedOn == nil:
		if err := c.connect(n, v); !c.Check(err) {
			return refuse(internal, "failed  to attach volume: %v", err)
		}
	case v.attachedOn != n && !v.shared():
		return refuse(alreadyExists, "Volume is attached on another node")
	}
	return sim.OK(sim.Object{"device_path": v.link})
}

func (c *Cluster) connect(n *node, v *volume) error {
	if v.Spec.Format != "" && !v.formatted {
		if err := v.disk.Format(v.filesystem(), nil); err != nil {
			return err
		}
		v.formatted, v.grown = true, false
	}
	device, err := v.disk.Attach(false)
	if err != nil {
		return err
	}
	v.attachedOn, v.device, v.link = n, device, filepath.Join(n.linkDir, n.name+"-pxd"+v.id)
	c.Later(func() {
		if v.device == device {
			c.Check(n.host.Do(func() error { return os.Symlink(device.Path, v.link) }))
		}
	})
	return nil
}

func (c *Cluster) mount(n *node, v *volume, req nodeRequest[secretOptions]) sim.Answer {
	var err error
	switch {
	case !n.holds(req.Path):
		err = errors.New(req.Path + " is not a shared mount between host and PX container")
	case v.attachedOn == nil || v.attachedOn != n && !v.shared():
		err = errors.New("volume is detached")
	case !slices.Contains(v.mounts, req.Path):
		err = n.host.Do(func() error { return v.mount(req.Path, req.DriverOptions.Flags) })
	}
	if err != nil {
		return refuse(internal, "Failed to mount volume %s: %v", v.id, err)
	}
	return sim.OK(sim.None{})
}

// mount binds the first mount for each later one, in place of the NFS that a shared volume uses.
func (v *volume) mount(path, flags string) (err error) {
	if v.filesystem() == "xfs" {
		flags += ",nouuid"
	}
	if len(v.mounts) > 0 {
		err = sim.Run("mount", "--bind", "-o", flags, v.mounts[0], path)
	} else if err = v.growUnmounted(path); err == nil {
		err = sim.Run("mount", "-t", v.filesystem(), "-o", flags, v.device.Path, path)
	}
	if err == nil {
		v.mounts = append(v.mounts, path)
	}
	return err
}

// grow leaves a mounted ext4 for its next mount, since growing one takes a privilege that test machines may lack.
func (v *volume) grow(size int64) error {
	err := v.disk.Resize(size)
	if v.device != nil {
		err = errors.Join(err, v.device.Refresh())
	}
	v.grown = len(v.mounts) == 0 || v.filesystem() != "xfs" || v.run("xfs_growfs", "-d", v.mounts[0]) != nil
	return err
}

func (v *volume) growUnmounted(path string) error {
	if !v.grown {
		return nil
	}
	v.grown = false
	if v.filesystem() == "xfs" {
		return errors.Join(unix.Mount(v.device.Path, path, "xfs", 0, "nouuid"), sim.Run("xfs_growfs", "-d", path),
			unix.Unmount(path, 0))
	}
	_ = sim.Run("e2fsck", "-fy", v.device.Path) // it exits with 1 after replaying a journal
	return sim.Run("resize2fs", v.device.Path)
}

func (v *volume) flush() error {
	if len(v.mounts) == 0 {
		return nil
	}
	return v.run("sync", "-f", v.mounts[0])
}

// run runs a program where the volume is attached.
func (v *volume) run(name string, args ...string) error {
	return v.attachedOn.host.Do(func() error { return sim.Run(name, args...) })
}

func (c *Cluster) unmount(n *node, v *volume, req nodeRequest[unmountOptions]) sim.Answer {
	err := errors.New("mountpath is not mounted")
	if n.holds(req.Path) && slices.Contains(v.mounts, req.Path) && n.host == v.attachedOn.host {
		err = n.host.Do(func() error { return v.unmount(req.Path) })
	}
	if err != nil {
		return refuse(internal, "Failed to unmount volume %s: %v", v.id, err)
	}
	if req.Options.DeletePath && req.Options.NoDelay {
		c.Check(n.host.Do(func() error { return os.Remove(req.Path) }))
	}
	return sim.OK(sim.None{})
}

func (v *volume) unmount(path string) error {
	if err := unix.Unmount(path, unix.MNT_DETACH); err != nil && !errors.Is(err, unix.EINVAL) {
		return err
	}
	v.mounts = slices.DeleteFunc(v.mounts, func(p string) bool { return p == path })
	return nil
}

func (c *Cluster) detach(n *node, v *volume, req nodeRequest[detachOptions]) sim.Answer {
	switch {
	case v.attachedOn == nil:
	case v.attachedOn != n && !v.shared() && !req.Options.Redirect:
		return c.malformed("%s asked to detach a volume that %s holds", n.name, v.attachedOn.name)
	case len(v.mounts) > 0:
		return refuse(internal, "Failed to detach volume %s: Volume is busy", v.id)
	default:
		c.Check(v.detach())
	}
	return sim.OK(sim.None{})
}

func (v *volume) detach() error {
	err := errors.Join(v.attachedOn.host.Do(func() error { return os.RemoveAll(v.link) }), v.device.Cut())
	v.attachedOn, v.device = nil, nil
	return err
}
