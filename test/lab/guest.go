package lab

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// BlankDisk is each guest's spare disk, of 8 GiB. It supports discard.
const BlankDisk = "/dev/vdb"

// Scripts for AtBoot.
const (
	// NFSLocking starts what NFS v3 needs for locks.
	NFSLocking = "rpcbind; rpc.statd --no-notify"

	// Multipath starts multipathd, with timers short enough for a test to wait for.
	Multipath = `printf 'defaults {\n find_multipaths yes\n polling_interval 1\n fast_io_fail_tmo 2\n}\n' >/etc/multipath.conf
		multipathd`

	// LIO readies the kernel's iSCSI target, to be set up in /sys/kernel/config/target or with targetcli.
	LIO = `modprobe -a iscsi_target_mod target_core_iblock target_core_file
		mount -t configfs configfs /sys/kernel/config
		mkdir -p /run/dbus /etc/rtslib-fb-target/pr
		dbus-daemon --system`

	// ThinPool makes BlankDisk the volume group lab, with the thin pool lab/pool.
	ThinPool = `if vgs lab; then vgchange -q -ay lab; else vgcreate -q lab /dev/vdb; lvcreate -q -L 4G -T lab/pool; fi`
)

// A Guest is an emulated machine with Debian's kernel and a running iscsid.
// Its disks keep what was synced through a power cut.
type Guest struct {
	*machine.Machine
	// Name is its host name, which resolves to IP. IQN is its iSCSI initiator name.
	Name, IQN          string
	IP, SecondIP, IPv6 string

	number int

	mu      sync.Mutex
	qemu    *machine.Process
	scripts []string
}

var guests = []*Guest{newGuest(1), newGuest(2), newGuest(3)}

func newGuest(n int) *Guest {
	return &Guest{
		// The agent has a subnet to itself, so that no Cut affects it.
		Machine: machine.At(fmt.Sprint("203.0.113.1", n)),
		Name:    fmt.Sprint("node", n), IQN: fmt.Sprint("iqn.2000-01.test.lab:node", n),
		IP: fmt.Sprint(IP, n), SecondIP: fmt.Sprint(SecondIP, n), IPv6: fmt.Sprint(IPv6, n),
		number: n,
	}
}

// Node returns guest 1, 2 or 3, which it boots if need be.
func Node(t testing.TB, number int) *Guest {
	t.Helper()
	return Nodes(t, number)[0]
}

// Nodes is Node for several guests, which boot side by side.
func Nodes(t testing.TB, numbers ...int) []*Guest {
	t.Helper()
	needLab(t)
	var nodes []*Guest
	var boots errgroup.Group
	for _, number := range numbers {
		guest := guests[number-1]
		nodes = append(nodes, guest)
		boots.Go(guest.PowerOn)
		t.Cleanup(func() {
			if t.Failed() {
				kernelLog, _ := guest.Shell("dmesg | tail -n 20")
				t.Logf("end of the kernel log of %s:\n%s", guest.Name, kernelLog)
			}
		})
	}
	harness.Must(t, boots.Wait())
	return nodes
}

// Host describes the guest to the harness, as a place to run a server.
func (g *Guest) Host() harness.Host {
	return harness.Host{Machine: g.Machine, Name: g.Name, PowerOff: g.PowerOff, PowerOn: g.PowerOn}
}

// AtBoot runs a script now and after every later boot. Giving the same script again does nothing.
func (g *Guest) AtBoot(t testing.TB, script string) {
	t.Helper()
	g.mu.Lock()
	defer g.mu.Unlock()
	if !slices.Contains(g.scripts, script) {
		harness.Shell(t, g.Machine, script)
		g.scripts = append(g.scripts, script)
	}
}

// PowerOn boots the guest unless it is running.
func (g *Guest) PowerOn() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.qemu != nil {
		return nil
	}
	log := "/lab/log/" + g.Name
	command := machine.Command{Args: []string{"/lab/scripts/guest.sh", fmt.Sprint(g.number)}}
	qemu, err := machine.Local.Start(command, log)
	if err != nil {
		return err
	}
	if err := g.awaitAgent(qemu); err != nil {
		_, killErr := qemu.Kill()
		return fmt.Errorf("booting %s: %w\n%s", g.Name, errors.Join(err, killErr), tail(log))
	}
	g.qemu = qemu
	for _, script := range g.scripts {
		if _, err := g.Shell(script); err != nil {
			return err
		}
	}
	return nil
}

func (g *Guest) awaitAgent(qemu *machine.Process) error {
	for end := time.Now().Add(5 * time.Minute); ; time.Sleep(200 * time.Millisecond) {
		if status, _ := qemu.Status(); status != "" {
			return errors.New("QEMU ended: " + status)
		}
		if _, err := g.Stat("/"); err == nil || time.Now().After(end) {
			return err
		}
	}
}

// PowerOff pulls the guest's plug. If a server of the harness runs there, use its CutPower instead.
func (g *Guest) PowerOff() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.qemu == nil {
		return nil
	}
	_, err := g.qemu.Kill()
	g.qemu = nil
	g.Disconnect()
	return err
}

// Freeze stops the guest's processor, as in a hang, until thaw is called or the test ends.
func (g *Guest) Freeze(t testing.TB) (thaw func()) {
	t.Helper()
	g.mu.Lock()
	defer g.mu.Unlock()
	qemu := g.qemu
	harness.Must(t, qemu.Signal(syscall.SIGSTOP))
	thaw = sync.OnceFunc(func() { _ = qemu.Signal(syscall.SIGCONT) })
	t.Cleanup(thaw)
	return thaw
}
