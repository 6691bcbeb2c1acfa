//go:build long

package mobility

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/s3"
)

// TestStockKopiaRestores follows docs/internals/backup-format.md, with no Hawser. The repositories are of release 0.2.0,
// of today's, and from after a change of the passphrase.
func TestStockKopiaRestores(t *testing.T) {
	const next = "canary, the next"
	built, err := exec.Command("go", "tool", "-C", "kopia", "-n", "kopia").Output()
	harness.Must(t, err)
	kopia := strings.TrimSpace(string(built))
	_, nas := directoryTarget(t)
	server, secret := s3.Start(t), harness.SecretDir(t, s3Secret())
	n := startUpgradable(t, fmt.Sprintf(`s3: {endpoint: "http://%s", bucket: %s, prefix: prod, secretDir: %s}, `+
		"nas: {path: %s, secretDir: %[3]s}", server.Address, s3.Bucket, secret, nas))
	image, sum := n.large(t, 70)
	backUp(t, image, "s3")
	n.Upgrade(t)
	files := n.Volume(t, harness.Claim{Parameters: directory}).Mount(t, n.Node)
	shell(t, plant, files.Path)
	// Stock kopia must also read a repository that the next backup has had to mend.
	backUp(t, files.Volume, "nas")
	shell(t, `cd "$1"/volumes/*; rm p*.f q*.f kopia.*`, nas)
	backUp(t, files.Volume, "nas")
	hold(t, secret, next, passphrase)
	backUp(t, image, "s3")

	all := n.list(t)
	if len(all) != 3 {
		t.Fatalf("the targets list %+v", all)
	}
	for _, b := range all {
		dir := filepath.Join(harness.Dir(t), filepath.Base(b.Repository)+"-restored")
		password, other := passphrase, next
		if strings.HasSuffix(b.Repository, ".1.0") {
			password, other = next, passphrase
		}
		try := func(password string, args ...string) (string, error) {
			return machine.Local.Run(append([]string{"sh", "-ec", `export KOPIA_PASSWORD="$1" KOPIA_CHECK_FOR_UPDATES=false
				export HOME="$0.home" XDG_CACHE_HOME="$0.cache"; shift; "$@" 2>"$0.log" || { cat "$0.log" >&2; exit 1; }`,
				dir, password, kopia, "--config-file", dir + ".json"}, args...)...)
		}
		run := func(args ...string) string {
			out, err := try(password, args...)
			harness.Must(t, err)
			return out
		}
		connect := []string{"repository", "connect", "filesystem", "--readonly", "--path", filepath.Join(nas, b.Repository)}
		if b.Target == "s3" {
			connect = []string{"repository", "connect", "s3", "--readonly", "--endpoint", server.Address, "--disable-tls",
				"--bucket", s3.Bucket, "--prefix", "prod/" + b.Repository + "/",
				"--access-key", s3.AccessKey, "--secret-access-key", s3.SecretKey}
		}
		if _, err := try(other, connect...); err == nil || !strings.Contains(err.Error(), "invalid repository password") {
			t.Errorf("in %s, the other passphrase gave %v", b.Repository, err)
		}
		run(connect...)
		var snapshots []struct{ ID string }
		harness.Must(t, json.Unmarshal([]byte(run("snapshot", "list", "--all", "--json")), &snapshots))
		run("snapshot", "verify")
		run("restore", "--write-sparse-files", snapshots[0].ID, dir)
		if !b.Files {
			if shell(t, `cksum <"$1/volume.img"`, dir) != sum {
				t.Error("the image differs")
			}
			continue
		}
		const kept = `cd "$1"; cksum sub/file link sub/deep/link sparse large nothing .kopiaignore cache/*; cat not*all | wc -c
			readlink absolute relative; stat -c '%n %a %u:%g' sub empty; stat -c '%n %a %u:%g %Y' sub/file large`
		if got, want := shell(t, kept, dir+"/files"), shell(t, kept, files.Path); got != want {
			t.Errorf("got\n%s\nwant\n%s", got, want)
		}
	}
}
