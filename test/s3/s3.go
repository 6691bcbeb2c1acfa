// Package s3 runs a real S3 server, SeaweedFS, on loopback.
package s3

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// The server's one bucket, and the keys to it.
const (
	Bucket    = "hawser"
	AccessKey = "access"
	SecretKey = "canary-secret-key"
)

// Tools returns the directory of weed and restic, which it installs if need be.
func Tools(t testing.TB) string {
	t.Helper()
	root, err := harness.Root()
	harness.Must(t, err)
	return strings.TrimSpace(harness.Shell(t, machine.Local, `"$1"`, filepath.Join(root, "test/s3/install.sh")))
}

// Server lasts until its test ends.
type Server struct {
	// Address is HOST:PORT, for plain HTTP.
	Address string
	*minio.Client
}

// Start returns once the bucket takes objects.
func Start(t testing.TB) Server {
	t.Helper()
	ip, dir := harness.LoopbackIP(), filepath.Join(harness.Dir(t), "s3")
	s := Server{Address: ip + ":8333"}
	identities := fmt.Sprintf(`{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
		"credentials": [{"accessKey": %q, "secretKey": %q}]}]}`, AccessKey, SecretKey)
	harness.Must(t, os.Mkdir(dir, 0o700))
	harness.Must(t, os.WriteFile(dir+"/identities.json", []byte(identities), 0o600))
	args := []string{
		// weed names its sockets in /tmp after its ports alone, so each gets a /tmp of its own.
		// Unmounts must still propagate to it, or it would keep the disks of other tests mounted.
		"unshare", "--mount", "--propagation", "slave",
		"sh", "-ec", `cd "$1"; mount --bind "$0" /tmp; shift; exec ./weed "$@"`, dir, Tools(t),
		"-logtostderr", "server", "-dir", "/tmp", "-ip", ip, "-ip.bind", ip,
		"-master.telemetry=false", "-master.volumeSizeLimitMB", "2000", "-volume.max", "40",
		"-s3", "-s3.config", "/tmp/identities.json", "-volume.port", "8340", "-s3.port.iceberg", "0",
	}
	process, err := machine.Local.Start(machine.Command{Args: args, Env: []string{"TMPDIR=/tmp"}}, dir+".log")
	harness.Must(t, err)
	t.Cleanup(func() {
		_, _ = process.Kill()
		if t.Failed() {
			log, _ := os.ReadFile(dir + ".log")
			t.Logf("end of the log of weed:\n%s", log[max(0, len(log)-3000):])
		}
	})

	s.Client, err = minio.New(s.Address, &minio.Options{Creds: credentials.NewStaticV4(AccessKey, SecretKey, ""), MaxRetries: 1})
	harness.Must(t, err)
	harness.Eventually(t, func() error {
		if status, _ := process.Status(); status != "" {
			t.Fatalf("weed ended with %s", status)
		}
		_ = s.MakeBucket(t.Context(), Bucket, minio.MakeBucketOptions{}) // the put shows whether it is there
		_, err := s.PutObject(t.Context(), Bucket, "ready", strings.NewReader("yes"), 3, minio.PutObjectOptions{})
		return err
	})
	return s
}
