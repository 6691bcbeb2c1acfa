package mobility

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/s3"
)

// startUpgradable starts release 0.2.0 with one store.
func startUpgradable(t *testing.T, targets string) node {
	harness.BackupBinary(t)
	dir := filepath.Join(harness.Dir(t), "disks")
	return node{dir: dir, Driver: harness.Start(t, harness.Setup{
		Config:  fmt.Sprintf("stores: {disk: {backend: local, path: %s/disk}}\nbackups: {%s}", dir, targets),
		Release: harness.V020, Size: 32 * harness.MiB, Hidden: []string{"canary"},
		Leftovers: func() ([]string, error) { return harness.LocalContents(dir + "/*") },
	})}
}

func hold(t *testing.T, secretDir, current, previous string) {
	harness.Must(t, os.WriteFile(secretDir+"/passphrase", []byte(current+"\n"), 0o600))
	harness.Must(t, os.WriteFile(secretDir+"/previousPassphrase", []byte(previous+"\n"), 0o600))
}

func TestThePassphraseOfTheLastReleaseIsChanged(t *testing.T) {
	t.Parallel()
	const next = "canary, the next"
	_, nas := directoryTarget(t)
	secret, once := harness.SecretDir(t, s3Secret()), harness.Once(t.Context())
	n := startUpgradable(t, fmt.Sprintf("nas: {path: %s, secretDir: %s}", nas, secret))
	source := n.Volume(t, harness.Claim{}).Mount(t, n.Node)
	source.Write(t, "old")
	old := backUp(t, source.Volume, "nas")
	n.Upgrade(t)
	const contents = `cd "$1"; find . -type f | sort | xargs cksum`
	before := shell(t, contents, nas)

	hold(t, secret, next, "")
	harness.WantCode(t, n.DeleteSnapshot(once, old), codes.Unauthenticated, "previousPassphrase")
	if shell(t, contents, nas) != before {
		t.Error("a passphrase that opens nothing changed the target")
	}

	hold(t, secret, next, passphrase)
	source.Write(t, "new")
	later := backUp(t, source.Volume, "nas")

	hold(t, secret, passphrase, "") // as on a node that the new Secret has not reached
	_, err := source.Volume.BackUp(once, "", "nas")
	harness.WantCode(t, err, codes.Unauthenticated, "since its passphrase was changed")
	_, err = n.Create(once, harness.Claim{FromSnapshot: later})
	harness.WantCode(t, err, codes.Unauthenticated, "does not open")

	hold(t, secret, next, "")
	n.Volume(t, harness.Claim{FromSnapshot: old}).Mount(t, n.Node).Want(t, "old")
	n.Volume(t, harness.Claim{FromSnapshot: later}).Mount(t, n.Node).Want(t, "new")
}

// throughAProxy has the server reach S3 and STS only by HTTP_PROXY. The keys in its environment would work.
func throughAProxy(t *testing.T, server s3.Server) {
	front := server.Front(t)
	front.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Host == s3.Host && s3.Refuse(w, r, http.StatusForbidden, "SecondLevelDomainForbidden", "")
	})
	secret := harness.SecretDir(t, map[string]string{"passphrase": passphrase})
	target := fmt.Sprintf(`{endpoint: "http://%s", bucket: %s, prefix: proxied, secretDir: %s, addressing: virtual,
		webIdentity: {endpoint: "http://%s", role: %q, tokenFile: %s/token}}`,
		s3.Host, s3.Bucket, secret, s3.STSHost, s3.Role, harness.SecretDir(t, map[string]string{"token": "canary-token"}))
	harness.BackupBinary(t)
	dir := filepath.Join(harness.Dir(t), "disk")
	d := harness.Start(t, harness.Setup{
		Config: fmt.Sprintf("stores: {disk: {backend: local, path: %s}}\nbackups: {s3: %s}", dir, strings.ReplaceAll(target, "\t", " ")),
		Nodes: []harness.Host{{Env: []string{
			"HTTP_PROXY=" + front.URL, "NO_PROXY=", "no_proxy=",
			"AWS_ACCESS_KEY_ID=" + s3.AccessKey, "AWS_SECRET_ACCESS_KEY=" + s3.SecretKey,
		}}},
		Size: 32 * harness.MiB, Hidden: []string{"canary"},
		Leftovers: func() ([]string, error) { return harness.LocalContents(dir) },
	})
	source := d.Volume(t, harness.Claim{}).Mount(t, d.Node)
	source.Write(t, "data")
	_, err := source.Volume.BackUp(harness.Once(t.Context()), "", "s3")
	harness.WantCode(t, err, codes.Unauthenticated, "InvalidIdentityToken")
	front.Trust("canary-token")
	d.Volume(t, harness.Claim{FromSnapshot: backUp(t, source.Volume, "s3")}).Mount(t, d.Node).Want(t, "data")
}
