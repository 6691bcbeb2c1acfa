//go:build lab

// Package rbd_test runs the RBD adapter against a real Ceph, with guests as nodes and the controller beside Ceph.
package rbd_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/lab"
	"github.com/hawser-csi/hawser/test/sanity"
)

func TestMain(m *testing.M) { lab.Main(m) }

// place is a namespace of the pool rbd, and the user of the same name who may use nothing else.
type place struct{ name, key string }

// newPlace gives the user the caps that docs/reference/backends/rbd.md recommends.
func newPlace(t testing.TB) place {
	t.Helper()
	lab.Ceph.Start(t)
	name := harness.NewName("ns")
	return place{name, admin(t, `rbd namespace create "rbd/$1"
		ceph auth get-or-create-key "client.$1" mon 'profile rbd' osd "profile rbd pool=rbd namespace=$1"`, name)}
}

// admin runs a script as Ceph's administrator.
func admin(t testing.TB, script string, args ...string) string {
	t.Helper()
	return harness.Shell(t, machine.Local, script, args...)
}

func (p place) spec(image string) string { return "rbd/" + p.name + "/" + image }

func config(keys string) string {
	return "cluster: lab\nstores:\n  ceph: {backend: rbd, " + keys + "}\n"
}

// configWithKey keeps the key in a secretDir.
func (p place) configWithKey(t testing.TB, key string) string {
	t.Helper()
	dir := filepath.Join("/lab", harness.NewName("secret"))
	harness.Must(t, errors.Join(os.Mkdir(dir, 0o700), os.WriteFile(dir+"/key", []byte(key), 0o600)))
	return config(fmt.Sprintf("monitors: [%s], namespace: %s, user: %[2]s, secretDir: %s", lab.IP, p.name, dir))
}

// setup makes nodes of the guests. With none, it serves the controller's calls alone.
func (p place) setup(t testing.TB, guests ...int) harness.Setup {
	t.Helper()
	setup := harness.Setup{
		Config:  config(fmt.Sprintf("monitors: [%s], namespace: %s, user: %[2]s", lab.IP, p.name)),
		Secrets: map[string]string{"key": p.key}, Hidden: []string{p.key},
		Size: 32 * harness.MiB, Leftovers: p.objects,
	}
	for _, guest := range lab.Nodes(t, guests...) {
		guest.AtBoot(t, lab.QuickCryptsetup)
		setup.Controller, setup.Nodes = &harness.Host{}, append(setup.Nodes, guest.Host())
	}
	return setup
}

// objects lists every object of every image, those in the trash too.
func (p place) objects() ([]string, error) {
	out, err := machine.Local.Run("rados", "--pool", "rbd", "--namespace", p.name, "ls")
	return slices.DeleteFunc(strings.Fields(out), func(object string) bool {
		return slices.Contains([]string{"rbd_directory", "rbd_trash", "rbd_info", "rbd_children"}, object)
	}), err
}

func imageOf(id string) string { return strings.TrimPrefix(id, "v1:ceph:") }

func backend(t *testing.T, guests ...int) conformance.Backend {
	p := newPlace(t)
	return conformance.Backend{
		New: func(t *testing.T) harness.Setup { return p.setup(t, guests...) },
		Features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
			conformance.GuardsDelete | conformance.OneWriter | conformance.MultiNode | conformance.ChangedBlocks |
			conformance.Encryption | conformance.Portable,
		TrackedBlock: 4 * harness.MiB, // an object
	}
}

func TestConformance(t *testing.T) { conformance.Run(t, backend(t, 1, 2)) }

func TestSanity(t *testing.T) {
	for name, block := range map[string]bool{"filesystem": false, "block": true} {
		t.Run(name, func(t *testing.T) {
			sanity.Run(t, harness.Start(t, newPlace(t).setup(t, 1)), sanity.Options{Block: block, MinPassed: 71})
		})
	}
}

func storm(t *testing.T, twoControllers bool) {
	conformance.Storm(t, backend(t, 1), conformance.Weather{
		Kills: 4, Users: 2, PowerCuts: true, Outages: []func(testing.TB){lab.Ceph.Restart},
		TwoControllers: twoControllers,
	})
}

func TestStorm(t *testing.T)       { storm(t, false) }
func TestRivalsStorm(t *testing.T) { storm(t, true) }
