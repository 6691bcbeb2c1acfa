// Package flockersim simulates Flocker's control service, and the dataset agent of each node.
package flockersim

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/test/sim"
)

// Options are all optional.
type Options struct {
	// Dir is where to keep the cluster's files.
	Dir string
	// Listen is the control service's address, if not one on loopback.
	Listen string
}

// A Cluster is a running simulator.
type Cluster struct {
	*sim.Server
	URL string
	// Authority is the cluster's CA.
	Authority *sim.Authority

	t        testing.TB
	user     sim.Pair
	disks    *sim.Pool
	nodes    []*node
	datasets []*dataset
	leases   map[string]string
}

type node struct {
	uuid, era, name, host, dir string
	// machine is where its agent mounts.
	machine sim.Host
}

type dataset struct {
	id, primary string
	size        int64
	metadata    map[string]string
	deleted     bool

	// What the agents have done so far.
	disk      *sim.Disk
	device    *sim.Device
	mountedOn *node
}

// Start runs a cluster until the test ends. It needs root.
func Start(t testing.TB, o Options) *Cluster {
	t.Helper()
	c := &Cluster{t: t, disks: sim.NewPool(t, o.Dir), Authority: sim.NewAuthority(t), leases: map[string]string{}}
	t.Cleanup(func() {
		for _, d := range c.datasets {
			if d.mountedOn != nil {
				sim.Must(t, d.unmount())
			}
		}
	})
	c.Server = sim.NewServer(t)
	c.Authority.Version1 = true
	c.user = c.Authority.Issue("user-kubernetes")
	config := c.Authority.Serve("control-service", "control-service", "127.0.0.1")
	config.MaxVersion, config.ClientAuth = tls.VersionTLS12, tls.RequireAndVerifyClientCert
	config.VerifyConnection = func(state tls.ConnectionState) error {
		if !strings.HasPrefix(state.PeerCertificates[0].Subject.CommonName, "user-") {
			return errors.New("not a user's certificate")
		}
		return nil
	}
	c.URL = c.Listen(o.Listen, config, c.routes())
	return c
}

// Secrets returns a user's certificate and the cluster's CA.
func (c *Cluster) Secrets() map[string]string {
	return map[string]string{"ca.crt": c.Authority.PEM, "tls.crt": c.user.Cert, "tls.key": c.user.Key}
}

func uuid(kind, n int) string { return fmt.Sprintf("f10c4e%02x-0000-4000-8000-%012x", kind, n) }

// AddNode starts an agent on a node, and returns the node's store keys.
func (c *Cluster) AddNode(name string) map[string]string {
	c.t.Helper()
	dir := filepath.Join(c.disks.Dir, name)
	c.start(&node{name: name, dir: dir}, dir+".boot_id")
	return map[string]string{"backend": "flocker", "endpoint": c.URL, "eraFile": dir + ".boot_id"}
}

// AddHost starts an agent on a node that has namespaces of its own. It mounts beneath /flocker, and keeps
// the node's era in /flocker/boot_id.
func (c *Cluster) AddHost(name string, host sim.Host) {
	c.t.Helper()
	c.start(&node{name: name, machine: host, dir: "/flocker"}, "/flocker/boot_id")
}

func (c *Cluster) start(n *node, eraFile string) {
	c.t.Helper()
	c.Lock()
	defer c.Unlock()
	i := len(c.nodes) + 1
	n.uuid, n.era, n.host = uuid(1, i), uuid(2, i), fmt.Sprint("192.0.2.", i)
	sim.Must(c.t, n.machine.Do(func() error {
		return errors.Join(os.MkdirAll(n.dir, 0o700), os.WriteFile(eraFile, []byte(n.era+"\n"), 0o600))
	}))
	c.nodes = append(c.nodes, n)
	c.converge()
}

// RemoveNode takes a node away for good.
func (c *Cluster) RemoveNode(name string) {
	c.Lock()
	defer c.Unlock()
	c.nodes = slices.DeleteFunc(c.nodes, func(n *node) bool { return n.name == name })
	c.converge()
}

// Seed makes a dataset that holds the files, on the first node, and returns its UUID. The name need not be unique.
func (c *Cluster) Seed(name string, size int64, files map[string]string) string {
	c.t.Helper()
	c.Lock()
	defer c.Unlock()
	disk, err := c.disks.NewDisk(size)
	sim.Must(c.t, err)
	sim.Must(c.t, disk.Format("ext4", files))
	d := &dataset{
		id: uuid(3, len(c.datasets)), primary: uuid(1, 1), size: size, metadata: map[string]string{"name": name},
		disk: disk,
	}
	c.datasets = append(c.datasets, d)
	c.converge()
	return d.id
}

