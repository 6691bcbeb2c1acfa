package trim

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestTrimAsksTheRightNodesAndFailsOnlyForWhatItMissed(t *testing.T) {
	api := fakeapi.New(t)
	installed := release.Release{Drivers: []string{wellknown.LocalDriver}}
	for _, name := range []string{"done", "unsupported", "failed", "silent"} { // each is a node, a claim and a volume
		api.Set("pods/system/"+name, `{metadata: {labels: {%s: node}}, spec: {nodeName: %s, containers: [{name: local}]}}`,
			wellknown.ComponentLabel, name)
		installed.Pods = append(installed.Pods, *fakeapi.Get[corev1.Pod](api, "pods/system/"+name))
		api.Set("pods/shop/"+name, `{spec: {nodeName: %s, volumes: [{persistentVolumeClaim: {claimName: %[1]s}}]}}`, name)
		api.Set("persistentvolumeclaims/shop/"+name, `{spec: {volumeName: %s}}`, name)
		api.Set("persistentvolumes/"+name, `{spec: {claimRef: {namespace: shop, name: %s},
			csi: {driver: %s, volumeHandle: %[1]s}}}`, name, wellknown.LocalDriver)
	}
	api.Set("persistentvolumeclaims/shop/idle", `{spec: {volumeName: done}}`)
	ask := func(_ context.Context, s driverpod.Server, _ adminapi.Method, _, answer any) error {
		if s.Node() == "silent" {
			return errors.New("no answer")
		}
		*answer.(*[]adminapi.Trimmed) = []adminapi.Trimmed{{Volume: s.Node(), Outcome: adminapi.TrimOutcome(s.Node()), Bytes: 1024}}
		return nil
	}
	for _, c := range []struct{ node, claim, shown, failure string }{
		{"", "", "(3072 bytes)", "silent on silent: no answer"},
		{"unsupported", "", "shop/unsupported", "<nil>"},
		{"failed", "", "(1024 bytes)", "1 of 1 volumes were not trimmed"},
		{"absent", "", "", "no pod of Hawser's"},
		{"", "done", "(1024 bytes)", "<nil>"},
		{"", "unsupported", "(1024 bytes)", "not trimmed"},
		{"", "idle", "", "nothing to trim"},
	} {
		report, err := Request{api.Client(), ask, installed, c.node, "shop", c.claim}.Run(t.Context())
		var out strings.Builder
		if report.Print(&out) != nil || !strings.Contains(out.String(), c.shown) || !strings.Contains(fmt.Sprint(err), c.failure) {
			t.Errorf("%+v: %v\n%s", c, err, &out)
		}
	}
}
