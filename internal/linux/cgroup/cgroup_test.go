package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

func hierarchy(t *testing.T, controllers string, dirs ...string) {
	top := t.TempDir()
	t.Setenv(rootVariable, top)
	err := os.WriteFile(top+"/cgroup.controllers", []byte(controllers), 0o600)
	for _, dir := range dirs {
		err = errors.Join(err, os.MkdirAll(filepath.Join(top, dir), 0o700))
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestAPodIsFoundUnderEitherCgroupDriver(t *testing.T) {
	for _, want := range []string{
		"kubepods/pod1-a", "kubepods/burstable/pod1-a", "k8s/node/kubepods/besteffort/pod1-a",
		"kubepods.slice/kubepods-pod1_a.slice",
		"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_a.slice",
		"kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice/kubelet-kubepods-besteffort-pod1_a.slice",
	} {
		hierarchy(t, "cpu io memory", want, "kubepods/pod1-ab", "system.slice/pod1-a")
		if got, err := OfPod("1-a"); string(got) != want {
			t.Errorf("got %q, error %v; want %s", got, err, want)
		}
	}
}

func TestWhatKeepsAPodFromBeingFoundHasItsKind(t *testing.T) {
	for _, c := range []struct {
		controllers, uid string
		want             fault.Kind
	}{{"io", "2", fault.NotFound}, {"io", "1/..", fault.Invalid}, {"cpu memory", "1", fault.Precondition}} {
		hierarchy(t, c.controllers, "kubepods/pod1")
		if _, err := OfPod(c.uid); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
