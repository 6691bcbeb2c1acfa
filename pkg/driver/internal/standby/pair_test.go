package standby_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
	"github.com/hawser-csi/hawser/pkg/driver/internal/standby"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) { harness.Main(m) }

const often = 50 * time.Millisecond

// A pair is two real nodes, whose controller is the test. The volumes are on a, and their standbys on b.
// Each node has the stores disk and other.
type pair struct {
	*harness.Driver
	t     testing.TB
	a, b  *harness.Server
	nodes *peers.Nodes
}

// disks describes the filesystem that each node gets for its stores. With no type they share the test's directory.
type disks struct {
	fsType string
	mib    int
	// config is added to the nodes', and direct leaves out the links that a test can cut.
	config string
	direct bool
	// apart spares a's pods the work of b, which then has its stores in memory and runs only on idle cores.
	apart bool
}

func diskOf(t testing.TB, folder string) string { return filepath.Join(harness.Dir(t), "disk-"+folder) }

func mountDisk(t testing.TB, dir string, d disks) {
	t.Helper()
	mkfs := map[string]string{"ext4": "mkfs.ext4 -qm0", "xfs": "mkfs.xfs -q"}[d.fsType]
	shell(t, `mkdir "$1"; truncate -s "$2"M "$1.img"; `+mkfs+` "$1.img"; mount -o loop "$1.img" "$1"
		losetup --direct-io=on "$(findmnt -no SOURCE "$1")" || true`, dir, strconv.Itoa(d.mib))
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(dir)) })
}

func start(t testing.TB, d disks) *pair {
	t.Helper()
	if d.fsType != "" {
		mountDisk(t, diskOf(t, "node1"), d)
	}
	hosts := make([]harness.Host, 2)
	if dir := diskOf(t, "node2"); d.apart {
		shell(t, `mkdir "$1"; mount -t tmpfs -o size="$2"M none "$1"`, dir, strconv.Itoa(d.mib))
		t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(dir)) })
		hosts[1].Wrapper = []string{"chrt", "--idle", "0"}
	} else if d.fsType != "" {
		mountDisk(t, dir, d)
	}
	const stores = "stores: {disk: {backend: local, path: %s/disk}, other: {backend: local, path: %[1]s/other}}\n"
	setup := harness.Setup{
		Config:     fmt.Sprintf(stores, diskOf(t, harness.Folder)) + d.config,
		Parameters: map[string]string{"store": "disk"}, Size: 16 * harness.MiB,
		Channel: harness.Cuttable, Nodes: hosts,
		Leftovers: func() ([]string, error) { return harness.LocalContents(diskOf(t, "*") + "/*") },
	}
	if d.direct {
		setup.Channel = harness.Direct
	}
	return takeControl(t, harness.Start(t, setup))
}

// takeControl reaches the nodes past their links, so that cutting a link parts only the nodes.
func takeControl(t testing.TB, d *harness.Driver) *pair {
	t.Helper()
	p := &pair{Driver: d, t: t, a: d.Nodes[0], b: d.Nodes[1]}
	d.Controller.Kill(t)
	original := d.Controller.ControllerClient
	d.Controller.ControllerClient = csi.NewControllerClient(router{pair: p})
	channel, err := peers.New(params.New(map[string]string{
		"addresses": p.a.Listen + "," + p.b.Listen, "secretDir": harness.SecretDir(t, d.Issue(harness.ControllerName)),
	}), config.ModeController)
	harness.Must(t, err)
	p.nodes = channel.NewNodes()
	ctx, stop := context.WithCancel(context.Background())
	go p.nodes.Run(ctx)
	t.Cleanup(func() {
		defer stop()
		d.Controller.ControllerClient = original // the harness starts it again, to delete the volumes
		p.dropAll()
	})
	return p
}

// router passes a controller's CSI call to the node that it names.
type router struct {
	grpc.ClientConnInterface
	*pair
}

