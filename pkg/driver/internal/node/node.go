// Package node stages and publishes volumes on this host, and keeps the records that let any later process undo that.
//
// Records say what to look for, and the kernel says what is really mounted.
// The caller runs one changing call at a time on a volume.
package node

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/linux/fsfreeze"
	"github.com/hawser-csi/hawser/internal/linux/udev"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/keys"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// Node holds this host's records, in memory and in the state directory.
type Node struct {
	// PodsPaused is told how each pause of pods for a node-local store went.
	PodsPaused func(store string, outcome Outcome)

	dir  string
	boot string
	// staleFiles are the records of mounts from an earlier boot, and the mount records that cannot be read.
	staleFiles   []string
	probes       flight.Group[mountStatus]
	healthChecks flight.Group[[]backends.Problem]
	flushes      flight.Group[error]
	trials       passphraseTrials
	watchdog     childWatchdog

	mu      sync.Mutex
	volumes map[string]Record          // by id
	damaged map[string]error           // by file
	mounts  map[string]mountRecord     // by path
	targets map[string]map[string]bool // paths by volume id
	devices map[blockDevice]int        // how many volumes are staged from each
	freezes map[string]*sharedFreeze   // by mount point
	// growthFailed has the volumes whose last expansion failed. The value is true if a publish followed.
	growthFailed map[string]bool
	// stagedChanged is nil while nobody waits for it.
	stagedChanged chan struct{}
}

// Storage is what the node needs to call a volume's adapter.
type Storage struct {
	Adapter backends.Store
	Handle  string
	// NodeLocal means that this node makes the volume's copies.
	NodeLocal bool
	// Suspends means that the adapter may suspend the volume's device during a copy.
	Suspends bool
	// Secrets reads the store's secretDir.
	Secrets func() (backends.Secrets, error)
	// Keys reads the passphrases in the secretDir.
	Keys keys.Source
}

// Load reads the records in stateDir, and changes nothing.
func Load(stateDir string) (*Node, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return nil, err
	}
	n := &Node{
		dir: stateDir, boot: strings.TrimSpace(string(boot)),
		volumes: map[string]Record{}, damaged: map[string]error{}, mounts: map[string]mountRecord{},
		targets: map[string]map[string]bool{}, devices: map[blockDevice]int{}, growthFailed: map[string]bool{},
		freezes: map[string]*sharedFreeze{},
	}
	if err := n.load(); err != nil {
		return nil, fmt.Errorf("read the state directory: %w", err)
	}
	return n, nil
}

// Prepare readies the host and the state directory for a server.
func (n *Node) Prepare() error {
	if err := udev.InstallRules(); err != nil {
		klog.ErrorS(err, "The host may activate LVM or RAID inside raw volumes, since udev's rules cannot be written")
	}
	errs := []error{os.MkdirAll(fsfreeze.Dir(n.dir), 0o700)}
	for _, dir := range []string{volumesDir, mountsDir} {
		errs = append(errs, os.MkdirAll(filepath.Join(n.dir, dir), 0o700))
	}
	unfinished, _ := filepath.Glob(filepath.Join(n.dir, volumesDir, ".?*"))
	for _, file := range append(unfinished, n.staleFiles...) {
		errs = append(errs, statefile.Remove(file))
	}
	n.staleFiles = nil
	return errors.Join(errs...)
}

// Records returns every readable record in order of id, and an error for each of the others.
func (n *Node) Records() (records []Record, damaged []error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	records = slices.SortedFunc(maps.Values(n.volumes), func(a, b Record) int { return strings.Compare(a.ID, b.ID) })
	for file, cause := range n.damaged {
		damaged = append(damaged, damagedError(file, cause))
	}
	return records, damaged
}

func (n *Node) link(record *Record, storage Storage) backends.Link {
	return backends.Link{Handle: storage.Handle, Note: note{n, record}, Secrets: storage.Secrets}
}

func (n *Node) index(mount mountRecord) {
	n.unindex(mount.Path)
	n.mounts[mount.Path] = mount
	if mount.Connection != nil {
		n.devices[mount.Connection.Device]++
		n.noteStagedChange()
		return
	}
	if n.targets[mount.Volume] == nil {
		n.targets[mount.Volume] = map[string]bool{}
	}
	n.targets[mount.Volume][mount.Path] = true
}

func (n *Node) unindex(path string) {
	id := n.mounts[path].Volume
	if c := n.mounts[path].Connection; c != nil {
		if n.devices[c.Device]--; n.devices[c.Device] == 0 {
			delete(n.devices, c.Device)
		}
		n.noteStagedChange()
	}
	delete(n.mounts, path)
	delete(n.targets[id], path)
	if len(n.targets[id]) == 0 {
		delete(n.targets, id)
	}
}

func (n *Node) mountAt(path string) (mountRecord, bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	mount, ok := n.mounts[path]
	return mount, ok
}

func (n *Node) targetCount(id string) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return len(n.targets[id])
}

func (n *Node) targetsOf(id string) []mountRecord {
	n.mu.Lock()
	defer n.mu.Unlock()
	var targets []mountRecord
	for path := range n.targets[id] {
		targets = append(targets, n.mounts[path])
	}
	slices.SortFunc(targets, func(a, b mountRecord) int { return strings.Compare(a.Path, b.Path) })
	return targets
}

// staged is a volume whose stage finished since the host booted. Its mounts may have gone since.
type staged struct {
	Record
	connection
}

func (n *Node) connected(record Record) (staged, bool) {
	mount, ok := n.mountAt(record.Staging)
	if !ok || mount.Volume != record.ID || mount.Connection == nil {
		return staged{Record: record}, false
	}
	return staged{record, *mount.Connection}, true
}

// staged returns the volume, or an error of the given kind if it is not staged.
func (n *Node) staged(id string, otherwise fault.Kind) (staged, error) {
	record, _, err := n.Record(id)
	if err != nil {
		return staged{}, err
	}
	volume, ok := n.connected(record)
	if !ok {
		return staged{}, otherwise.Errorf("it is not staged on this node")
	}
	return volume, nil
}

// mountPoint is where the volume is mounted: one level below the staging path, since kubelet does not unstage
// a path that shares its filesystem with another mount, and hangs on one whose server is dead.
// A raw device is bound to a file, so that the kernel shows it to be staged too.
func (r Record) mountPoint() string {
	switch {
	case r.Options.Block:
		return filepath.Join(r.Staging, deviceEntry)
	case mounted(r.Staging): // by release 0.1.0, and not yet taken over
		return r.Staging
	}
	return filepath.Join(r.Staging, filesystemEntry)
}

// The entries of a staging path.
const (
	deviceEntry     = "device"
	filesystemEntry = "volume"
)

// stagedAt reports whether anything is mounted where a volume that was staged at path would be.
func stagedAt(path string) bool {
	return mounted(path) || mounted(filepath.Join(path, filesystemEntry)) || mounted(filepath.Join(path, deviceEntry))
}

func (r Record) mapping() mounter.Mapping { return mounter.Mapping("hawser-" + digest(r.ID)) }

func mounted(path string) bool {
	point, err := mounter.StatMount(path)
	return err != nil || point.Mounted // a path that cannot be checked counts as mounted
}
