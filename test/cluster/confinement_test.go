//go:build cluster

package cluster

import (
	"fmt"
	"strings"
	"testing"
)

// TestOperatorIsConfined asks the API server in dry runs.
func TestOperatorIsConfined(t *testing.T) {
	hawser(t)
	nodePod := driverPods(t, ".metadata.name", "--selector=app.kubernetes.io/component=node")[0]
	ownPod := driverPods(t, ".metadata.name", "--selector=app.kubernetes.io/component=operator")[0]
	secret := func(name, kind string) string {
		return fmt.Sprintf(`{apiVersion: v1, kind: Secret, type: %s,
  metadata: {name: %s, annotations: {kubernetes.io/service-account.name: hawser-node}}}`, kind, name)
	}
	patch := func(pod, patch string) []string { return []string{"patch", "pod", pod, "--patch=" + patch} }
	const (
		annotation = `{"metadata": {"annotations": {"csi.hawser.io/certificates": "1"}}}`
		onlyThree  = "only its three Secrets"
		onlyLocal  = "only the PersistentVolumes of"
		onlyOne    = "only the annotation"
	)
	set := func(patch string) []string {
		return []string{"patch", "statefulset/hawser-controller", "--patch=" + patch}
	}
	system(t).apply(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: foreign},
  spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], csi: {driver: example.com, volumeHandle: a}}}`)
	defer system(t).remove("pv/foreign")
	system(t).await("pv/foreign", ".status.phase", "Available")
	foreign := kubectl(t, "get", "pv/foreign", "--output=yaml")
	create := []string{"create", "--filename=-"}
	for _, c := range []struct {
		args        []string
		stdin, want string
	}{
		{create, secret("hawser-authority", "csi.hawser.io/certificates"), "already exists"},
		{create, secret("hawser-authority", "kubernetes.io/service-account-token"), onlyThree},
		{create, secret("another", "csi.hawser.io/certificates"), onlyThree},
		{patch(nodePod, annotation), "", "patched"},
		{patch(ownPod, annotation), "", onlyOne},
		{patch(nodePod, `{"metadata": {"annotations": {"another": "1"}}}`), "", onlyOne},
		{patch(nodePod, `{"metadata": {"annotations": {"checksum/config": null}}}`), "", onlyOne},
		{patch(nodePod, `{"metadata": {"labels": {"another": "1"}}}`), "", onlyOne},
		{patch(nodePod, `{"metadata": {"finalizers": ["example.com/a"]}}`), "", onlyOne},
		{patch(nodePod, `{"spec": {"containers": [{"name": "local", "image": "another"}]}}`), "", onlyOne},
		{set(`{"metadata": {"annotations": {"csi.hawser.io/wake": "true"}}}`), "", "patched"},
		{set(`{"spec": {"replicas": 3}}`), "", "only the annotations of a StatefulSet"},
		{[]string{"replace", "--filename=-"}, foreign, onlyLocal},
	} {
		args := append([]string{
			"--as=system:serviceaccount:kube-system:hawser-operator", "--namespace=kube-system",
		}, append(c.args, "--dry-run=server")...)
		if got := fmt.Sprint(try("---\n"+c.stdin, "kubectl", args...)); !strings.Contains(got, c.want) {
			t.Errorf("%s %s: got %s, want %q", c.args, c.stdin, got, c.want)
		}
	}
}
