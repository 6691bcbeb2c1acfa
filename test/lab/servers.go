package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// The NFS server exports, at NFSExport, what the tests see at NFSDir. It caches no attributes,
// so that tests may change the directory behind its back.
const (
	NFSExport = "/export"
	NFSDir    = "/srv"
)

// The native servers. Each listens on all the lab's addresses, except Ceph, which is at IP alone.
var (
	// TGT is an iSCSI server. Tests give it targets with tgtadm, which it forgets when it is killed.
	TGT = &Server{daemons: []*daemon{{name: "tgt"}}}
	// NFS is Ganesha, for v3 and v4.
	NFS = &Server{daemons: []*daemon{{name: "nfs"}}}
	// Vault listens at IP on port 8200, without TLS, and starts sealed. It needs MainWithVault.
	Vault = &Server{daemons: []*daemon{{name: "vault"}}}
	// Ceph has a monitor on ports 6789 and 3300, and the pool rbd. The programs ceph and rbd
	// reach it as client.admin without any option.
	Ceph = &Server{daemons: []*daemon{{name: "mon"}, {name: "mgr"}, {name: "osd", savesAtExit: true}}}
)

// A Server is a storage system that runs beside the tests.
type Server struct{ daemons []*daemon }

type daemon struct {
	name        string
	savesAtExit bool
	process     *machine.Process
}

const serversScript = "/lab/scripts/servers.sh"

// Start starts the server unless it is running, and waits until it serves.
func (s *Server) Start(t testing.TB) {
	t.Helper()
	needLab(t)
	for _, d := range s.daemons {
		if d.process == nil {
			d.start(t)
		}
	}
}

func (d *daemon) start(t testing.TB) {
	t.Helper()
	log := "/lab/log/" + d.name
	process, err := machine.Local.Start(machine.Command{Args: []string{serversScript, d.name}}, log)
	harness.Must(t, err)
	harness.Eventually(t, func() error {
		if status, _ := process.Status(); status != "" {
			t.Fatalf("%s ended: %s\n%s", d.name, status, tail(log))
		}
		_, err := machine.Local.Run(serversScript, d.name+"_ready")
		return err
	})
	d.process = process
}

// Kill ends the server. It starts again, with its data, at Start or when the test ends.
func (s *Server) Kill(t testing.TB) {
	t.Helper()
	t.Cleanup(func() { s.Start(t) })
	for _, d := range slices.Backward(s.daemons) {
		if d.process != nil {
			d.kill(t)
		}
	}
}

func (d *daemon) kill(t testing.TB) {
	t.Helper()
	if d.savesAtExit {
		harness.Must(t, d.process.Signal(syscall.SIGTERM))
		harness.Eventually(t, func() error {
			if status, _ := d.process.Status(); status == "" {
				return errors.New(d.name + " is running")
			}
			return nil
		})
	}
	_, err := d.process.Kill()
	harness.Must(t, err)
	d.process = nil
}

// Restart is Kill and then Start.
func (s *Server) Restart(t testing.TB) {
	t.Helper()
	s.Kill(t)
	s.Start(t)
}

// Cut drops the packets that arrive for one of the lab's addresses or a guest's, or only for some
// TCP ports there, until mend is called or the test ends.
func Cut(t testing.TB, ip string, ports ...int) (mend func()) {
	t.Helper()
	needLab(t)
	owner := machine.Local
	for _, guest := range guests {
		if ip == guest.IP || ip == guest.SecondIP || ip == guest.IPv6 {
			owner = guest.Machine
		}
	}
	match := "ip daddr " + ip
	if netip.MustParseAddr(ip).Is6() {
		match = "ip6 daddr " + ip
	}
	if len(ports) > 0 {
		match += " tcp dport { " + strings.ReplaceAll(strings.Trim(fmt.Sprint(ports), "[]"), " ", ", ") + " }"
	}
	table := "table inet " + harness.NewName("cut")
	nft := func(rules string) {
		_, err := owner.Run("nft", rules)
		harness.Must(t, err)
	}
	nft(table + " { chain in { type filter hook input priority 0; " + match + " drop; }; }")
	mend = sync.OnceFunc(func() { nft("delete " + table) })
	t.Cleanup(mend)
	return mend
}
