package promises

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/pkg/driver"
	"github.com/hawser-csi/hawser/test/harness"
)

// wantProblem checks that the health call and `hawser volumes` both give the reason, or both give none.
func (r rig) wantProblem(v *harness.Volume, reason string) {
	r.t.Helper()
	entries, err := v.Target(r.Node, harness.Pod{}).Health(r.once)
	harness.Must(r.t, err)
	table, err := r.Node.Hawser("volumes", "--state-dir", r.Node.StateDir)
	harness.Must(r.t, err)
	if reason == "" && (len(entries) > 0 || !strings.Contains(table, " ok ")) || !strings.Contains(fmt.Sprint(entries), reason) || !strings.Contains(table, reason) {
		r.t.Fatalf("want %q, got %v and\n%s", reason, entries, table)
	}
}

// serveMetrics restarts the server with a port, and returns what checks a scrape.
func (r rig) serveMetrics() (want func(lines ...string) string) {
	// An address of its own keeps another test from taking the port meanwhile.
	pid := os.Getpid()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.77.%d.%d:0", pid%256, addresses.Add(1)))
	harness.Must(r.t, errors.Join(err, listener.Close()))
	r.Node.Args = []string{"--http-endpoint", listener.Addr().String()}
	r.Node.Restart(r.t)
	get := func(path string) (string, error) {
		reply, err := http.Get("http://" + listener.Addr().String() + path)
		if err != nil {
			return "", err
		}
		defer reply.Body.Close()
		body, err := io.ReadAll(reply.Body)
		return string(body), err
	}
	harness.Eventually(r.t, func() error { _, err := get("/healthz"); return err })
	return func(lines ...string) string {
		r.t.Helper()
		scrape, err := get("/metrics")
		for _, line := range lines {
			if err != nil || !strings.Contains(scrape, "\n"+line) {
				r.t.Fatalf("%q is missing (%v) from:\n%s", line, err, scrape)
			}
		}
		return scrape
	}
}

var addresses atomic.Int32

func TestMetricsAndVolumesShowWhatTheKernelDoes(t *testing.T) {
	r := start(t)
	wantMetrics := r.serveMetrics()
	v := r.Volume(t, harness.Claim{})
	v.Mount(t, r.Node).Write(t, "data")
	reader := v.Publish(t, r.Node, harness.Pod{Name: "reader", ReadOnly: true})
	scrape := wantMetrics(`hawser_call_duration_seconds_count{code="OK",method="NodePublishVolume",store="local"} 2`, "hawser_calls_in_flight 0",
		"hawser_oldest_call_age_seconds 0", `hawser_staged_volumes{store="local"} 1`, `hawser_store_reachable{store="local"} 1`,
		`hawser_store_capacity_available_bytes{store="local"}`, `hawser_fences_total{store="local"} 0`)
	if strings.Contains(scrape, v.ID) || strings.Contains(scrape, "hawser_unhealthy_volumes") {
		t.Error(scrape)
	}

	text, err := r.Node.Hawser("volumes", "--state-dir", r.Node.StateDir, "-o", "json")
	var reports []driver.Report
	harness.Must(t, errors.Join(err, json.Unmarshal([]byte(text), &reports)))
	if got := reports[0]; len(reports) != 1 || got.ID != v.ID || got.Store != "local" || !strings.HasPrefix(got.Source, "/dev/loop") ||
		got.Used == 0 || got.Size <= got.Used || len(got.Targets) != 2 ||
		got.Targets[1].Path != reader.Path || !got.Targets[1].ReadOnly {
		t.Error(text)
	}

	harness.Must(t, unix.Unmount(reader.Path, 0))
	r.wantProblem(v, "MountLost")
	wantMetrics(`hawser_unhealthy_volumes{reason="MountLost",store="local"} 1`)
	harness.Must(t, reader.Publish(r.once))
	r.wantProblem(v, "")

	harness.Must(t, os.Rename(r.Node.StateDir+"/local/.hawser", r.path("away")))
	r.wantProblem(v, "Store")
	wantMetrics(`hawser_store_reachable{store="local"} 0`)
	r.wantStorageProblems(1)
	harness.Must(t, os.Rename(r.path("away"), r.Node.StateDir+"/local/.hawser"))
	r.wantStorageProblems(0)
}

func (r rig) wantStorageProblems(want int) {
	r.t.Helper()
	if health, err := r.Node.NodeGetStorageHealth(r.once, &csi.NodeGetStorageHealthRequest{}); err != nil || len(health.GetBackendHealth()) != want {
		r.t.Fatalf("got %v, %v", health, err)
	}
}

func TestFilesystemThatHitAnErrorIsReported(t *testing.T) {
	// Some kernels do not say that the filesystem has stopped, and then give the same reason for both.
	for behaviour, reason := range map[string]string{"remount-ro": "Filesystem", "continue": "FilesystemErrors"} {
		t.Run(behaviour, func(t *testing.T) {
			r := start(t)
			d := r.disk(small, harness.Claim{MountFlags: []string{"errors=" + behaviour}}, "")
			target := d.Mount(t, r.Node)
			r.shell(`cd /sys/fs/ext4/${1#/dev/}; echo test >trigger_fs_error; until grep -qv '^0' errors_count; do sleep 0.01; done`, d.device)
			r.wantProblem(d.Volume, reason)
			target.Unmount(t)
			d.Mount(t, r.Node).Write(t, "again")
			r.wantProblem(d.Volume, "")
		})
	}
}