func (r router) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	node := r.a
	text := fmt.Sprint(request)
	if create, ok := request.(*csi.CreateVolumeRequest); ok {
		text = fmt.Sprint(create.GetAccessibilityRequirements())
	}
	if strings.Contains(text, r.b.Name) {
		node = r.b
	}
	return r.on(node).Node.Invoke(ctx, method, request, reply, options...)
}

func (p *pair) dropAll() {
	for _, node := range p.Nodes {
		if node.Link != nil {
			node.Link.Mend(p.t)
		}
		if node.Process() == nil {
			node.Start(p.t)
		}
		report, err := p.on(node).Report(context.Background())
		for _, kept := range report.Copies {
			err = errors.Join(err, p.on(node).Drop(context.Background(), kept.Volume, true))
		}
		for volume := range report.Allowed {
			err = errors.Join(err, p.on(node).Allow(context.Background(), volume, nil))
		}
		harness.Must(p.t, err)
	}
}

func (p *pair) on(server *harness.Server) (client standby.Client) {
	p.t.Helper()
	harness.Eventually(p.t, func() (err error) {
		if client.Node, err = p.nodes.Living(context.Background(), peers.Key(server.Name), server.Name); err == nil {
			_, err = client.Report(context.Background())
		}
		return err
	})
	return client
}

func ids(volumes []*harness.Volume) (all []string) {
	for _, v := range volumes {
		all = append(all, v.ID)
	}
	return all
}

func (p *pair) setOf(every time.Duration, volumes ...*harness.Volume) standby.Set {
	set := standby.Set{Source: p.a.Address, Every: every}
	for _, v := range volumes {
		set.Members = append(set.Members, standby.Member{Volume: v.ID, Size: v.Capacity})
	}
	return set
}

// keep returns once the standbys are whole.
func (p *pair) keep(every time.Duration, volumes ...*harness.Volume) {
	p.t.Helper()
	copies, err := p.on(p.b).Keep(p.t.Context(), p.setOf(every, volumes...))
	harness.Must(p.t, err)
	for _, kept := range copies {
		harness.Must(p.t, p.on(p.a).Allow(p.t.Context(), kept.Volume, []string{kept.Reader}))
	}
	p.pass(volumes...)
}

// pass asks again while a node that has restarted is not yet reached.
func (p *pair) pass(volumes ...*harness.Volume) {
	p.t.Helper()
	harness.Must(p.t, p.tryPass(volumes...))
}

func (p *pair) tryPass(volumes ...*harness.Volume) error {
	return poll.While(p.t.Context(), time.Minute, fault.Unavailable, func() error {
		return second(p.on(p.b).PassNow(p.t.Context(), ids(volumes)...))
	})
}

func (p *pair) copyOf(v *harness.Volume) standby.Copy {
	p.t.Helper()
	report, err := p.on(p.b).Report(p.t.Context())
	harness.Must(p.t, err)
	for _, kept := range report.Copies {
		if kept.Volume == v.ID {
			return kept
		}
	}
	return standby.Copy{}
}

func (p *pair) await(v *harness.Volume, what string, holds func(standby.Copy) bool) {
	p.t.Helper()
	harness.Eventually(p.t, func() error {
		if kept := p.copyOf(v); !holds(kept) {
			return fmt.Errorf("the standby is not %s: %+v", what, kept)
		}
		return nil
	})
}

// awaitFresh waits until the passes that nobody asks for have caught up with this moment.
func (p *pair) awaitFresh(v *harness.Volume) {
	p.t.Helper()
	since := time.Now()
	harness.Eventually(p.t, func() error {
		waited := time.Since(since)
		if kept := p.copyOf(v); !kept.Whole || kept.Lag >= waited {
			return fmt.Errorf("the standby has not caught up: %+v", kept)
		}
		return nil
	})
}

func (p *pair) seal(volumes ...*harness.Volume) []standby.Copy {
	p.t.Helper()
	sealed, err := p.on(p.b).Seal(p.t.Context(), standby.Seal{Volumes: ids(volumes)})
	harness.Must(p.t, err)
	return sealed
}

func (p *pair) unseal(volumes ...*harness.Volume) {
	p.t.Helper()
	harness.Must(p.t, p.on(p.b).Unseal(p.t.Context(), ids(volumes)...))
}

