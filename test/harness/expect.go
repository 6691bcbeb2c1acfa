package harness

import (
	"bytes"
	"crypto/sha256"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

// Sizes, in bytes.
const (
	KiB = 1 << 10
	MiB = 1 << 20
	GiB = 1 << 30
)

// patience bounds every wait. It is long because emulated guests on a busy machine are slow.
const patience = 2 * time.Minute

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantCode ends the test unless err has the gRPC code and mentions each of the texts.
func WantCode(t testing.TB, err error, code codes.Code, texts ...string) {
	t.Helper()
	if status.Code(err) != code {
		t.Fatalf("got %v, want code %v", err, code)
	}
	for _, text := range texts {
		if !strings.Contains(status.Convert(err).Message(), text) {
			t.Fatalf("%v: does not mention %q", err, text)
		}
	}
}

// Eventually ends the test unless check returns nil before long.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := poll(patience, check); err != nil {
		t.Fatalf("still, after %v: %v", patience, err)
	}
}

func poll(limit time.Duration, check func() error) error {
	end := time.Now().Add(limit)
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 500*time.Millisecond) {
		if err := check(); err == nil || time.Now().After(end) {
			return err
		}
		time.Sleep(pause)
	}
}

// Shell returns the trimmed output of a script, and ends the test if it fails.
func Shell(t testing.TB, m *machine.Machine, script string, args ...string) string {
	t.Helper()
	out, err := m.Shell(script, args...)
	Must(t, err)
	return strings.TrimSpace(out)
}

// Pattern returns n bytes that look random and depend only on the label.
func Pattern(label string, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8(sha256.Sum256([]byte(label))).Read(data)
	return data
}

// WantData ends the test unless the file or device holds the bytes at the offset.
func WantData(t testing.TB, m *machine.Machine, path string, offset int64, want []byte) {
	t.Helper()
	got, err := m.ReadAt(path, offset, len(want))
	Must(t, err)
	if !bytes.Equal(got, want) {
		at := 0
		for got[at] == want[at] {
			at++
		}
		t.Fatalf("%s at byte %d: got %.16x, want %.16x", path, offset+int64(at), got[at:], want[at:])
	}
}
