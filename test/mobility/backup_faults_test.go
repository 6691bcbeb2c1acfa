package mobility

import (
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/test/harness"
)

// faults are what the storm of backups does, in turn.
func (s *storm) faults(t *testing.T, random *rand.Rand, pause func()) []func() {
	return []func(){
		func() {
			for _, server := range s.servers {
				server.Restart(t)
			}
		},
		func() {
			for _, child := range children(t, backup.Verb("")) {
				_ = syscall.Kill(child, syscall.SIGKILL) // it may have ended
			}
		},
		func() {
			s.link.cut.Store(true)
			pause()
			s.link.cut.Store(false)
		},
		func() {
			shell(t, `fallocate -l $(($(stat -f -c '%a * %S' "$1") - 8192)) "$1/filler" || :`, s.nas)
			pause()
			harness.Must(t, os.Remove(s.nas+"/filler"))
		},
		func() { s.lossy.lose(t, random) },
	}
}

// lossyTarget is a directory target that loses objects.
type lossyTarget struct {
	path string

	mu   sync.Mutex
	lost []string
}

// lose removes or cuts short one object of the catalog, and one of each repository.
func (l *lossyTarget) lose(t *testing.T, random *rand.Rand) {
	l.mu.Lock()
	defer l.mu.Unlock()
	dirs, _ := filepath.Glob(l.path + "/volumes/*")
	for _, dir := range append(dirs, l.path+"/catalog") {
		objects, _ := filepath.Glob(dir + "/*.f")
		if objects = withoutLastKeys(objects); len(objects) == 0 {
			continue
		}
		object := objects[random.IntN(len(objects))]
		if info, err := os.Stat(object); err == nil && random.IntN(4) == 0 {
			harness.Must(t, tree.IgnoreMissing(os.Truncate(object, info.Size()/2)))
			l.lost = append(l.lost, "half of "+object[len(l.path):])
		} else {
			harness.Must(t, tree.IgnoreMissing(os.Remove(object)))
			l.lost = append(l.lost, object[len(l.path):])
		}
	}
}

// withoutLastKeys leaves out a repository's keys unless it has two whole copies. Without any, it cannot be told from
// one under another passphrase, and only a person may remove it.
func withoutLastKeys(objects []string) []string {
	keys := slices.DeleteFunc(slices.Clone(objects), func(object string) bool {
		if name := filepath.Base(object); name != "kopia.repository.f" && !strings.HasPrefix(name, "hawser.keys-") {
			return true
		}
		text, _ := os.ReadFile(object)
		return !json.Valid(text)
	})
	if len(keys) > 1 && slices.ContainsFunc(keys, func(key string) bool { return strings.HasSuffix(key, "kopia.repository.f") }) {
		return objects
	}
	return slices.DeleteFunc(objects, func(object string) bool { return slices.Contains(keys, object) })
}

func (l *lossyTarget) losses() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.lost)
}

func (l *lossyTarget) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return fmt.Sprintf("the target has lost %q", l.lost)
}

// wire leads to a server, unless it is cut.
type wire struct {
	net.Listener
	cut atomic.Bool
}

func (w *wire) Write(data []byte) (int, error) {
	if w.cut.Load() {
		return 0, io.ErrClosedPipe
	}
	return len(data), nil
}

func wireTo(t *testing.T, server string) *wire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	w := &wire{Listener: listener}
	pass := func(to, from net.Conn) {
		_, _ = io.Copy(io.MultiWriter(w, to), from)
		_, _ = to.Close(), from.Close()
	}
	go func() {
		for near, err := w.Accept(); err == nil; near, err = w.Accept() {
			if far, err := net.Dial("tcp", server); err == nil {
				go pass(near, far)
				go pass(far, near)
			}
		}
	}()
	return w
}
