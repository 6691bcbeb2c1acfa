package harness

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// A Setup describes a deployment of Hawser and the volumes to ask of it.
// The zero Setup is one server on this machine with the default store.
type Setup struct {
	// Config is the text of the config file.
	Config string
	// Controller, if given, runs `--mode controller` and every node `--mode node`.
	// Otherwise the first node runs `--mode all`.
	Controller *Host
	// Nodes is one node on this machine unless given.
	Nodes []Host
	// Channel, if given, adds peers to every config, and a Controller unless there is one.
	// A Release runs without either until Upgrade.
	Channel Channel
	// PeerKeys are added to the controller's peers. Issue, if given, is that of another Driver of the same cluster.
	PeerKeys string
	Issue    func(name string) map[string]string

	// Parameters, Secrets, FsType and Size go into every request that has a place for them.
	Parameters, Secrets map[string]string
	FsType              string
	// Size is 64 MiB unless given. Make it a multiple of the backend's size step.
	Size int64

	// Binary, if given, serves in place of hawser.
	Binary string
	// Release, if given, serves in place of the current binary until Upgrade.
	Release Release

	// Hidden are passwords and keys. The test fails if one is in a log, an error or a record.
	Hidden []string
	// Leftovers lists the volumes, snapshots, exports and so on that the backend holds.
	// The test fails if it lists anything after every volume is deleted.
	Leftovers func() ([]string, error)
}

// A Driver is a running deployment.
type Driver struct {
	Setup      Setup
	Controller *Server
	Nodes      []*Server
	// Node is the first of Nodes.
	Node *Server
	// Issue makes Secrets that the servers of a Channel trust.
	Issue func(name string) map[string]string
	// Addresses are the controller's peers.addresses at its next start.
	Addresses []string

	dir, binary string
	attaches    bool

	mu     sync.Mutex
	undo   []step
	errors []string
}

// Start starts a deployment. When the test ends, it undoes whatever the methods of Driver and Volume
// have made, stops the servers, and looks for leaks of mounts, devices, processes, volumes and secrets.
func Start(t testing.TB, setup Setup) *Driver {
	t.Helper()
	setup.Size = cmp.Or(setup.Size, 64*MiB)
	if len(setup.Nodes) == 0 {
		setup.Nodes = []Host{{}}
	}
	withChannel := setup.Channel != 0 && setup.Release == ""
	if withChannel {
		setup.Controller = cmp.Or(setup.Controller, &Host{})
	}
	d := &Driver{Setup: setup, dir: Dir(t), binary: setup.Binary}
	if setup.Release != "" {
		var err error
		d.binary, err = setup.Release.Server()
		Must(t, err)
	} else if d.binary == "" {
		d.binary = Binary(t)
	}
	for i, host := range setup.Nodes {
		mode := "node"
		if i == 0 && setup.Controller == nil {
			mode = "all"
		}
		d.Nodes = append(d.Nodes, d.newServer(t, host, fmt.Sprint("node", i+1), mode))
	}
	d.Node, d.Controller = d.Nodes[0], d.Nodes[0]
	if setup.Controller != nil {
		d.Controller = d.newServer(t, *setup.Controller, "controller", "controller")
	}
	watched := map[*machine.Machine]bool{machine.Local: true}
	for _, s := range d.Servers() {
		if !watched[s.Machine] {
			watched[s.Machine] = true
			watchGuest(t, s.Machine, d.dir)
		}
	}
	if withChannel {
		d.connect(t)
	}
	t.Cleanup(func() { d.finish(t) })
	for _, s := range d.Servers() {
		s.launch(t)
	}
	for _, s := range d.Servers() {
		s.await(t)
	}
	d.AwaitNodes(t)
	d.attaches = d.Can(t, csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME)
	return d
}

// Servers lists the nodes and the controller, each once.
func (d *Driver) Servers() []*Server {
	if d.Controller == d.Node {
		return slices.Clone(d.Nodes)
	}
	return append(slices.Clone(d.Nodes), d.Controller)
}

