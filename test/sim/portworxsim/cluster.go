// Package portworxsim simulates a Portworx cluster: the SDK's REST gateway on each node, and the storage beneath it.
package portworxsim

import (
	"cmp"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/sim"
)

// NodeCapacity is the size of each node's pool.
const NodeCapacity = 1 << 40

// TokenPrefix starts every token, so that a test can look for one that has leaked.
const TokenPrefix = "px-token-"

// Options are all optional.
type Options struct {
	// Secure turns on TLS and tokens. A caller with no token is then a guest, who cannot see others' volumes.
	Secure bool
	// Dir is where to keep the cluster's files.
	Dir string
	// Listen is the Service's address, if not one on loopback.
	Listen string
}

// A Cluster is a running simulator.
type Cluster struct {
	*sim.Server
	// URL stands for the Kubernetes Service. Attaching or mounting through it fails the test.
	URL string

	t       testing.TB
	tls     *tls.Config
	ca      string
	token   string
	disks   *sim.Pool
	nodes   []*node
	volumes map[string]*volume
	lastID  uint64
	// crowded stands for so many volumes that a list of them passes the gateway's limit.
	crowded bool
}

type node struct {
	id, ip, name, mountDir string
	// host is where it mounts, and linkDir where it shows devices there.
	host    sim.Host
	linkDir string
	// shownAs is how volumes name the node. Releases differ in that, so the first node goes by its address and the rest
	// by id.
	shownAs string
}

// Start runs a cluster until the test ends. It needs root.
func Start(t testing.TB, o Options) *Cluster {
	t.Helper()
	c := &Cluster{t: t, disks: sim.NewPool(t, o.Dir), volumes: map[string]*volume{}, lastID: 1 << 60}
	c.Server = sim.NewServer(t)
	if o.Secure {
		authority := sim.NewAuthority(t)
		c.tls, c.ca, c.token = authority.Serve("portworx-api", "localhost"), authority.PEM, TokenPrefix+rand.Text()
	}
	c.URL = c.Listen(o.Listen, c.tls, c.routes(nil))
	if o.Secure { // the certificate names the Service, and no node's address
		c.URL = strings.Replace(c.URL, "127.0.0.1", "localhost", 1)
	}
	return c
}

// Secrets returns what a client needs at present, which is nothing unless the cluster is Secure.
func (c *Cluster) Secrets() map[string]string {
	c.Lock()
	defer c.Unlock()
	if c.token == "" {
		return nil
	}
	return map[string]string{"auth-token": c.token, "ca.crt": c.ca}
}

// ExpireTokens ends the token's life. Secrets then returns a new one.
func (c *Cluster) ExpireTokens() { c.Locked(func() { c.token = TokenPrefix + rand.Text() }) }

// AddNode starts Portworx on a node, and returns the node's store keys.
func (c *Cluster) AddNode(name string) map[string]string {
	c.t.Helper()
	n := &node{name: name, mountDir: filepath.Join(c.disks.Dir, name), linkDir: c.disks.Dir}
	url := c.start(n, "")
	return map[string]string{"backend": "portworx", "endpoint": c.URL, "nodeEndpoint": url, "mountDir": n.mountDir}
}

// AddHost starts Portworx on a node that has namespaces of its own, at the usual port and directory.
// Such nodes cannot share a volume.
func (c *Cluster) AddHost(name string, host sim.Host) {
	c.t.Helper()
	const dir = "/var/lib/osd/mounts"
	c.start(&node{name: name, host: host, mountDir: dir, linkDir: dir}, "127.0.0.1:9021")
}

// start returns the URL of the node's gateway.
func (c *Cluster) start(n *node, address string) string {
	c.t.Helper()
	c.Lock()
	defer c.Unlock()
	n.id = fmt.Sprintf("5f1c1a52-7d0e-4c55-9a3e-%012d", len(c.nodes)+1)
	n.ip, n.shownAs = fmt.Sprint("192.0.2.", len(c.nodes)+1), n.id
	if len(c.nodes) == 0 {
		n.shownAs = n.ip
	}
	sim.Must(c.t, n.host.Do(func() error { return os.MkdirAll(n.mountDir, 0o700) }))
	c.nodes = append(c.nodes, n)
	return c.ListenOn(n.host, address, c.tls, c.routes(n))
}

// Seed makes a volume whose ext4 filesystem holds the files, and returns its id.
func (c *Cluster) Seed(name string, size int64, files map[string]string) string {
	c.t.Helper()
	c.Lock()
	defer c.Unlock()
	disk, err := c.disks.NewDisk(size)
	sim.Must(c.t, err)
	sim.Must(c.t, disk.Format("ext4", files))
	return c.add(&volume{Volume: Volume{Spec: Spec{Size: size, HALevel: 1, Format: "FS_TYPE_EXT4"}}, name: name,
		disk: disk, formatted: true}).id
}

// Volumes returns the names of the volumes and snapshots, in order.
func (c *Cluster) Volumes() (names []string) {
	c.Lock()
	defer c.Unlock()
	for _, v := range c.volumes {
		names = append(names, v.name)
	}
	slices.Sort(names)
	return names
}

// Volume returns what the cluster knows of the volume with this name or id.
func (c *Cluster) Volume(name string) Volume {
	c.Lock()
	defer c.Unlock()
	return cmp.Or(c.find(name), &volume{}).Volume
}

