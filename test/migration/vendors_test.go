package migration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/sim/flockersim"
	"github.com/hawser-csi/hawser/test/sim/portworxsim"
	"github.com/hawser-csi/hawser/test/sim/scaleiosim"
)

func TestMain(m *testing.M) {
	harness.Sandbox{Enter: func(scratch string) (string, error) {
		Plugin = filepath.Join(scratch, Plugin)
		return scratch, harness.BuildStatic("./cmd/kubectl-hawser", Plugin)
	}}.Main(m)
}

const secured = `metadata: {name: old, annotations: {openstorage.io/auth-secret-name: token}}`

func secretDir(t *testing.T, data map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for key, value := range data {
		harness.Must(t, os.WriteFile(filepath.Join(dir, key), []byte(value), 0o600))
	}
	return dir
}

// wantFreed deletes the volume. A bystander must be all that the backend has left.
func wantFreed(t *testing.T, v Volume, d *harness.Driver, volumes func() []string) {
	t.Helper()
	v.Delete(t, d)
	harness.Eventually(t, func() error {
		if left := volumes(); len(left) != 1 || left[0] != "bystander" {
			return fmt.Errorf("the backend has %q", left)
		}
		return nil
	})
}

func TestScaleIO(t *testing.T) {
	array := scaleiosim.Start(t, scaleiosim.Options{Dir: harness.Dir(t)})
	node := array.AddNode("node1")
	array.Seed("bystander", 8*harness.GiB, nil)
	array.Seed("k8svol-0a1b2c3d4e5", 8*harness.GiB, Files)

	v := Convert(t, PV("ReadWriteOnce", fmt.Sprintf(
		"scaleIO: {gateway: %q, system: %s, protectionDomain: %s, storagePool: %s, volumeName: k8svol-0a1b2c3d4e5, secretRef: {name: login}}",
		array.URL+"/api", scaleiosim.System, scaleiosim.Domain, scaleiosim.Pool,
	)), Secrets{"shop/login": {"username": scaleiosim.Username, "password": scaleiosim.Password}})
	d := harness.Start(t, harness.Setup{Config: v.Config(t, map[string]any{"drvCfg": node["drvCfg"], "deviceDir": node["deviceDir"]})})
	v.WantIntact(t, d)
	v.Grow(t, d, 16*harness.GiB)
	wantFreed(t, v, d, array.Volumes)
}

func TestPortworx(t *testing.T) {
	for name, secure := range map[string]bool{"open, by id": false, "secured, by name": true} {
		t.Run(name, func(t *testing.T) {
			cluster := portworxsim.Start(t, portworxsim.Options{Dir: harness.Dir(t), Secure: secure})
			node := cluster.AddNode("node1")
			cluster.Seed("bystander", harness.GiB, nil)
			id := cluster.Seed("pvc-old", harness.GiB, Files)

			text := PV("ReadWriteOnce", "portworxVolume: {volumeID: "+id+"}")
			keys := map[string]any{"endpoint": cluster.URL, "nodeEndpoint": node["nodeEndpoint"], "mountDir": node["mountDir"]}
			if secure {
				text = strings.NewReplacer("metadata: {name: old}", secured, id, "pvc-old").Replace(text)
				keys["secretDir"] = secretDir(t, cluster.Secrets())
			}
			v := Convert(t, text, Secrets{"shop/token": cluster.Secrets()})
			d := harness.Start(t, harness.Setup{Config: v.Config(t, keys)})
			v.WantIntact(t, d)
			v.Grow(t, d, 2*harness.GiB)
			wantFreed(t, v, d, cluster.Volumes)
		})
	}
}

func TestFlocker(t *testing.T) {
	for _, field := range []string{"datasetUUID", "datasetName"} {
		t.Run(field, func(t *testing.T) {
			cluster := flockersim.Start(t, flockersim.Options{Dir: harness.Dir(t)})
			cluster.AddNode("old-home")
			node := cluster.AddNode("node1")
			cluster.Seed("bystander", 64*harness.MiB, nil)
			names := map[string]string{"datasetUUID": cluster.Seed("pg", 64*harness.MiB, Files), "datasetName": "pg"}

			v := Convert(t, PV("ReadWriteOnce", fmt.Sprintf("flocker: {%s: %s}", field, names[field])), nil)
			keys := map[string]any{"endpoint": cluster.URL, "eraFile": node["eraFile"], "secretDir": secretDir(t, cluster.Secrets())}
			d := harness.Start(t, harness.Setup{Config: v.Config(t, keys)})
			v.WantIntact(t, d)
			wantFreed(t, v, d, cluster.Volumes)
		})
	}
}
