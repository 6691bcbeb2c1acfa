package cutover_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

func TestNoEvictionDeletesAnEmptyDirUnasked(t *testing.T) {
	for name, test := range map[string]struct {
		medium              corev1.StorageMedium
		path                string
		allowed, lost, kept bool
	}{
		"disk":          {path: "/scratch", kept: true},
		"memory":        {medium: corev1.StorageMediumMemory, path: "/keys", kept: true},
		"shared memory": {medium: corev1.StorageMediumMemory, path: "/dev/shm/"},
		"allowed":       {path: "/scratch", allowed: true},
		"lost node":     {path: "/scratch", lost: true},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := fakecluster.New(t, "n1", "n2")
			c.StatefulSet("db", 0, "data")
			c.Set("statefulsets/ns/db", `{spec: {template: {spec: {volumes: [{name: work, emptyDir: {medium: %q}}],
				containers: [{name: db, volumeMounts: [{name: work, mountPath: %s}]}]}}}}`, test.medium, test.path)
			c.StatefulSet("db", 1, "data")
			c.Snapshots["data-db-0"] = "then"
			e, target := engine(c, io.Discard), cutover.Target{}
			if e.DeleteEmptyDirs = test.allowed; test.lost {
				e.Lost, target.Node = "n1", "n2"
				c.Lose("n1")
			}
			before := c.Version("")
			err := run(t.Context(), e, target, false, "data-db-0")
			refused := strings.Contains(fmt.Sprint(err), "db-0 (work); save what you need, and give --delete-emptydir-data")
			if test.kept && (!refused || c.Version("") != before) || !test.kept && (err != nil || c.DataOf("data-db-0") != "then") {
				t.Errorf("%s: the restore gave %v", name, err)
			}
		})
	}
}
