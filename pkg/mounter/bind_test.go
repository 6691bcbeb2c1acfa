package mounter

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// scratchVolume returns a binding of a new directory, and a free target.
func scratchVolume(t *testing.T) (Binding, string) {
	dir := harness.Dir(t)
	source := filepath.Join(dir, "volume")
	harness.Must(t, os.Mkdir(source, 0o755))
	identity, err := Identify(source)
	harness.Must(t, err)
	return Binding{Source: source, Expect: identity}, filepath.Join(dir, "target")
}

func TestSubPathSwappedForASymlinkNeverEscapes(t *testing.T) {
	binding, target := scratchVolume(t)
	outside, directory, link := filepath.Join(harness.Dir(t), "outside"), binding.Source+"/sub", binding.Source+"/link"
	harness.Must(t, errors.Join(os.MkdirAll(outside+"/deep/marker", 0o755), os.MkdirAll(directory+"/deep", 0o755), os.Symlink(outside, link)))
	ctx, stop := context.WithCancel(t.Context())
	var swapper sync.WaitGroup
	swapper.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Renameat2(unix.AT_FDCWD, directory, unix.AT_FDCWD, link, unix.RENAME_EXCHANGE)
		}
	})
	defer swapper.Wait()
	defer stop()

	binding.SubPath = "sub/deep"
	for bound, refused := 0, 0; bound < 2000 || refused < 2000; {
		if err := Bind(binding, target); errors.Is(err, fault.Invalid) {
			refused++
			continue
		} else if err != nil {
			t.Fatal(err)
		}
		bound++
		_, err := os.Stat(target + "/marker")
		harness.Must(t, Unmount(ctx, target, false))
		if err == nil {
			t.Fatalf("bind %d shows a directory outside the volume", bound)
		}
	}
}

func TestMissingSubPathTakesAfterTheRoot(t *testing.T) {
	binding, target := scratchVolume(t)
	harness.Must(t, errors.Join(os.Chown(binding.Source, 0, 4321), unix.Chmod(binding.Source, 0o2777)))
	binding.SubPath, binding.ReadOnly = "a/b", true
	harness.Must(t, Bind(binding, target))
	harness.Must(t, Unmount(t.Context(), target, false))
	for _, made := range []string{"a", "a/b"} {
		var stat unix.Stat_t
		if err := unix.Stat(filepath.Join(binding.Source, made), &stat); err != nil || stat.Gid != 4321 || stat.Mode&0o7777 != 0o2777 {
			t.Errorf("%s has group %d and mode %o: %v", made, stat.Gid, stat.Mode, err)
		}
	}
}

func TestBindRefusesAnotherSource(t *testing.T) {
	binding, target := scratchVolume(t)
	binding.Expect.Inode++
	if err := Bind(binding, target); !errors.Is(err, fault.Precondition) {
		t.Fatalf("got %v", err)
	}
}

func TestUnmountRemovesEveryLayerAndTrustsNoExitStatus(t *testing.T) {
	binding, target := scratchVolume(t)
	for range 3 {
		harness.Must(t, Bind(binding, target))
	}
	unmountCall = func(string, int) error { return nil }
	err := Unmount(t.Context(), target, false)
	unmountCall = unix.Unmount
	if err == nil {
		t.Error("an unmount that did nothing counted as done")
	}
	harness.Must(t, Unmount(t.Context(), target, false))
	harness.Must(t, RemovePoint(target))
}
