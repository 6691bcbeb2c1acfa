// Package mobility tests data that leaves its store: for another store, another node, or a backup.
package mobility

import (
	"flag"
	"fmt"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

func TestMain(m *testing.M) {
	// These tests spend much of their time waiting for retries and faults. The flag -parallel still overrides this.
	_ = flag.Set("test.parallel", fmt.Sprint(runtime.GOMAXPROCS(0)+1))
	harness.Main(m)
}

// node is a server with the local stores disk and other.
type node struct {
	*harness.Driver
	dir string
}

// startNode adds extra to the config.
func startNode(t testing.TB, name, extra string, args ...string) node {
	t.Helper()
	dir := filepath.Join(harness.Dir(t), "disks-"+name)
	const stores = "stores: {disk: {backend: local, path: %s/disk}, other: {backend: local, path: %[1]s/other}}\n"
	return node{dir: dir, Driver: harness.Start(t, harness.Setup{
		Config: fmt.Sprintf(stores, dir) + extra, Parameters: map[string]string{"store": "disk"}, Size: 32 * harness.MiB,
		Nodes: []harness.Host{{Name: name, Folder: name, Args: args}}, Hidden: []string{"canary"},
		Leftovers: func() ([]string, error) { return harness.LocalContents(dir + "/*") },
	})}
}

func wantEmpty(t *testing.T, stores string) {
	t.Helper()
	harness.Eventually(t, func() error {
		left, err := harness.LocalContents(stores)
		if len(left) > 0 {
			return fmt.Errorf("the store holds %q", left)
		}
		return err
	})
}

func shell(t testing.TB, script string, args ...string) string {
	t.Helper()
	return harness.Shell(t, machine.Local, script, args...)
}

var (
	directory = map[string]string{"layout": "directory"}
	inOther   = map[string]string{"store": "other"}
)

func snapshot(t testing.TB, v *harness.Volume) string {
	t.Helper()
	taken, err := v.Snapshot(t.Context(), "")
	harness.Must(t, err)
	return taken.GetSnapshotId()
}

// plant makes all that a copy could lose, and all that a backup tool might be told to leave out.
const plant = `cd "$1"
mkdir -p sub/deep cache empty; echo text >sub/file; ln sub/file link; ln sub/file sub/deep/link
ln -s /etc/passwd absolute; ln -s sub relative; mkfifo pipe; mknod null c 1 3; : >nothing
truncate -s 1G sparse; echo middle | dd of=sparse bs=1M seek=500 conv=notrunc status=none
head -c 3500000 /dev/urandom >large; printf x >"$(printf 'not\377text\nat all')"; printf y >"$(printf 'not\376text\nat all')"
echo '*' >.kopiaignore; echo 'Signature: 8a477f597d28d172789f06886806bc55' >cache/CACHEDIR.TAG; echo kept >cache/kept
chown 1234:5678 sub/file empty; chown -h 7:7 relative; chmod 4755 large; chmod 2750 sub; chmod 0 nothing
setfattr -n user.colour -v 0x00ff sub/file; setfattr -n user.root -v yes .
setfacl -m u:99:rw sub/file; setfacl -d -m g:98:rx sub/deep
touch -d '1969-07-20 20:17:40.123456789' large; touch -h -d 2001-01-01 relative sub .`

// describe prints what plant made, and that the sparse file still is.
func describe(t testing.TB, dir string) string {
	t.Helper()
	return shell(t, `cd "$1"; export LC_ALL=C
		find . -type d -printf '%p %M %U:%G %T@\n' -o -printf '%p %M %U:%G %T@ %s %n %l\n' | sort | cat -v
		find . -print0 | sort -z | xargs -0 getfattr -h -d -m - -e hex | cat -v; stat -c %t:%T null
		find . -type f -print0 | sort -z | xargs -0 cksum | cat -v; [ "$(stat -c %b sparse)" -lt 4200 ]`, dir)
}
