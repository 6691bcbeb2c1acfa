//go:build cluster

package cluster

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/hawser-csi/hawser/test/harness"
)

const (
	manyClaims = 100
	// noClass stands for pods that have an emptyDir in place of a claim.
	noClass   = "emptyDir"
	peerClass = "csi-hostpath-fast"
)

var (
	claimRounds = flag.Int("rounds", 5, "how often BenchmarkHundredClaims tries each class")
	oneRounds   = flag.Int("one.rounds", 9, "how often BenchmarkOneClaim tries each class")
	ourClasses  = flag.String("classes", "hawser-dirs,hawser-local", "which of Hawser's classes those two try")
)

// BenchmarkHundredClaims times claims with a pod each, until all run, and from delete to no volume.
func BenchmarkHundredClaims(b *testing.B) {
	compareClasses(b, *claimRounds, func(ns namespace, class string) map[string]float64 {
		up := startPods(ns, class, "app", manyClaims).log(b, class)
		return map[string]float64{"up": up, "down": removePods(ns, class, manyClaims).log(b, class)}
	})
}

// BenchmarkOneClaim times a claim and its pod, from their creation to the pod's first write.
func BenchmarkOneClaim(b *testing.B) {
	compareClasses(b, *oneRounds, func(ns namespace, class string) map[string]float64 {
		name := "app" + strings.ToLower(rand.Text()[:8])
		steps := startPods(ns, class, name, 1)
		stamp, _, _ := strings.Cut(ns.kubectl("logs", "--timestamps", "--follow", "--limit-bytes=36", name+"0"), " ")
		written, err := time.Parse(time.RFC3339Nano, stamp)
		check(b, err)
		steps.log(b, class)
		return map[string]float64{"write": written.Sub(steps.start).Seconds()}
	})
}

