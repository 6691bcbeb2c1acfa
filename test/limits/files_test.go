package limits

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
)

const volume = `apiVersion: v1
kind: PersistentVolume
metadata:
  name: pv-%[1]d
spec:
  capacity:
    storage: 10Gi
  accessModes:
  - ReadWriteOnce
  storageClassName: class-%[1]d
  rbd:
    monitors:
    - 192.0.2.1:6789
    pool: kube
    image: image-%[1]d
    user: kube
    secretRef:
      name: ceph-user
      namespace: shop
`

// numbered repeats a format, with the numbers from zero.
func numbered(count int, format string) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

func fileOf(t testing.TB, text string) string {
	path := filepath.Join(t.TempDir(), "input")
	harness.Must(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// laughs is a list of lists that stands for a thousand million items.
func laughs() string {
	text := "a0: &a0 [x]\n"
	for i := range 9 {
		text += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 10))
	}
	return text
}

// refusals are the inputs that either program must refuse, each with a text of its message.
func refusals() map[string]string {
	long := "a: &a " + strings.Repeat("x", 100<<10) + "\n"
	return map[string]string{
		strings.Repeat("key: value\n", 5000):                "already defined",
		long + "b: [" + strings.Repeat("*a,", 10_000) + "]": "aliases add more",
		laughs(): "aliases add more",
		"a: &a {" + numbered(999, "k%d: v,") + "}\n" + numbered(9999, "b%d: {<<: *a}\n"): "aliases add more",
		strings.Repeat("[", 100_000):       "max depth",
		strings.Repeat("# comment", 5<<20): "larger than the limit",
	}
}

// wantRefusal runs a program on a file. The kernel gives it two seconds of work, which allows for a slow machine,
// and 100 MiB beyond the 90 that Go maps at its start.
func wantRefusal(t *testing.T, input, want string, args ...string) {
	t.Helper()
	cmd := capped(t, []string{"--cpu=2", fmt.Sprint("--data=", (90+100)<<20)}, append(args, fileOf(t, input))...)
	out, _ := cmd.CombinedOutput()
	if cmd.ProcessState.ExitCode() != 1 || !bytes.Contains(out, []byte(want)) || len(out) > 8<<10 {
		t.Errorf("%.40q: %s, and %d bytes where %q was wanted: %.300s", input, cmd.ProcessState, len(out), want, out)
	}
}

func TestConfigsPastALimitAreRefusedCheaply(t *testing.T) {
	hawser, inputs := program(t, "hawser"), refusals()
	inputs[numbered(110_000, "k%x: 1\n")] = "unknown or repeated key"
	inputs["stores:\n a:\n"+numbered(90_000, "  k%x: 1\n")] = "limit of 64 keys"
	inputs["stores:\n"+numbered(90_000, " s%x: {}\n")[:500_000]] = "limit of 1000 stores"
	inputs["stores: {a: {b: ["+strings.Repeat("a,", 500_000)+"]}}"] = "list items"
	inputs["stores: {a: {backend: "+strings.Repeat("x", 900<<10)+"}}"] = "is not one of"
	for input, want := range inputs {
		wantRefusal(t, input, want, append(serve(t, hawser), "--config")...)
	}
}

func TestManifestsPastALimitAreRefusedCheaply(t *testing.T) {
	plugin, inputs, one := program(t, "kubectl-hawser"), refusals(), numbered(1, volume)
	inputs[numbered(1000, volume)] = "a line of --- goes between"
	inputs[numbered(90_000, volume)] = "a line of --- goes between"
	inputs["["+strings.Repeat("a,", 15<<20)+"]"] = "list items"
	inputs[one+numbered(110_000, "k%x: 1\n")] = "unknown field"
	inputs[strings.Replace(one, "10Gi", "1e-999999999", 1)] = "is not a size"
	inputs[strings.Replace(one, "image-0", strings.Repeat("x", 4<<20), 1)] = "limit of 3 MiB"
	inputs[strings.Replace(one, "image-0", strings.Repeat("x", 1<<20), 1)] = "limit of 128 bytes"
	for input, want := range inputs {
		wantRefusal(t, input, want, plugin, "migrate", "-f")
	}
}

// BenchmarkMigrate shows that the cost of a volume does not grow with their number, or with that of the classes.
func BenchmarkMigrate(b *testing.B) {
	const class = "---\n{kind: StorageClass, metadata: {name: c%d}, provisioner: kubernetes.io/rbd,\n" +
		" parameters: {monitors: m, pool: p%[1]d, adminSecretName: admin}}\n"
	plugin := program(b, "kubectl-hawser")
	for _, count := range []int{1000, 10_000, 40_000} {
		path := fileOf(b, numbered(count, "---\n"+volume)+numbered(count/100, class))
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			for b.Loop() {
				harness.Must(b, capped(b, nil, plugin, "migrate", "-f", path).Run())
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*count), "µs/volume")
		})
	}
}