// Volumes returns the names of the datasets that still exist, and a line for each lease, in order.
func (c *Cluster) Volumes() (names []string) {
	c.Lock()
	defer c.Unlock()
	for _, d := range c.datasets {
		if !d.deleted || d.disk != nil {
			names = append(names, d.metadata["name"])
		}
	}
	for id := range c.leases {
		names = append(names, "lease of "+id)
	}
	slices.Sort(names)
	return names
}

// A Dataset is what a test can ask about one.
type Dataset struct {
	Size     int64
	Metadata map[string]string
	// Path and Node are where it is mounted, and Holder is the node that has its lease.
	Path, Node, Holder string
}

// Dataset describes the live dataset with this name.
func (c *Cluster) Dataset(name string) (shown Dataset) {
	c.Lock()
	defer c.Unlock()
	for _, d := range c.datasets {
		if d.deleted || d.metadata["name"] != name {
			continue
		}
		shown = Dataset{Size: d.size, Metadata: d.metadata}
		if d.mountedOn != nil {
			shown.Path, shown.Node = d.path(), d.mountedOn.name
		}
		if holder := c.node(c.leases[d.id]); holder != nil {
			shown.Holder = holder.name
		}
	}
	return shown
}

func (c *Cluster) node(uuid string) *node {
	if i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.uuid == uuid }); i >= 0 {
		return c.nodes[i]
	}
	return nil
}

// converge is the agents' work: it brings each dataset one step nearer to the configuration, and returns later for the
// next.
func (c *Cluster) converge() {
	for _, d := range c.datasets {
		switch primary := c.node(d.primary); {
		case d.mountedOn != nil:
			if (d.deleted || d.mountedOn != primary) && !c.keptByLease(d) && c.Check(d.unmount()) {
				c.Later(c.converge)
			}
		case d.deleted && d.disk != nil && primary != nil: // no other agent would
			c.Check(d.disk.Remove())
			d.disk = nil
		case !d.deleted && primary != nil:
			c.Check(c.mount(d, primary))
		}
	}
}

func (c *Cluster) keptByLease(d *dataset) bool {
	return c.leases[d.id] == d.mountedOn.uuid && c.seenMounted(d)
}

// seenMounted is false once the dataset is bound anywhere, since an agent keeps only a device's last mount point.
func (c *Cluster) seenMounted(d *dataset) bool {
	if d.mountedOn == nil {
		return false
	}
	table, err := os.ReadFile(fmt.Sprintf("/proc/%d/mounts", cmp.Or(int(d.mountedOn.machine), os.Getpid())))
	c.Check(err)
	last := ""
	for line := range strings.Lines(string(table)) {
		if fields := strings.Fields(line); fields[0] == d.device.Path {
			last = fields[1]
		}
	}
	return last == d.path()
}

// Move is another tool's request to move a dataset, which looks at no lease.
func (c *Cluster) Move(name, nodeName string) {
	c.Lock()
	defer c.Unlock()
	to := c.nodes[slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == nodeName })]
	for _, d := range c.datasets {
		if d.metadata["name"] == name {
			d.primary = to.uuid
		}
	}
	c.converge()
}

func (d *dataset) path() string { return filepath.Join(d.mountedOn.dir, d.id) }

func (c *Cluster) mount(d *dataset, n *node) (err error) {
	if d.disk == nil {
		if d.disk, err = c.disks.NewDisk(d.size); err != nil {
			return err
		}
		if err := d.disk.Format("ext4", nil); err != nil {
			return err
		}
	}
	if d.device, err = d.disk.Attach(false); err != nil {
		return err
	}
	d.mountedOn = n
	return n.machine.Do(func() error {
		path := d.path()
		return errors.Join(os.MkdirAll(path, 0o755), unix.Mount(d.device.Path, path, "ext4", 0, ""),
			os.Chmod(path, 0o777))
	})
}

// unmount leaves the bare directory, as the agent does. Whoever still has a bind of the dataset loses the device under
// it.
func (d *dataset) unmount() error {
	err := d.mountedOn.machine.Do(func() error { return unix.Unmount(d.path(), unix.MNT_DETACH) })
	if errors.Is(err, unix.EINVAL) { // a test took the mount away
		err = nil
	}
	d.mountedOn = nil
	return errors.Join(err, d.device.Cut())
}
