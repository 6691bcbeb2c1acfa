//go:build pods

package cluster

import (
	"errors"
	"flag"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

var (
	chosen = flag.String("backends", "", "the backends to test, with spaces between them; all if empty")
	resume = flag.Bool("resume", false, "leave out the backends that passed when they were last tested")
)

// trials are chosen and resumed as backends are, but have steps of their own.
var trials = []struct {
	name string
	run  func(*testing.T)
}{{"failover", failover}, {"limits", limits}}

func TestPods(t *testing.T) {
	names := strings.Fields(*chosen)
	var known []string
	for _, trial := range trials {
		known = append(known, trial.name)
	}
	for _, r := range rounds {
		for _, b := range r.backends {
			known = append(known, b.name)
		}
	}
	for _, name := range names {
		if !slices.Contains(known, name) {
			t.Fatalf("there is no backend %q; choose among %v", name, known)
		}
	}
	leftOut := func(b backend) bool { return len(names) > 0 && !slices.Contains(names, b.name) || !b.due(t) }
	due := slices.Clone(rounds)
	for i, r := range due {
		due[i].backends = slices.DeleteFunc(slices.Clone(r.backends), leftOut)
	}
	trialDue := map[string]bool{}
	for _, trial := range trials {
		trialDue[trial.name] = !leftOut(backend{name: trial.name})
	}

	for _, r := range due {
		if len(r.backends) > 0 {
			t.Run(r.name, r.run)
		}
	}
	for _, trial := range trials {
		if trialDue[trial.name] && t.Run(trial.name, trial.run) {
			check(t, os.WriteFile(backend{name: trial.name}.mark(), nil, 0o644))
		}
	}
}

// mark is a file that says that the backend passed. It outlives the cluster.
func (b backend) mark() string {
	return os.Getenv("HAWSER_CLUSTER_DIR") + "/stamps/passed-pods-" + b.name
}

// due tells whether to test the backend, and if so forgets its last result.
func (b backend) due(t *testing.T) bool {
	if _, err := os.Stat(b.mark()); err == nil && *resume {
		t.Logf("%s passed in an earlier run", b.name)
		return false
	}
	check(t, os.RemoveAll(b.mark()))
	return true
}

// A step is something that may happen to the cluster, and then what each backend's application does.
type step struct {
	name  string
	event func(*testing.T)
	then  func(*app, namespace)
	// always is for a step that an application takes even after it has failed.
	always bool
}

// steps follows each restart with work that only the restarted program can do, which shows that it is back.
func (r round) steps(servers servers) []step {
	steps := []step{
		{name: "a pod with fsGroup writes", then: (*app).write},
		{name: "a second pod reads", then: (*app).startWriter},
		{name: "kubelet restarts and a read-only pod starts", event: r.restartKubelet, then: (*app).readOnly},
		{name: "the node pods restart and the volumes grow", event: restartDriver("node"), then: (*app).grow},
		{name: "the controller restarts and a copy is made", event: restartDriver("controller"), then: (*app).restore},
	}
	if r.emulated {
		steps = append(steps, step{name: "the node reboots", event: r.reboot, then: (*app).comeBack})
	}
	inUse := sync.OnceValues(servers.leftovers)
	return append(steps,
		step{name: "the search for leftovers finds what is in use", then: func(a *app, ns namespace) {
			found, err := inUse()
			check(ns.t, err)
			a.expectTraces(ns.t, found)
		}},
		step{name: "an existing volume is published with a subPath", then: (*app).narrow},
		step{name: "all is deleted", then: (*app).remove, always: true})
}

func (r round) run(t *testing.T) {
	var names []string
	servers := servers{}
	for _, b := range r.backends {
		names = append(names, b.name)
		if b.prepare != nil {
			servers[b.name] = b.prepare(t, r)
		}
	}
	t.Cleanup(func() { uninstall(t, "helm", "uninstall", "--namespace=kube-system", "hawser") })
	run(t, "", "scripts/install-stores.sh", names...)

	var apps []*app
	for _, b := range r.backends {
		apps = append(apps, &app{backend: b, round: r, namespace: newNamespace(t).name})
	}
	steps := r.steps(servers)
	for i, s := range steps {
		s.take(t, slices.DeleteFunc(slices.Clone(apps), func(a *app) bool { return a.passed < i && !s.always }))
	}
	t.Run("nothing is left", func(t *testing.T) {
		servers.expectNothingLeft(t)
		for _, a := range apps {
			if a.passed == len(steps) && !t.Failed() {
				check(t, os.WriteFile(a.mark(), nil, 0o644))
			}
		}
	})
}

func (s step) take(t *testing.T, apps []*app) {
	if len(apps) == 0 {
		return
	}
	// The testing package reports a step only when the whole run ends, and leaves parallel subtests out of its time.
	defer func(start time.Time) { t.Logf("%s: %v", s.name, time.Since(start).Round(time.Second)) }(time.Now())
	t.Run(s.name, func(t *testing.T) {
		if s.event != nil {
			for _, a := range apps {
				a.noteProgress(namespace{t, a.namespace})
			}
			s.event(t)
		}
		for _, a := range apps {
			t.Run(a.name, func(t *testing.T) {
				t.Parallel()
				ns := namespace{t, a.namespace}
				defer func() {
					if t.Failed() { // now, since the next step may replace the driver's pods and their logs
						ns.report()
					} else {
						a.passed++
					}
				}()
				s.then(a, ns)
			})
		}
	})
}

func (r round) restartKubelet(t *testing.T) { run(t, "", "scripts/restart-kubelet.sh", r.home) }

func (r round) reboot(t *testing.T) {
	// kubelet and containerd do not sync all that they need afterwards.
	onNode(t, r.home, "sync --file-system / /opt/node")
	run(t, "", "scripts/fault.sh", r.home, "power-off")
	run(t, "", "scripts/fault.sh", r.home, "power-on")
}

// restartDriver replaces the pods of the component "node" or "controller".
func restartDriver(component string) func(*testing.T) {
	return func(t *testing.T) {
		selector := "--selector=app.kubernetes.io/component=" + component
		before := driverPods(t, ".metadata.uid", selector)
		kubectl(t, "delete", "pods", "--namespace=kube-system", selector, timeoutFlag)
		eventually(t, func() error {
			now := driverPods(t, ".metadata.uid", selector)
			if len(now) == 0 || len(now) != len(before) || slices.Contains(now, before[0]) {
				return errors.New("the " + component + " pods have not been replaced")
			}
			return nil
		})
		kubectl(t, "wait", "pods", "--namespace=kube-system", selector, "--for=condition=Ready", timeoutFlag)
	}
}

// servers lists, by backend, what the simulators in this process hold.
type servers map[string]func() []string

// leftovers adds that to the list of leftovers.sh.
func (s servers) leftovers() (string, error) {
	found, err := try("", "scripts/leftovers.sh")
	for name, volumes := range s {
		if volumes == nil {
			continue
		}
		for _, volume := range volumes() {
			found += "\n" + name + ": " + volume
		}
	}
	return found, err
}

func (s servers) expectNothingLeft(t *testing.T) {
	eventually(t, func() error {
		found, err := s.leftovers()
		if found != "" {
			return errors.Join(err, errors.New("left behind:\n"+found))
		}
		return err
	})
	expectNoDenials(t)
}

// expectTraces shows that an empty list means something, and that the backend is used in the way that its name says.
func (a *app) expectTraces(t testing.TB, found string) {
	traces := []string{`api: persistentvolume/`, a.round.home + `: in use `, a.round.home + `: record `}
	traces = append(traces, a.traces...)
	if a.can(moves) {
		traces = append(traces, `api: volumeattachment`)
	}
	for _, trace := range traces {
		if !regexp.MustCompile(`(?m)^` + trace).MatchString(found) {
			t.Errorf("no line is like %q", trace)
		}
	}
	if t.Failed() {
		t.Log(found)
	}
}
