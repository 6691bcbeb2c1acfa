// Package scaleiosim simulates a ScaleIO (PowerFlex) gateway, its array, and the SDC of each node.
package scaleiosim

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/sim"
)

// What the array has. UnpaddedPool lacks zero padding.
const (
	System       = "s1"
	Domain       = "pd1"
	Pool         = "sp1"
	UnpaddedPool = "unpadded"

	Username = "admin"
	Password = "Scaleio-canary-7f3a"

	// Capacity is the size of each pool. Thin volumes may promise ten times as much.
	Capacity = 1 << 40
)

const systemID = "14dbbf5617523654"

// Options are all optional.
type Options struct {
	// Listen is an address other than loopback.
	Listen string
	// Version is the gateway's, such as 2.0 or 4.5. The default is 3.6.
	Version string
	// Dir is where to keep the array's files.
	Dir string
}

// An Array is a running simulator.
type Array struct {
	*sim.Server
	URL string

	t       testing.TB
	version string
	ca      string
	disks   *sim.Pool
	tokens  map[string]bool
	volumes map[string]*volume
	sdcs    []*sdc
	lastID  uint64
}

type sdc struct {
	id, guid, name, ip string
	dir                string
	disconnected       bool
	// guest is nil for a node that shares the simulator's kernel.
	guest *machine.Machine
	off   bool
}

// Start runs an array until the test ends. It needs root.
func Start(t testing.TB, o Options) *Array {
	t.Helper()
	a := &Array{
		t: t, version: cmp.Or(o.Version, "3.6"), disks: sim.NewPool(t, o.Dir), tokens: map[string]bool{},
		volumes: map[string]*volume{},
	}
	a.Server = sim.NewServer(t)
	authority := sim.NewAuthority(t)
	host, _, _ := net.SplitHostPort(o.Listen)
	a.ca, a.URL = authority.PEM, a.Listen(o.Listen, authority.Serve("gateway", cmp.Or(host, "127.0.0.1")), a.routes())
	return a
}

// Secrets returns what the gateway asks of a client.
func (a *Array) Secrets() map[string]string {
	return map[string]string{"username": Username, "password": Password, "ca.crt": a.ca}
}

// AddNode is AddSDC with a directory of the array's choosing.
func (a *Array) AddNode(name string) map[string]string {
	a.t.Helper()
	return a.AddSDC(name, filepath.Join(a.disks.Dir, name))
}

// AddSDC gives a node an SDC, with the program dir/drv_cfg and links to its devices in dir/by-id. It returns the node's
// store keys.
func (a *Array) AddSDC(name, dir string) map[string]string {
	a.t.Helper()
	a.Lock()
	defer a.Unlock()
	n := len(a.sdcs) + 1
	s := &sdc{
		id: a.newID(), guid: fmt.Sprintf("9E56672F-2F4B-4A42-BFF4-%012X", n), name: name, ip: fmt.Sprint("192.0.2.", n),
		dir: filepath.Join(dir, "by-id"),
	}
	a.sdcs = append(a.sdcs, s)
	program := filepath.Join(dir, "drv_cfg")
	script := "#!/bin/sh\ncase \"$*\" in\n--query_guid) echo " + s.guid + " ;;\n--rescan) ;;\n*) exit 2 ;;\nesac\n"
	sim.Must(a.t, os.MkdirAll(s.dir, 0o755))
	// Another process writes it: a fork of this one would inherit the open file, and make it too busy to run.
	sim.Must(a.t, sim.Run("sh", "-c", `printf %s "$1" >"$2" && chmod 755 "$2"`, "sh", script, program))
	return map[string]string{
		"backend": "scaleio", "gateway": a.URL, "system": System, "protectionDomain": Domain, "storagePool": Pool,
		"drvCfg": program, "deviceDir": s.dir,
	}
}

func (a *Array) newID() string {
	a.lastID++
	return fmt.Sprintf("c0ffee%010x", a.lastID)
}

// Seed makes a volume whose xfs filesystem holds the files, and returns its id.
func (a *Array) Seed(name string, size int64, files map[string]string) string {
	a.t.Helper()
	a.Lock()
	defer a.Unlock()
	disk, err := a.disks.NewDisk(size)
	sim.Must(a.t, err)
	sim.Must(a.t, disk.Format("xfs", files))
	return a.add(&volume{name: name, size: size, kind: "ThinProvisioned", pool: poolIDs[Pool], disk: disk}).id
}

// Volumes returns the names of the volumes and snapshots, in order.
func (a *Array) Volumes() (names []string) {
	a.Lock()
	defer a.Unlock()
	for _, v := range a.volumes {
		names = append(names, v.name)
	}
	slices.Sort(names)
	return names
}

// MappedTo returns the nodes to which a volume is mapped, in order.
func (a *Array) MappedTo(volumeName string) []string {
	return slices.Sorted(maps.Keys(a.Mappings(volumeName)))
}

// Mappings returns a volume's mappings by node.
func (a *Array) Mappings(volumeName string) map[string]Mapping {
	a.Lock()
	defer a.Unlock()
	mappings := map[string]Mapping{}
	if v := a.named(volumeName); v != nil {
		for s, m := range v.mappings {
			mappings[s.name] = m.Mapping
		}
	}
	return mappings
}

// Type returns ThinProvisioned, ThickProvisioned or Snapshot.
func (a *Array) Type(volumeName string) string {
	a.Lock()
	defer a.Unlock()
	return cmp.Or(a.named(volumeName), &volume{}).kind
}

// ExpireTokens ends every login.
func (a *Array) ExpireTokens() { a.Locked(func() { clear(a.tokens) }) }

// SetConnected says whether the array is in touch with a node's SDC.
func (a *Array) SetConnected(node string, connected bool) {
	a.Lock()
	defer a.Unlock()
	a.sdcOf(node).disconnected = !connected
}

func (a *Array) sdcOf(node string) *sdc {
	return a.sdcs[slices.IndexFunc(a.sdcs, func(s *sdc) bool { return s.name == node })]
}

// TokenPrefix starts every login token, so that a test can look for one that has leaked.
const TokenPrefix = "sio-token-"

func (a *Array) newToken() string {
	token := TokenPrefix + rand.Text()
	a.tokens[token] = true
	return token
}

func (a *Array) since(version string) bool { return strings.Compare(a.version, version) >= 0 }
