package nfs

import (
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/tree"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// beforeCut are writers that run a function once a copy has been made, and before it is checked.
type beforeCut func()

func (beforeCut) Raw() bool { return false }
func (b beforeCut) Pause(work func() error) error {
	b()
	return work()
}

// snapshotOfMany returns the snapshot's handle and the path of its data.
func (f fixture) snapshotOfMany(meanwhile func()) (handle, data string) {
	f.fill("source", "source", "delete")
	f.shell(`cd source; mkdir dir; for i in $(seq 300); do echo $i >dir/$i; done
		ln dir/1 hard; ln -s dir/2 link; truncate -s 1M holes; echo end >>holes; chmod 4750 dir/3; sleep 0.05`)
	handle = f.SnapshotHandle("many")
	_, err := f.CreateSnapshot(f.t.Context(), backends.SnapshotRequest{
		Ref: backends.Ref{Handle: handle}, Volume: f.VolumeHandle("source"), Writers: beforeCut(sync.OnceFunc(meanwhile)),
	})
	must(f.t, err)
	return handle, filepath.Join(f.dir, ".hawser/snapshots", handle, "0")
}

func (f fixture) shell(script string, args ...string) string {
	return harness.Shell(f.t, machine.Local, `cd "$1"; shift;`+script, append([]string{f.dir}, args...)...)
}

func (f fixture) restore(snapshot, dir string) error {
	_, err := f.Create(f.t.Context(), backends.CreateRequest{
		Ref: backends.Ref{Handle: f.VolumeHandle(dir)}, Size: 1, Params: params.New(keys{"subDir": dir}),
		Origin: backends.Origin{Snapshot: snapshot},
	})
	return err
}

func (f fixture) wantLikeSource(dir string) {
	f.t.Helper()
	const describe = `cd "$1"; find . -printf '%p %y %m %n %T@ %l\n' | sort; cksum holes dir/*`
	if got, want := f.shell(describe, dir), f.shell(describe, "source"); got != want {
		f.t.Errorf("%s has\n%.500s\nwant\n%.500s", dir, got, want)
	}
}

func TestManySmallFilesAreKeptAsOne(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	snapshot, data := f.snapshotOfMany(func() {})
	whole, err := os.ReadFile(data)
	must(t, errors.Join(err, f.restore(snapshot, "restored")))
	f.wantLikeSource("restored")

	top, err := tree.OpenDir(f.dir)
	must(t, err)
	defer top.Close()
	builder := top.NewBuilder("exported", tree.CopyOptions{})
	must(t, errors.Join(f.Export(t.Context(), backends.ExportRequest{
		Ref:   backends.Ref{Handle: snapshot},
		Begin: func(backends.Shape) (backends.Receiver, error) { return builder, nil },
	}), builder.Close()))
	f.wantLikeSource("exported")

	_, otherData := newFixture(t).snapshotOfMany(func() {})
	other, err := os.ReadFile(otherData)
	must(t, err)
	half := len(whole) / 2
	for how, damaged := range map[string]string{
		"empty": "", "cut short": string(whole[:len(whole)-9]), "rotten": string(whole[:half]) + "rot" + string(whole[half+3:]),
		"another snapshot's": string(other),
	} {
		must(t, os.WriteFile(data, []byte(damaged), 0o600))
		if err := f.restore(snapshot, "refused"); fault.Of(err) != fault.Precondition {
			t.Errorf("%s: got %v, want a final error", how, err)
		}
		f.shell(`test ! -e refused; test -z "$(ls .hawser/work)"`)
	}
}

func TestAPackOfASourceThatChangedDoesNotCount(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	snapshot, _ := f.snapshotOfMany(func() { f.shell(`echo 9 1<>source/dir/7`) })
	must(t, f.restore(snapshot, "restored"))
	f.wantLikeSource("restored")
}
