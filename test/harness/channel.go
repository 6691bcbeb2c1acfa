package harness

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// A Channel says how the controller reaches its nodes. With the zero Channel no server has peers.
type Channel int

const (
	// Direct has the controller dial each node's own port.
	Direct Channel = iota + 1
	// Cuttable puts a Link before each node's port.
	Cuttable
)

// The names in the channel's certificates.
const (
	ControllerName = "hawser-controller"
	PeerName       = "hawser-peer"
)

// Folder stands, in a config, for the name of each server's folder: node1, node2, controller and so on.
// It gives each node on this machine a disk of its own, and the controller a path that it must never touch.
const Folder = "$FOLDER"

// connect gives every server its certificate and every node its port. They take effect at the next start.
func (d *Driver) connect(t testing.TB) {
	t.Helper()
	if d.Controller.Machine != machine.Local && d.Setup.Channel == Cuttable {
		t.Fatal("a controller with a Cuttable Channel must run on this machine")
	}
	if d.Issue = d.Setup.Issue; d.Issue == nil {
		d.Issue = Authority(t)
	}
	d.Controller.SetCertificate(t, d.Issue(ControllerName))
	for _, node := range d.Nodes {
		node.Listen = cmp.Or(node.Listen, FreeAddress())
		if node.Machine != machine.Local {
			node.Listen = net.JoinHostPort(node.Machine.Addr(), "9826")
		}
		node.Address = node.Listen
		if d.Setup.Channel == Cuttable {
			node.Link = newLink(t, node.Listen)
			node.Address = node.Link.address
		}
		d.Addresses = append(d.Addresses, node.Address)
		if node.NoCertificate {
			node.SetCertificate(t, nil)
		} else {
			node.SetCertificate(t, d.Issue(PeerName))
		}
	}
}

func (d *Driver) connected() bool { return d.Issue != nil }

// SetCertificate replaces the Secret in the server's peers.secretDir in one step, as kubelet does.
// A nil Secret leaves the directory as that of an optional Secret that does not exist.
func (s *Server) SetCertificate(t testing.TB, secret map[string]string) {
	t.Helper()
	dir, version := s.certificateDir(), NewName("..version")
	Must(t, s.Machine.MkdirAll(filepath.Join(dir, version)))
	for key, value := range secret {
		Must(t, s.Machine.WriteFile(filepath.Join(dir, version, key), []byte(value), 0o600))
	}
	Must(t, s.Machine.Symlink(version, filepath.Join(dir, "..next")))
	Must(t, s.Machine.Rename(filepath.Join(dir, "..next"), filepath.Join(dir, "..data")))
	if s.Machine != machine.Local {
		Must(t, s.Machine.Sync(dir)) // kubelet would write it again after a power cut
	}
}

func (s *Server) certificateDir() string { return filepath.Join(s.Dir, "peers") }

// Render completes a config for this server: it fills in Folder, and adds the server's peers.
func (s *Server) Render(config string) string {
	config = strings.ReplaceAll(config, Folder, filepath.Base(s.Dir))
	if !s.driver.connected() {
		return config
	}
	if config == "" {
		config = fmt.Sprintf("stores: {local: {backend: local, path: %s/local}}", s.StateDir)
	}
	role := fmt.Sprintf("listen: %q", s.Listen)
	if s == s.driver.Controller {
		role = fmt.Sprintf(`addresses: ["%s"]`, strings.Join(s.driver.Addresses, `", "`))
		if keys := s.driver.Setup.PeerKeys; keys != "" {
			role += ", " + keys
		}
	}
	return fmt.Sprintf("%s\npeers: {%s, secretDir: %s}\n", config, role, s.certificateDir())
}

// Seen returns the controller's view of a node.
func (d *Driver) Seen(ctx context.Context, node *Server) (adminapi.Node, error) {
	var status adminapi.Status
	if err := d.Controller.TryAsk(ctx, adminapi.GetStatus, nil, &status); err != nil {
		return adminapi.Node{}, err
	}
	if status.Channel != nil {
		for _, seen := range status.Channel.Nodes {
			if seen.Address == node.Address {
				return seen, nil
			}
		}
	}
	return adminapi.Node{}, fmt.Errorf("the controller does not list %s, the address of %s", node.Address, node.Name)
}

// AwaitNodes waits until the controller gets answers from these nodes, or else from all that began with a certificate.
// Start and Upgrade call it; a restart does not. Without a Channel it does nothing.
func (d *Driver) AwaitNodes(t testing.TB, nodes ...*Server) {
	t.Helper()
	if !d.connected() {
		return
	}
	if len(nodes) == 0 {
		nodes = slices.DeleteFunc(slices.Clone(d.Nodes), func(node *Server) bool { return node.NoCertificate })
	}
	for _, node := range nodes {
		Eventually(t, func() error {
			seen, err := d.Seen(t.Context(), node)
			if err == nil && (seen.Name != node.Name || seen.Problem != "" || seen.Status == nil) {
				return fmt.Errorf("the controller sees %s as %+v", node.Name, seen)
			}
			return err
		})
	}
}
