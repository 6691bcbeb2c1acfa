package s3

import (
	"fmt"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
)

// Restic runs a shell script in which the command restic uses one repository.
type Restic func(script string, args ...string)

// NewRestic keeps the repository under this prefix of the bucket at an address.
func NewRestic(t testing.TB, address, prefix string) Restic {
	const setUp = `export PATH="$1:$PATH" RESTIC_REPOSITORY="$2" RESTIC_PASSWORD=secret RESTIC_CACHE_DIR="$3"
		export AWS_ACCESS_KEY_ID="$4" AWS_SECRET_ACCESS_KEY="$5"; shift 5; `
	settings := []string{
		Tools(t), fmt.Sprintf("s3:http://%s/%s/%s", address, Bucket, prefix), harness.Dir(t) + "/cache", AccessKey, SecretKey,
	}
	return func(script string, args ...string) {
		t.Helper()
		harness.Shell(t, machine.Local, setUp+script, append(settings, args...)...)
	}
}