// compareClasses has the classes take turns. It reports the median of each time, and what a class adds to the time of
// pods with an emptyDir as a share of what the peer adds. HAWSER_HOSTPATH names a directory for scripts/hostpath.sh;
// without it there is no peer.
func compareClasses(b *testing.B, rounds int, measure func(ns namespace, class string) map[string]float64) {
	check(b, ensureClasses())
	ours := strings.Split(*ourClasses, ",")
	classes := append([]string{noClass}, ours...)
	if os.Getenv("HAWSER_HOSTPATH") != "" {
		classes = append(classes, peerClass)
	}
	samples := map[string]map[string][]float64{"write": {}, "up": {}, "down": {}}
	ns := newNamespace(b)
	for round := range rounds {
		first := round % len(classes)
		for _, class := range slices.Concat(classes[first:], classes[:first]) {
			for what, seconds := range measure(ns, class) {
				samples[what][class] = append(samples[what][class], seconds)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	for what, byClass := range samples {
		added := func(class string) float64 {
			return harness.Median(byClass[class]) - harness.Median(byClass[noClass])
		}
		for class, seconds := range byClass {
			b.ReportMetric(harness.Median(seconds), class+"-"+what+"-s")
			if byClass[peerClass] != nil && slices.Contains(ours, class) {
				b.ReportMetric(added(class)/added(peerClass), class+"-"+what+"-ratio")
			}
		}
	}
}

var ensureClasses = sync.OnceValue(func() error {
	err := install("--set-json", `stores.dirs={"backend": "local", "path": "/var/lib/hawser/dirs", "reserve": 0,
		"storageClass": {"parameters": {"layout": "directory"}}}`)
	if dir := os.Getenv("HAWSER_HOSTPATH"); dir != "" && err == nil {
		_, err = try("", "scripts/hostpath.sh", dir)
	}
	return err
})

func startPods(ns namespace, class, prefix string, count int) timeline {
	var manifests strings.Builder
	for i := range count {
		name := fmt.Sprint(prefix, i)
		app := pod{name: name, claim: name, script: "echo >/data/first; echo written; sleep inf"}.manifest()
		if class == noClass {
			source := "persistentVolumeClaim: {claimName: " + name + ", readOnly: false}"
			app = strings.Replace(app, source, "emptyDir: {}", 1)
		} else {
			manifests.WriteString("---" + claim{name: name, class: class}.manifest())
		}
		manifests.WriteString("---" + app)
	}
	// kubectl apply would first ask for each object, and so hand them over too slowly to keep a driver busy.
	create := func() { run(ns.t, manifests.String(), "kubectl", "--namespace", ns.name, "create", "--filename=-") }
	return record(ns, create, count, "pod Running")
}

func removePods(ns namespace, class string, count int) timeline {
	ends := []string{"pod gone", "claim gone", "volume gone"}
	if class == noClass {
		ends = ends[:1]
	}
	return record(ns, func() {
		for _, kind := range []string{"pods", "persistentvolumeclaims"} {
			kubectl(ns.t, "delete", "--raw", "/api/v1/namespaces/"+ns.name+"/"+kind)
		}
	}, count, ends...)
}

// timeline has the seconds after which each object first showed each step.
type timeline struct {
	start time.Time
	steps map[string]map[string]float64
}

// record watches pods, claims and volumes from the start of act, until count objects have taken each of the last steps.
// Unlike polling, a watch times each step exactly and takes little CPU from the cluster.
func record(ns namespace, act func(), count int, last ...string) timeline {
	config, err := clientcmd.BuildConfigFromFlags("", stateFile("admin.conf"))
	check(ns.t, err)
	core := kubernetes.NewForConfigOrDie(config).CoreV1()
	ctx, cancel := context.WithTimeout(ns.t.Context(), patience)
	defer cancel()
	now, err := core.PersistentVolumes().List(ctx, metav1.ListOptions{Limit: 1})
	check(ns.t, err)

	line := timeline{time.Now(), map[string]map[string]float64{}}
	unfinished := func(step string) bool { return len(line.steps[step]) < count }
	var mu sync.Mutex
	var watchers sync.WaitGroup
	for _, open := range []func(context.Context, metav1.ListOptions) (watch.Interface, error){
		core.Pods(ns.name).Watch, core.PersistentVolumeClaims(ns.name).Watch, core.PersistentVolumes().Watch,
	} {
		changes, err := open(ctx, metav1.ListOptions{ResourceVersion: now.ResourceVersion})
		check(ns.t, err)
		watchers.Go(func() {
			for change := range changes.ResultChan() {
				mu.Lock()
				line.note(change)
				if !slices.ContainsFunc(last, unfinished) {
					cancel()
				}
				mu.Unlock()
			}
		})
	}
	act()
	watchers.Wait()
	if slices.ContainsFunc(last, unfinished) {
		line.log(ns.t, "unfinished")
		ns.t.Fatalf("fewer than %d objects reached %q", count, last)
	}
	return line
}

func (l timeline) note(change watch.Event) {
	var kind, name string
	var shown map[string]bool
	switch o := change.Object.(type) {
	case *corev1.Pod:
		kind, name = "pod", o.Name
		shown = map[string]bool{string(o.Status.Phase): true, "scheduled": o.Spec.NodeName != ""}
	case *corev1.PersistentVolumeClaim:
		kind, name = "claim", o.Name
		shown = map[string]bool{
			string(o.Status.Phase): true,
			"given a node":         o.Annotations["volume.kubernetes.io/selected-node"] != "",
			"given a provisioner":  o.Annotations["volume.kubernetes.io/storage-provisioner"] != "",
		}
	case *corev1.PersistentVolume:
		kind, name, shown = "volume", o.Name, map[string]bool{string(o.Status.Phase): true}
	default:
		return
	}
	shown["gone"] = change.Type == watch.Deleted
	for step, taken := range shown {
		step = kind + " " + step
		if _, seen := l.steps[step][name]; taken && !seen {
			if l.steps[step] == nil {
				l.steps[step] = map[string]float64{}
			}
			l.steps[step][name] = time.Since(l.start).Seconds()
		}
	}
}

// log prints when the first, the middle and the last object took each step, and returns the time of the last of all.
func (l timeline) log(t testing.TB, class string) (end float64) {
	var rows []string
	for step, byName := range l.steps {
		seconds := slices.Sorted(maps.Values(byName))
		latest := seconds[len(seconds)-1]
		rows = append(rows, fmt.Sprintf("%6.2f %6.2f %6.2f s: %s", seconds[0], harness.Median(seconds), latest, step))
		end = max(end, latest)
	}
	slices.Sort(rows)
	t.Logf("%s, from %s:\n%s", class, l.start.Format(time.TimeOnly), strings.Join(rows, "\n"))
	return end
}