func snapshotOf(v *harness.Volume) string { return "r1" + strings.TrimPrefix(v.ID, "v1") }

func (p *pair) restoring(v *harness.Volume) harness.Claim {
	claim := v.Claim
	claim.Name, claim.Node, claim.FromSnapshot, claim.Size = harness.NewName("pvc"), p.b, snapshotOf(v), v.Capacity
	return claim
}

// raw runs a pod on a new raw volume, which begins with this much noise.
func (p *pair) raw(sizeMiB, dataMiB int64) *harness.Target {
	p.t.Helper()
	pod := p.Volume(p.t, harness.Claim{Block: true, Size: sizeMiB * harness.MiB}).Mount(p.t, p.a)
	p.scribble(pod, 0, dataMiB)
	return pod
}

func (p *pair) scribble(pod *harness.Target, fromMiB, mib int64) {
	p.t.Helper()
	shell(p.t, `dd if=/dev/urandom of="$1" bs=1M seek="$2" count="$3" iflag=fullblock oflag=direct`,
		pod.Path, fmt.Sprint(fromMiB), fmt.Sprint(mib))
}

func (p *pair) imageOf(v *harness.Volume) string {
	parts := strings.SplitN(v.ID, ":", 3)
	return filepath.Join(diskOf(p.t, filepath.Base(v.Node.Dir)), parts[1], parts[2])
}

// dataOf returns the image on b whose name starts so: a volume's id, or "journal:".
func (p *pair) dataOf(name string) string {
	p.t.Helper()
	records, _ := filepath.Glob(diskOf(p.t, "node2") + "/*/.hawser/records/standby-*")
	for _, path := range records {
		var r struct{ Standby, Path string }
		if text, _ := os.ReadFile(path); json.Unmarshal(text, &r) == nil && strings.HasPrefix(r.Standby, name) {
			return filepath.Join(path, "../../..", r.Path)
		}
	}
	p.t.Fatalf("there is no standby named %s", name)
	return ""
}

func (p *pair) recordOf(v *harness.Volume) string {
	return filepath.Join(p.b.StateDir, "standbys/copies", url.PathEscape(v.ID)+".json")
}

func (p *pair) wantEqual(v *harness.Volume) {
	p.t.Helper()
	shell(p.t, `cmp "$1" "$2"`, p.imageOf(v), p.dataOf(v.ID))
}

func (p *pair) sum(v *harness.Volume) string { return shell(p.t, `cksum <"$1"`, p.dataOf(v.ID)) }

// counter returns a line of a server's /proc/PID/io.
func (p *pair) counter(server *harness.Server, name string) int64 {
	p.t.Helper()
	text, err := os.ReadFile("/proc/" + server.PID(p.t) + "/io")
	harness.Must(p.t, err)
	_, rest, _ := strings.Cut("\n"+string(text), "\n"+name+": ")
	count, err := strconv.ParseInt(strings.Fields(rest)[0], 10, 64)
	harness.Must(p.t, err)
	return count
}

// crash loses all that a filesystem has not synced, and mounts it again. Nothing may be using it.
func crash(t testing.TB, dir string) {
	t.Helper()
	const shutDown, noLogFlush = 0x8004587d, 2
	root, err := os.Open(dir)
	harness.Must(t, err)
	harness.Must(t, errors.Join(unix.IoctlSetPointerInt(int(root.Fd()), shutDown, noLogFlush), root.Close()))
	harness.Must(t, machine.Local.Unmount(dir))
	harness.Eventually(t, func() error { return second(machine.Local.Shell(`mount -o loop "$1.img" "$1"`, dir)) })
}

func shell(t testing.TB, script string, args ...string) string {
	t.Helper()
	return harness.Shell(t, machine.Local, script, args...)
}

func second[T any](_ T, err error) error { return err }

func wantFault(t testing.TB, err error, kind fault.Kind, text string) {
	t.Helper()
	if fault.Of(err) != kind || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v (%s), want %q (%s)", err, fault.Of(err), text, kind)
	}
}
