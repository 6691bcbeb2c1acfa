//go:build cluster

package cluster

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
)

const manyClaims = 100

var claimRounds = flag.Int("rounds", 5, "how often BenchmarkHundredClaims tries each class")

// BenchmarkHundredClaims times claims with a pod each, from apply to all running, and from delete to no volume.
// HAWSER_HOSTPATH names a directory for scripts/hostpath.sh; without it there is no baseline.
func BenchmarkHundredClaims(b *testing.B) {
	check(b, install("--set-json", `stores.dirs={"backend": "local", "path": "/var/lib/hawser/dirs",
		"storageClass": {"parameters": {"layout": "directory"}}}`))
	classes := []string{"hawser-dirs", "hawser-local"}
	if dir := os.Getenv("HAWSER_HOSTPATH"); dir != "" {
		run(b, "", "scripts/hostpath.sh", dir)
		classes = append(classes, "csi-hostpath-fast")
	}
	samples := map[string][]float64{}
	for round := range *claimRounds {
		first := round % len(classes)
		for _, class := range slices.Concat(classes[first:], classes[:first]) {
			up, down := timeClaims(newNamespace(b), class)
			b.Logf("%s: up in %.1f s, down in %.1f s", class, up, down)
			samples[class+"-up-s"] = append(samples[class+"-up-s"], up)
			samples[class+"-down-s"] = append(samples[class+"-down-s"], down)
		}
	}
	b.ReportMetric(0, "ns/op")
	for unit, seconds := range samples {
		b.ReportMetric(harness.Median(seconds), unit)
	}
}

func timeClaims(ns namespace, class string) (up, down float64) {
	var manifests strings.Builder
	for i := range manyClaims {
		name := fmt.Sprint("app", i)
		fmt.Fprintf(&manifests, "---%s---%s", claim{name: name, class: class}.manifest(),
			pod{name: name, claim: name}.manifest())
	}
	// until polls more gently than kubectl wait, which asks for each object.
	until := func(count int, args ...string) {
		eventually(ns.t, func() error {
			if got := len(strings.Fields(ns.kubectl(append(args, "--output=name")...))); got != count {
				return fmt.Errorf("kubectl %v lists %d, not %d", args, got, count)
			}
			return nil
		})
	}
	start := time.Now()
	ns.apply("%s", manifests.String())
	until(manyClaims, "get", "pods", "--field-selector=status.phase=Running")
	up, start = time.Since(start).Seconds(), time.Now()
	for _, kind := range []string{"pods", "persistentvolumeclaims"} {
		kubectl(ns.t, "delete", "--raw", "/api/v1/namespaces/"+ns.name+"/"+kind)
	}
	until(0, "get", "pods,persistentvolumeclaims,persistentvolumes")
	return up, time.Since(start).Seconds()
}