// Can reports whether the controller advertises a capability.
func (d *Driver) Can(t testing.TB, rpc csi.ControllerServiceCapability_RPC_Type) bool {
	t.Helper()
	reply, err := Retry(context.Background(), d.Controller.ControllerGetCapabilities, &csi.ControllerGetCapabilitiesRequest{})
	Must(t, err)
	return slices.ContainsFunc(reply.GetCapabilities(), func(c *csi.ControllerServiceCapability) bool { return c.GetRpc().GetType() == rpc })
}

// A step undoes one call. Its key names what the call made.
type step struct {
	key  string
	undo func(context.Context) error
	// succeeded means that the call has, at least once.
	succeeded bool
}

// owe notes, before or after a call, how to undo it.
func (d *Driver) owe(key string, undo func(context.Context) error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !slices.ContainsFunc(d.undo, func(s step) bool { return s.key == key }) {
		d.undo = append(d.undo, step{key: key, undo: undo})
	}
}

// dropUndo drops a step if the call that undoes it succeeded, and returns that call's error.
func (d *Driver) dropUndo(key string, err error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil {
		d.undo = slices.DeleteFunc(d.undo, func(s step) bool { return s.key == key })
	}
	return err
}

func (d *Driver) finish(t testing.TB) {
	t.Helper()
	failed := t.Failed()
	defer func() {
		if t.Failed() && !failed {
			d.showLogs(t)
		}
		for _, s := range d.Servers() {
			s.Kill(t)
			_ = s.conn.Close()
		}
	}()
	for _, s := range d.Nodes {
		if s.off {
			s.RestorePower(t)
		}
		if s.Link != nil {
			s.Link.Mend(t)
		}
	}
	if failed {
		d.showLogs(t)
	}
	d.findSecrets(t)
	for _, s := range d.Servers() {
		if s.Process() == nil && len(d.undo) > 0 {
			s.Start(t)
		}
		if frozen, err := s.Machine.Thaw(s.Dir); len(frozen) > 0 || err != nil {
			t.Errorf("%s left frozen: %q, error %v", s.Name, frozen, err)
		}
	}
	d.undoAll(t)
	d.WantNoLeftovers(t)
	for _, s := range d.Servers() {
		s.Stop(t)
	}
	d.findSecrets(t)
}

// WantNoLeftovers fails the test if the backend holds anything.
func (d *Driver) WantNoLeftovers(t testing.TB) {
	t.Helper()
	if d.Setup.Leftovers != nil {
		wantNone(t, "left on the backend", d.Setup.Leftovers)
	}
}

func (d *Driver) showLogs(t testing.TB) {
	for _, s := range d.Servers() {
		s.showLog(t)
	}
}

func (d *Driver) undoAll(t testing.TB) {
	t.Helper()
	for _, s := range slices.Backward(slices.Clone(d.undo)) {
		limit := patience
		if t.Failed() {
			limit = 15 * time.Second
		}
		ctx, cancel := context.WithTimeout(context.Background(), limit)
		if err := s.undo(ctx); err != nil {
			t.Errorf("undoing %s: %v", s.key, err)
		}
		cancel()
	}
}

func (d *Driver) noteErrors(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, request, reply, conn, options...)
	if err != nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.errors = append(d.errors, err.Error())
	}
	return err
}

// findSecrets searches the logs, the errors, and the state directories' small files for what is Hidden.
func (d *Driver) findSecrets(t testing.TB) {
	t.Helper()
	if len(d.Setup.Hidden) == 0 {
		return
	}
	d.mu.Lock()
	texts := map[string]string{"an error": strings.Join(d.errors, "\n")}
	d.mu.Unlock()
	for _, s := range d.Servers() {
		texts["the log of "+s.Name] = s.Log()
		files, _ := s.Machine.Files(s.StateDir)
		for _, file := range files {
			if size, err := s.Machine.Size(file); err == nil && size < MiB {
				data, _ := s.Machine.ReadFile(file)
				texts[file] = string(data)
			}
		}
	}
	for place, text := range texts {
		d.WantNoSecret(t, place, text)
	}
}

// WantNoSecret fails the test if the text, which came from the named place, shows anything Hidden.
func (d *Driver) WantNoSecret(t testing.TB, place, text string) {
	t.Helper()
	for line := range strings.Lines(text) {
		if slices.ContainsFunc(d.Setup.Hidden, func(secret string) bool { return strings.Contains(line, secret) }) {
			t.Errorf("a secret is in %s: %s", place, line)
			return
		}
	}
}
