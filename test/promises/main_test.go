// Package promises provokes, on local disk and through the built binary, the faults that the driver's shared code must withstand.
package promises

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/linux/loop"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) { harness.Main(m) }

// rig is a server on the default store, whose programs a test can replace.
type rig struct {
	*harness.Driver
	t   *testing.T
	bin string
	// once makes a call a single time.
	once context.Context
}

func start(t *testing.T) rig { return startWith(t, harness.Setup{}) }

func startWith(t *testing.T, setup harness.Setup) rig {
	t.Parallel()
	bin := filepath.Join(harness.Dir(t), "bin")
	harness.Must(t, os.Mkdir(bin, 0o755))
	setup.Nodes, setup.Hidden = []harness.Host{{Env: []string{"PATH=" + bin + ":" + os.Getenv("PATH")}}}, []string{canary}
	return rig{harness.Start(t, setup), t, bin, harness.Once(t.Context())}
}

const canary = "canary-Zq81"

// stub replaces a program with a script until the returned function is called. In it, $real is the program and $device its last argument.
func (r rig) stub(program, script string) (restore func()) {
	original, err := exec.LookPath(program)
	harness.Must(r.t, err)
	path := filepath.Join(r.bin, program)
	// A shell writes the file: one that this process had open could be busy in a child.
	r.shell(`printf '%s\n' "$1" >"$2.new"; chmod +x "$2.new"; mv "$2.new" "$2"`, "#!/bin/sh\nreal="+original+"\nfor device; do :; done\n"+script, path)
	return func() { harness.Must(r.t, os.Remove(path)) }
}

func (r rig) shell(script string, args ...string) string {
	r.t.Helper()
	return harness.Shell(r.t, machine.Local, script, args...)
}

func (r rig) path(name string) string { return filepath.Join(harness.Dir(r.t), name) }

func (r rig) awaitFile(path string) {
	r.t.Helper()
	harness.Eventually(r.t, func() error { _, err := os.Stat(path); return err })
}

// disk is a block device that exists without Hawser, and a static volume on it.
type disk struct {
	*harness.Volume
	device, file string
}

// disk prepares its device with a script, which gets it as $1.
func (r rig) disk(size int64, claim harness.Claim, script string) disk {
	return r.diskAt(r.path(harness.NewName("disk")), size, claim, script)
}

func (r rig) diskAt(file string, size int64, claim harness.Claim, script string) disk {
	harness.Must(r.t, errors.Join(os.WriteFile(file, nil, 0o600), os.Truncate(file, size)))
	device, err := loop.Attach(file, loop.Options{Label: filepath.Base(file)})
	harness.Must(r.t, err)
	d := disk{r.Static(filepath.Base(file), map[string]string{"backend": "local", "path": device}, claim), device, file}
	r.t.Cleanup(func() {
		ctx := context.Background()
		harness.Must(r.t, errors.Join(d.Target(r.Node, harness.Pod{}).Unpublish(ctx), d.Unstage(ctx, r.Node)))
		harness.Must(r.t, loop.Detach(ctx, device, func(s loop.Status) bool { return s.Label+s.FailedFile == filepath.Base(file) }))
	})
	r.shell(script+"\nsync $1", device)
	return d
}

func (d disk) checksum(t *testing.T) string {
	file, err := os.Open(d.file)
	harness.Must(t, err)
	defer file.Close()
	sum := sha256.New()
	_, err = io.Copy(sum, file)
	harness.Must(t, err)
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func (r rig) wantMounts(path string, want int) {
	r.t.Helper()
	if mounts, err := machine.Local.Mounts(path); err != nil || len(mounts) != want {
		r.t.Fatalf("%s has %d mounts, not %d: %v", path, len(mounts), want, err)
	}
}

// trace runs strace on the server until stop, which returns what it saw.
func (r rig) trace(args ...string) (stop func() string) {
	strace := exec.Command("strace", append(args, "-f", "-o", r.path("trace"), "-p", r.Node.PID(r.t))...)
	stderr, err := strace.StderrPipe()
	harness.Must(r.t, errors.Join(err, strace.Start()))
	if line, _ := bufio.NewReader(stderr).ReadString('\n'); !strings.Contains(line, "attached") {
		r.t.Fatal(line)
	}
	return func() string {
		_ = strace.Process.Kill() // it may have ended with the server
		_ = strace.Wait()
		return r.shell(`cat "$1"`, r.path("trace"))
	}
}

// startOnPool serves a store that has a filesystem of its own, and returns its path too.
func startOnPool(t *testing.T, fsType, size, keys string) (rig, string) {
	pool := filepath.Join(harness.Dir(t), "pool")
	harness.Shell(t, machine.Local, `mkdir "$1"; truncate -s "$3" "$1.img"; "mkfs.$2" -q "$1.img"; mount -o loop "$1.img" "$1"`,
		pool, fsType, size)
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(pool)) })
	return startWith(t, harness.Setup{Config: "stores: {disk: {backend: local, path: " + pool + ", " + keys + "}}"}), pool
}

func handleOf(id string) string { return id[strings.LastIndex(id, ":")+1:] }

var directoryLayout = map[string]string{"layout": "directory"}
