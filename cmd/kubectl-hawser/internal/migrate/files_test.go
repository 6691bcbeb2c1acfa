package migrate

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t testing.TB, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func wantText(t testing.TB, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("%q is missing from:\n%s", text, got)
		}
	}
}

// execute runs a command, and returns what it printed. An error is printed too, as main does.
func execute(t testing.TB, c Command) (stdout, stderr string, err error) {
	t.Helper()
	var out, report bytes.Buffer
	c.Stdout, c.Stderr = &out, &report
	if c.Kubeconfig == nil {
		c.Kubeconfig = func() (*rest.Config, error) { return nil, errors.New("no kubeconfig") }
	}
	if err = c.Run(t.Context()); err != nil {
		report.WriteString(err.Error())
	}
	return out.String(), report.String(), err
}

func TestEveryKindConvertsWithoutACluster(t *testing.T) {
	values := filepath.Join(t.TempDir(), "values.yaml")
	stdout, stderr, err := execute(t, Command{Files: []string{"testdata/in-tree.yaml"}, ValuesFile: values})
	must(t, err)
	if want := read(t, "testdata/hawser.yaml"); stdout != want {
		t.Errorf("the objects differ from testdata/hawser.yaml:\n%s", stdout)
	}
	if got, want := read(t, values), read(t, "testdata/values.yaml"); got != want {
		t.Errorf("the values differ from testdata/values.yaml:\n%s", got)
	}
	wantText(t, stderr, read(t, values), "pv/ssd", "Deployment shop/web: volume assets (nfs)", "1 Secret",
		"flocker: fill in endpoint", "portworx: the old objects have no address", "/etc/ceph/keyring")
	if strings.Contains(stdout+stderr, "canary") {
		t.Error("a Secret's value was printed")
	}
}

func TestConvertedObjectsAreLeftAlone(t *testing.T) {
	stdout, stderr, err := execute(t, Command{Files: []string{"testdata/hawser.yaml"}})
	must(t, err)
	if stdout != "" {
		t.Errorf("converted again:\n%s", stdout)
	}
	wantText(t, stderr, "no in-tree volumes", "8 PersistentVolume of another",
		`4 StorageClass of the provisioner "csi.hawser.io"`)
}

func TestOneRefusalStopsNoOtherObject(t *testing.T) {
	broken := "kind: PersistentVolume\nmetadata: {name: broken}\nspec: {nfs: {path: /a}}"
	stdout, stderr, err := execute(t, Command{Files: []string{"-", "testdata/in-tree.yaml"},
		Stdin: strings.NewReader(broken)})
	if err == nil || stdout != read(t, "testdata/hawser.yaml") {
		t.Errorf("got the error %v and the objects:\n%s", err, stdout)
	}
	wantText(t, stderr, "pv/broken: nfs.server is missing", "1 of 13")
}

func TestNamesChooseObjects(t *testing.T) {
	files := []string{"testdata/in-tree.yaml"}
	stdout, _, err := execute(t, Command{Files: files, Names: []string{"db", "storageclass.storage.k8s.io/flex"}})
	must(t, err)
	if got := strings.Count(stdout, "---\n"); got != 2 {
		t.Errorf("got %d objects, want 2:\n%s", got, stdout)
	}
	wantText(t, stdout, "kubernetes-dynamic-pvc-5b1e", "deletion-secret-name: ceph-admin", "storageMode")

	for name, want := range map[string]string{"pv/none": "pv/none was not found", "pod/db": "neither pv/NAME"} {
		_, stderr, _ := execute(t, Command{Files: files, Names: []string{name}})
		wantText(t, stderr, want)
	}
}

func TestTheInputIsNeverOverwritten(t *testing.T) {
	path := filepath.Join(t.TempDir(), "old.yaml")
	must(t, os.WriteFile(path, []byte(oldVolume), 0o600))
	if _, _, err := execute(t, Command{Files: []string{path}, ValuesFile: path}); err == nil ||
		read(t, path) != oldVolume {
		t.Errorf("got the error %v and the file:\n%s", err, read(t, path))
	}
}

func TestAFailedWriteIsAnError(t *testing.T) {
	reader, writer := io.Pipe()
	must(t, reader.Close())
	c := Command{Files: []string{"testdata/in-tree.yaml"}, Stdout: writer, Stderr: io.Discard}
	if err := c.Run(t.Context()); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v, want the write's error", err)
	}
}
