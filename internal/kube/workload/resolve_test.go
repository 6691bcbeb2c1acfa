package workload_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/kube/workload"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestResolveGroupsClaimsByPod(t *testing.T) {
	api := fakeapi.New(t)
	volumes := func(claims ...string) (list string) {
		for _, name := range claims {
			list += fmt.Sprintf("{name: %s, persistentVolumeClaim: {claimName: %[1]s}}, ", name)
		}
		return "volumes: [" + list + "{name: tmp, ephemeral: {}}]"
	}
	const set = `spec: {replicas: %d, template: {spec: {%s}},
		volumeClaimTemplates: [{metadata: {name: data}}, {metadata: {name: wal}}]}`
	api.Set("statefulsets/shop/db", set, 2, volumes("media"))
	api.Set("statefulsets/shop/idle", set, 0, volumes())
	for name := range strings.FieldsSeq("data-db-0 wal-db-0 data-db-1 wal-db-1 data-db-2 data-idle-0 a b c") {
		api.Set("persistentvolumeclaims/shop/"+name, "spec: {accessModes: [ReadWriteOnce]}")
	}
	api.Set("persistentvolumeclaims/shop/media", "spec: {accessModes: [ReadWriteMany]}")
	api.Set("pods/shop/db-0", "spec: {%s}", volumes("data-db-0", "wal-db-0", "media"))
	api.Set("pods/shop/done", "{spec: {%s}, status: {phase: Succeeded}}", volumes("data-db-0", "a"))
	api.Set("pods/shop/helper", "spec: {%s}", volumes("b", "c"))
	api.Set("pods/shop/stateless", "spec: {%s}", volumes())
	api.Set("deployments/shop/web", "spec: {template: {spec: {%s}}}", volumes("a", "b"))

	for argument, want := range map[string]string{
		"statefulset.apps/db": "[data-db-0 wal-db-0]1 [data-db-1 wal-db-1]0 [media]1 ",
		"sts/idle":            "[data-idle-0 wal-idle-0]0 ",
		"wal-db-1":            "[data-db-1 wal-db-1]0 ",
		"pvc/media":           "[media]1 ",
		"pods/db-0":           "[data-db-0 wal-db-0]1 [media]1 ",
		"Deployment/web":      "[a b c]1 ",
		"deleted":             "[deleted]0 ",
		"pod/stateless":       "has no claim",
		"ds/none":             "not found",
		"service/db":          "name one of its pods",
		"sts/db/0":            "neither a claim's name",
	} {
		found, err := workload.Resolve(t.Context(), api.Client(), "shop", argument)
		var got string
		for _, group := range found.Groups {
			got += fmt.Sprint(group.Claims, "", len(group.Pods), " ")
		}
		if got != want && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s gave %q, %v; want %q", argument, got, err, want)
		}
	}
}