// SetStatus gives a volume a status such as VOLUME_STATUS_DEGRADED.
func (c *Cluster) SetStatus(name, status string) { c.Locked(func() { c.find(name).status = status }) }

// Unstick does what `pxctl volume update --sticky off` does.
func (c *Cluster) Unstick(name string) { c.Locked(func() { c.find(name).Spec.Sticky = false }) }

// Crowd makes every list of several volumes too long for the gateway.
func (c *Cluster) Crowd() { c.Locked(func() { c.crowded = true }) }

// Hide makes a volume vanish from the API until restore is called.
func (c *Cluster) Hide(name string) (restore func()) {
	c.Lock()
	defer c.Unlock()
	v := c.find(name)
	delete(c.volumes, v.id)
	return func() { c.Locked(func() { c.volumes[v.id] = v }) }
}

// Reboot drops a node's mounts and attachments, as a restart of its machine does.
func (c *Cluster) Reboot(nodeName string) {
	c.Lock()
	defer c.Unlock()
	n := c.nodes[slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == nodeName })]
	for _, v := range c.volumes {
		for _, path := range slices.Clone(v.mounts) {
			if n.holds(path) {
				c.Check(v.unmount(path))
			}
		}
		if v.attachedOn == n && len(v.mounts) == 0 {
			c.Check(v.detach())
		}
	}
}

// gRPC codes, and the statuses that the gateway gives them.
const (
	invalidArgument  = 3
	notFound         = 5
	alreadyExists    = 6
	permissionDenied = 7
	exhausted        = 8
	aborted          = 10
	internal         = 13
)

var statuses = map[int]int{
	invalidArgument: 400, notFound: 404, alreadyExists: 409, permissionDenied: 403, exhausted: 429, aborted: 409,
	internal: 500,
}

func refuse(code int, format string, args ...any) sim.Answer {
	text := fmt.Sprintf(format, args...)
	return sim.Answer{Status: statuses[code], Body: sim.Object{"error": text, "code": code, "message": text}}
}

// malformed fails the test over a request that no client should send, although the real server may accept it.
func (c *Cluster) malformed(format string, args ...any) sim.Answer {
	c.Check(fmt.Errorf(format, args...))
	return refuse(invalidArgument, format, args...)
}

// routes serves one node, or the Service if that is nil.
func (c *Cluster) routes(n *node) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "Not Found", http.StatusNotFound)
	})
	get := func(path string, answer func(*http.Request) sim.Answer) {
		mux.Handle("GET "+path, sim.Handle(c.Server, func(r *http.Request, _ sim.None) sim.Answer { return answer(r) }))
	}
	get("/v1/clusters/inspectcurrent", func(*http.Request) sim.Answer {
		return sim.OK(sim.Object{"cluster": sim.Object{"status": "STATUS_OK", "id": "8c2f", "name": "px"}})
	})
	get("/v1/nodes/inspectcurrent", func(*http.Request) sim.Answer {
		return sim.OK(sim.Object{"node": c.showNode(cmp.Or(n, c.nodes[0]))})
	})
	get("/v1/nodes/filters", c.listNodes)
	get("/v1/volumes/inspect/{id}", func(r *http.Request) sim.Answer {
		return c.with(r, r.PathValue("id"), func(v *volume) sim.Answer { return sim.OK(v.show()) })
	})
	mux.Handle("POST /v1/volumes", sim.Handle(c.Server, c.create))
	mux.Handle("POST /v1/volumes/inspectwithfilters", sim.Handle(c.Server, c.search))
	mux.Handle("POST /v1/volumes/filters", sim.Handle(c.Server, c.searchIDs))
	mux.Handle("POST /v1/volumes/clone", sim.Handle(c.Server, c.clone))
	mux.Handle("POST /v1/volumes/snapshots", sim.Handle(c.Server, c.snapshot))
	mux.Handle("PUT /v1/volumes/{id}", sim.Handle(c.Server, c.update))
	mux.Handle("DELETE /v1/volumes/{id}", sim.Handle(c.Server, c.remove))
	c.nodeRoutes(mux, n)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if given := r.Header.Get("Authorization"); c.token != "" && given != "" && given != "Bearer "+c.token {
			refuse(permissionDenied, "Unable to authenticate token").Send(w)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func (c *Cluster) guest(r *http.Request) bool {
	return c.token != "" && r.Header.Get("Authorization") == ""
}

func (c *Cluster) listNodes(*http.Request) sim.Answer {
	var nodes []sim.Object
	for _, n := range c.nodes {
		nodes = append(nodes, c.showNode(n))
	}
	return sim.OK(sim.Object{"nodes": nodes})
}

// showNode spreads the replicas evenly over the nodes.
func (c *Cluster) showNode(n *node) sim.Object {
	pool := sim.Object{"Cos": "HIGH", "TotalSize": fmt.Sprint(NodeCapacity)}
	if used := c.used() / int64(len(c.nodes)); used > 0 {
		pool["Used"] = fmt.Sprint(used)
	}
	return sim.Object{
		"id": n.id, "status": "STATUS_OK", "hostname": "host-" + n.id, "scheduler_node_name": n.name, "mgmt_ip": n.ip,
		"pools": []sim.Object{pool},
	}
}

func (c *Cluster) used() (bytes int64) {
	for _, v := range c.volumes {
		bytes += v.Spec.Size * v.Spec.HALevel
	}
	return bytes
}
