package mobility

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/s3"
)

func TestEachFaultOfATargetIsFoundBeforeABackupMeetsIt(t *testing.T) {
	t.Parallel()
	harness.BackupBinary(t)
	bucket, nas := s3.Start(t), t.TempDir()
	secret := func(key string) string {
		return harness.SecretDir(t, map[string]string{
			"passphrase": "canary", "AWS_ACCESS_KEY_ID": s3.AccessKey, "AWS_SECRET_ACCESS_KEY": key,
		})
	}
	good, rotated := secret(s3.SecretKey), secret(s3.SecretKey)
	http := harness.FreeAddress()
	d := harness.Start(t, harness.Setup{
		Config: fmt.Sprintf(`stores: {disk: {backend: local, path: %s/%s/disk}}
backups:
  good: {endpoint: %q, bucket: hawser, secretDir: %s}
  keys: {endpoint: %[3]q, bucket: hawser, secretDir: %[5]s}
  closed: {endpoint: "http://%s", bucket: hawser, secretDir: %[4]s}
  nas: {path: %[7]s, secretDir: %s}
  path: {path: %[7]s/absent, secretDir: %[4]s}
  secret: {path: %[7]s, secretDir: %[7]s/absent}`, harness.Dir(t), harness.Folder, "http://"+bucket.Address, good, secret("canary2"),
			net.JoinHostPort(harness.LoopbackIP(), "1"), nas, rotated),
		Channel: harness.Direct, Nodes: []harness.Host{{Args: []string{"--http-endpoint", http}}},
		Size: 16 * harness.MiB, Hidden: []string{"canary"},
	})
	_, err := d.Volume(t, harness.Claim{Parameters: directory}).BackUp(t.Context(), "", "nas")
	harness.Must(t, err)
	passphrase := filepath.Join(rotated, "passphrase")
	harness.Must(t, os.WriteFile(passphrase, []byte("canary3"), 0o600))
	defer func() { harness.Must(t, os.WriteFile(passphrase, []byte("canary"), 0o600)) }()

	var seen []adminapi.Target
	d.Controller.Ask(t, adminapi.CheckTargets, struct{}{}, &seen)
	var status string
	for _, target := range seen {
		status += fmt.Sprintf("%s on %s: %s\n", target.Name, target.Node, target.Problem)
	}
	checked, err := d.Node.Hawser("check", "--config", d.Node.ConfigFile)
	if err == nil {
		t.Error("hawser check passed")
	}
	metrics := harness.Metrics(t, http)
	want := func(text, pattern string) {
		t.Helper()
		if d.WantNoSecret(t, "a report", text); !regexp.MustCompile(pattern).MatchString(text) {
			t.Errorf("nothing is like %q in:\n%s", pattern, text)
		}
	}
	for target, cause := range map[string]string{
		"keys": "refused the keys", "closed": "connection refused", "nas": "passphrase",
		"path": "make the directory", "secret": "mount the Secret",
	} {
		want(status, target+" on node1: .*"+cause)
		want(checked, "target "+target+"\n  FAIL .*"+cause)
		want(metrics, `hawser_backup_target_reachable\{target="`+target+`"\} 0`)
	}
	want(status, "good on node1: \n")
	want(checked, "target good\n  ok")
	want(metrics, `hawser_backup_target_reachable\{target="good"\} 1`)
}