// fuseServer is an empty filesystem whose server can stop answering, or die.
type fuseServer struct {
	silent atomic.Bool
	// unanswered counts the threads that wait for it.
	unanswered atomic.Int32
	die        func()
}

func (r rig) mountFUSE(dir string) *fuseServer {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	harness.Must(r.t, errors.Join(err, os.Mkdir(dir, 0o755), unix.Mount("test", dir, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fd))))
	device := os.NewFile(uintptr(fd), "fuse")
	server := &fuseServer{die: func() { _ = device.Close() }}
	go server.serve(device)
	r.t.Cleanup(func() { server.die(); harness.Must(r.t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return server
}

func (s *fuseServer) serve(device *os.File) {
	const getattr, statfs, initialise, interrupt = 3, 17, 26, 36
	order, request := binary.NativeEndian, make([]byte, 1<<17)
	for _, err := device.Read(request); err == nil; _, err = device.Read(request) {
		opcode := order.Uint32(request[4:])
		reply := make([]byte, 16+map[uint32]int{getattr: 104, statfs: 80, initialise: 24}[opcode])
		order.PutUint32(reply, uint32(len(reply)))
		copy(reply[8:], request[8:16])
		switch {
		case opcode == interrupt:
			continue
		case s.silent.Load():
			s.unanswered.Add(1)
			continue
		case opcode == initialise:
			order.PutUint32(reply[16:], 7)
			order.PutUint32(reply[20:], 22)
		case opcode == getattr:
			order.PutUint64(reply[32:], 1)
			order.PutUint32(reply[92:], unix.S_IFDIR|0o755)
		case opcode != statfs:
			order.PutUint32(reply[4:], ^uint32(unix.ENOSYS)+1)
		}
		_, _ = device.Write(reply)
	}
}

func TestSilentServerStallsNothingElse(t *testing.T) {
	r := start(t)
	server := r.mountFUSE(r.path("fuse"))
	v := r.Static("fuse", map[string]string{"backend": "local", "path": r.path("fuse")}, harness.Claim{})
	target := v.Mount(t, r.Node)
	server.silent.Store(true)
	defer server.die()

	var callers sync.WaitGroup
	for range 100 {
		callers.Go(func() {
			ctx, cancel := context.WithTimeout(r.once, time.Second)
			defer cancel()
			if usage, err := target.Usage(ctx, csi.VolumeUsage_BYTES); err == nil {
				t.Errorf("a silent server gave %v", usage)
			}
		})
	}
	callers.Wait()
	if blocked := server.unanswered.Load(); blocked > 1 {
		t.Errorf("%d threads wait for one mount", blocked)
	}
	entries, err := target.Health(r.once)
	if err != nil || !strings.Contains(fmt.Sprint(entries), "NotResponding") {
		t.Errorf("got %v, %v", entries, err)
	}
	r.Volume(t, harness.Claim{}).Mount(t, r.Node).Write(t, "meanwhile")
	target.Unmount(t)
}

func TestMountOfADeadServerIsRemoved(t *testing.T) {
	r := start(t)
	server := r.mountFUSE(r.path("fuse"))
	v := r.Static("fuse", map[string]string{"backend": "local", "path": r.path("fuse")}, harness.Claim{})
	target := v.Mount(t, r.Node)
	server.die()
	harness.Eventually(t, func() error {
		if _, err := target.Usage(r.once, csi.VolumeUsage_BYTES); status.Code(err) != codes.FailedPrecondition {
			return fmt.Errorf("stats gave %w", err)
		}
		return nil
	})
	r.wantProblem(v, "MountBroken")
	target.Unmount(t)
	if _, err := os.Lstat(target.Path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the target gives %v", err)
	}
}

func TestVolumeOnAFailedDiskCanBeUnstaged(t *testing.T) {
	r := start(t)
	hostDisk := r.Volume(t, harness.Claim{FsType: "xfs", Size: forXFS}).Mount(t, r.Node)
	r.Node.Config = "stores: {local: {backend: local, path: " + r.Node.StateDir + "/local}, failing: {backend: local, path: " + hostDisk.Path + "}}"
	r.Node.Restart(t)
	request := r.Static("", nil, harness.Claim{Name: "doomed", Size: small, Parameters: map[string]string{"store": "failing"}}).CreateRequest()
	created, err := r.Node.CreateVolume(r.once, request) // not through the harness, which would expect to delete it
	harness.Must(t, err)
	target := r.Static(created.GetVolume().GetVolumeId(), nil, harness.Claim{}).Mount(t, r.Node)
	r.shell(`xfs_io -x -c shutdown "$1"`, hostDisk.Path)
	target.Unmount(t)
	hostDisk.Unmount(t) // which a loop device left on it would prevent
}
