// Package migration takes a converted in-tree volume through the calls that Kubernetes would make for it.
package migration

import (
	"encoding/json"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/test/harness"
)

// Files is what each old volume holds.
var Files = map[string]string{"ledger": strings.Repeat("written before Hawser\n", 5000), "empty": ""}

// Plugin is the program that converts.
var Plugin = "kubectl-hawser"

// Secrets holds the data of a cluster's Secrets, by namespace/name.
type Secrets map[string]map[string]string

// Volume is a converted PersistentVolume, with the stores that were written for it.
type Volume struct {
	pv      *corev1.PersistentVolume
	stores  map[string]map[string]any
	secrets Secrets
}

// Convert converts a manifest that has one in-tree volume.
func Convert(t *testing.T, text string, secrets Secrets) Volume {
	t.Helper()
	valuesFile := filepath.Join(t.TempDir(), "values.yaml")
	var report strings.Builder
	migrate := exec.Command(Plugin, "migrate", "-f", "-", "--values-file", valuesFile)
	migrate.Stdin, migrate.Stderr = strings.NewReader(text), &report
	converted, err := migrate.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &report)
	}
	values, err := os.ReadFile(valuesFile)
	harness.Must(t, err)
	var parsed struct{ Stores map[string]map[string]any }
	harness.Must(t, yaml.Unmarshal(values, &parsed))
	for document := range strings.SplitSeq(string(converted), "---\n") {
		var pv corev1.PersistentVolume
		harness.Must(t, yaml.Unmarshal([]byte(document), &pv))
		if pv.Spec.CSI != nil {
			return Volume{&pv, parsed.Stores, secrets}
		}
	}
	t.Fatalf("no volume was converted:\n%s%s", converted, &report)
	return Volume{}
}

// Config is the driver's config: the stores as they were written, with the keys that an operator fills in.
func (v Volume) Config(t *testing.T, filledIn map[string]any) string {
	t.Helper()
	for _, store := range v.stores {
		delete(store, "storageClass") // which is the chart's
		maps.Copy(store, filledIn)
	}
	text, err := json.Marshal(map[string]any{"stores": v.stores})
	harness.Must(t, err)
	return string(text)
}

func (v Volume) secret(t *testing.T, ref *corev1.SecretReference) map[string]string {
	t.Helper()
	if ref == nil || ref.Name == "" {
		return nil
	}
	data, ok := v.secrets[ref.Namespace+"/"+ref.Name]
	if !ok {
		t.Fatalf("the volume names the Secret %s/%s, which does not exist", ref.Namespace, ref.Name)
	}
	return data
}

func (v Volume) on(d *harness.Driver) *harness.Volume {
	spec := v.pv.Spec
	claim := harness.Claim{FsType: spec.CSI.FSType, MountFlags: spec.MountOptions}
	if spec.AccessModes[0] == corev1.ReadWriteMany {
		claim.Mode = harness.ReadWriteMany
	}
	return d.Static(spec.CSI.VolumeHandle, spec.CSI.VolumeAttributes, claim)
}

// WantIntact mounts the volume, finds the Files in it, writes to it and unmounts it.
// Each call gets only the Secret that the PersistentVolume names for it.
func (v Volume) WantIntact(t *testing.T, d *harness.Driver) {
	t.Helper()
	ctx, csi, volume := t.Context(), v.pv.Spec.CSI, v.on(d)
	volume.Secrets = v.secret(t, csi.ControllerPublishSecretRef)
	harness.Must(t, volume.Attach(ctx, d.Node))
	volume.Secrets = v.secret(t, csi.NodeStageSecretRef)
	harness.Must(t, volume.Stage(ctx, d.Node))
	volume.Secrets = v.secret(t, csi.NodePublishSecretRef)
	target := volume.Publish(t, d.Node, harness.Pod{ReadOnly: csi.ReadOnly})
	volume.Secrets = v.secret(t, csi.ControllerPublishSecretRef)

	for name, want := range Files {
		got, err := d.Node.Machine.ReadFile(filepath.Join(target.Path, name))
		if err != nil || string(got) != want {
			t.Errorf("%s: read %d bytes (%v), want the %d that were written", name, len(got), err, len(want))
		}
	}
	target.Write(t, "after")
	target.Unmount(t)
}

// Grow expands the volume as the resizer would.
func (v Volume) Grow(t *testing.T, d *harness.Driver, size int64) {
	t.Helper()
	volume := v.on(d)
	volume.Secrets = v.secret(t, v.pv.Spec.CSI.ControllerExpandSecretRef)
	_, err := volume.Expand(t.Context(), size)
	if err != nil || volume.Capacity != size {
		t.Fatalf("grew to %d bytes (%v), want %d", volume.Capacity, err, size)
	}
}

// Delete deletes the volume as the provisioner would.
func (v Volume) Delete(t *testing.T, d *harness.Driver) {
	t.Helper()
	const annotation = "volume.kubernetes.io/provisioner-deletion-secret-"
	volume := v.on(d)
	volume.Secrets = v.secret(t, &corev1.SecretReference{Name: v.pv.Annotations[annotation+"name"], Namespace: v.pv.Annotations[annotation+"namespace"]})
	harness.Must(t, volume.Delete(t.Context()))
}

// PV is a bound in-tree PersistentVolume, with these further lines in its spec.
func PV(accessMode, spec string) string {
	return `
apiVersion: v1
kind: PersistentVolume
metadata: {name: old}
spec:
  accessModes: [` + accessMode + `]
  claimRef: {namespace: shop, name: data}
  ` + spec
}
