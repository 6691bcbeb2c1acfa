package failover

import (
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
	"github.com/hawser-csi/hawser/test/fakecluster"
)

// site has the pod db-0 on the lost node. Its two claims ask for the promotion of their standbys, which are on node1.
type site struct {
	*fakecluster.Cluster
	*fakecluster.Standbys
	t   *testing.T
	old []string
	// intercept sees each request but a watch, and may fail it.
	intercept func(fakeapi.Request) error
}

var dbClaims = []string{"data-db-0", "wal-db-0"}

// chartRights returns what the chart grants for failover and promotion, as "VERB RESOURCE".
func chartRights(t *testing.T) map[string]bool {
	var jobs map[string]map[string][]struct{ Resources, Verbs []string }
	text, err := os.ReadFile("../../../../deploy/helm/hawser/rules.yaml")
	if err = errors.Join(err, yaml.Unmarshal(text, &jobs)); err != nil {
		t.Fatal(err)
	}
	rights := map[string]bool{}
	for _, job := range []string{"failover", "promotion", "wakeStatefulSets"} {
		for _, rule := range slices.Concat(slices.Collect(maps.Values(jobs[job]))...) {
			for _, resource := range rule.Resources {
				for _, verb := range rule.Verbs {
					rights[verb+" "+resource] = true
				}
			}
		}
	}
	return rights
}

func inSite(t *testing.T, test func(*site)) {
	rights := chartRights(t)
	synctest.Test(t, func(t *testing.T) {
		s := &site{Cluster: fakecluster.New(t, lost, "node1", "node2"), t: t}
		s.StatefulSet("db", 1, "data", "wal")
		s.Standbys = s.AddStandbys("node1", dbClaims...)
		for _, claim := range dbClaims {
			s.annotate(claim, `"true"`)
			s.old = append(s.old, s.VolumeOf(claim))
		}
		s.renewLease()
		s.Before = func(r fakeapi.Request) error {
			time.Sleep(requestTime)
			if right := r.Verb + " " + path.Join(r.Resource, r.Subresource); r.Resource != "" && r.Subresource != "proxy" &&
				!rights[right] {
				t.Error("the chart does not let the operator", right)
			}
			if r.Verb == "delete" && r.Resource == "pods" && !r.DryRun && s.Sealed() != len(dbClaims) {
				t.Error("the pod was deleted before its standbys were sealed")
			}
			if s.intercept == nil || r.Verb == "watch" {
				return nil
			}
			return s.intercept(r)
		}
		test(s)
	})
}

func (s *site) annotate(claim, value string) {
	s.Set("persistentvolumeclaims/ns/"+claim, "{metadata: {annotations: {%s: %s}}}", wellknown.PromoteStandby, value)
}

// leadFor runs a controller that has just started.
func (s *site) leadFor(duration time.Duration) {
	ctx, cancel := context.WithTimeout(s.t.Context(), duration)
	defer cancel()
	client := s.Client()
	options := Options{After: after, MaxLag: 2 * time.Minute, Ask: s.Ask, Namespace: fakecluster.Release}
	c := New(ctx, client, informer.Nodes(ctx, client), options, prometheus.NewRegistry())
	var running sync.WaitGroup
	running.Go(func() { c.Observe(ctx) })
	running.Go(func() { c.Run(ctx) })
	running.Wait()
	time.Sleep(time.Second)
	synctest.Wait()
	s.Settle()
}

func (s *site) lose() {
	s.Set("nodes/"+lost, "{status: {conditions: [{type: Ready, status: Unknown, lastTransitionTime: %q}]}}",
		time.Now().Format(time.RFC3339))
}

func (s *site) renewLease() {
	s.Set("leases/kube-node-lease/"+lost, "{spec: {renewTime: %q}}", time.Now().UTC().Format(metav1.RFC3339Micro))
}

func (s *site) revive() {
	s.renewLease()
	s.Set("nodes/"+lost, `{status: {conditions: [{type: Ready, status: "True"}]}}`)
}

// want checks where the pod runs, that no data has gone, and that nothing is left of a promotion.
func (s *site) want(node string) {
	s.t.Helper()
	if got := s.NodeOf("db-0"); got != node {
		s.t.Errorf("the pod is on %q, want %s; the events are:\n%s", got, node, strings.Join(s.events(), "\n"))
	}
	for i, claim := range dbClaims {
		if s.DataOf(claim) != claim || s.DataIn(s.old[i]) != claim {
			s.t.Errorf("%s holds %q, and its old volume %q", claim, s.DataOf(claim), s.DataIn(s.old[i]))
		}
		if !wantsPromotion(fakeapi.Get[corev1.PersistentVolumeClaim](s.Server, "persistentvolumeclaims/ns/"+claim)) &&
			node != lost {
			s.t.Errorf("%s no longer asks for promotion", claim)
		}
	}
	left := slices.Concat(s.Keys("secrets"), s.Keys("volumesnapshots"), s.Keys("volumesnapshotcontents"))
	if len(left) > 0 || len(s.Keys("persistentvolumeclaims")) != len(dbClaims) || node == lost && s.Sealed() > 0 {
		s.t.Errorf("%v, the claims %v and %d sealed standbys are left", left, s.Keys("persistentvolumeclaims"), s.Sealed())
	}
}

func (s *site) events() (all []string) {
	for _, e := range fakeapi.List[corev1.Event](s.Server, "events") {
		all = append(all, e.InvolvedObject.Name+" "+e.Reason+": "+e.Message)
	}
	return all
}

func (s *site) wantEvent(about, reason, words string) {
	s.t.Helper()
	if !slices.ContainsFunc(s.events(), func(e string) bool {
		return strings.HasPrefix(e, about+" "+reason+":") && strings.Contains(e, words)
	}) {
		s.t.Errorf("%s has no event %s with %q:\n%s", about, reason, words, strings.Join(s.events(), "\n"))
	}
}

func TestStandbysArePromotedAndTheEventSaysWhatIsGivenUp(t *testing.T) {
	inSite(t, func(s *site) {
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.want("node1")
		s.wantEvent("data-db-0", reasonPromoted, "gives up the writes that were acknowledged after 2000-01-01T00:00:00Z")
		s.wantEvent(lost, reasonPromoted, "whatever node0 accepts until it returns")
	})
}

func TestStandbysAreCopiedIfThePodCannotRunBesideThem(t *testing.T) {
	inSite(t, func(s *site) {
		s.Set("nodes/node1", "{spec: {unschedulable: true}}")
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.want("node2")
	})
}

func TestAPromotionThatIsNotSafeIsRefused(t *testing.T) {
	for words, change := range map[string]func(*site){
		"not on a network store": func(s *site) {
			s.annotate("data-db-0", "null")
			s.annotate("wal-db-0", `"yes"`)
		},
		"wal-db-0 of the same pod lacks": func(s *site) { s.annotate("wal-db-0", "null") },
		"maxStandbyLag":                  func(*site) { time.Sleep(5 * time.Minute) },
		"the volume's node answers":      func(s *site) { s.Reachable = true },
		"went on without":                func(s *site) { s.Copies[s.old[1]].Diverged = true },
		"in doubt":                       func(s *site) { s.Copies[s.old[1]].LagInDoubt = true },
		"has whole standbys":             func(s *site) { s.Copies[s.old[1]].Whole = false },
		"as one instant":                 func(s *site) { s.Copies[s.old[1]].Node = "node2" },
		"of them all, as one instant":    func(s *site) { s.Copies[s.old[1]].InstantID = "another" },
		"annotation csi.hawser.io/failover": func(s *site) {
			s.Set("pods/ns/db-0", `{metadata: {annotations: {%s: "false"}}}`, optOutKey)
		},
		"shared of the pod db-0": func(s *site) {
			pod := fakeapi.Get[corev1.Pod](s.Server, "pods/ns/db-0")
			source := &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "shared"}
			pod.Spec.Volumes = append(pod.Spec.Volumes,
				corev1.Volume{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: source}})
			s.Put(pod)
		},
	} {
		t.Run(words, func(t *testing.T) {
			inSite(t, func(s *site) {
				change(s)
				s.lose()
				s.leadFor(gracePeriod + 10*time.Second)
				s.want(lost)
				s.wantEvent("db-0", reasonSkipped, words)
			})
		})
	}
}

func TestANodeThatReturnsAfterTheSealKeepsItsPod(t *testing.T) {
	inSite(t, func(s *site) {
		s.intercept = func(fakeapi.Request) error {
			if s.Sealed() > 0 {
				s.revive()
			}
			return nil
		}
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.want(lost)
		s.wantEvent("db-0", reasonSkipped, "the node is back")
	})
}

func TestAPromotionThatCannotEndIsGivenUpWhenTheNodeReturns(t *testing.T) {
	inSite(t, func(s *site) {
		s.intercept = func(r fakeapi.Request) error {
			if makesDraft(r) {
				return errors.New("a webhook is down")
			}
			return nil
		}
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.wantEvent("data-db-0", reasonBlocked, "a webhook is down")
		s.revive()
		s.leadFor(10 * time.Second)
		s.want(lost)
	})
}

// stopAt leads until a request matches, from which on every request fails, as if the operator had been killed.
func (s *site) stopAt(last func(fakeapi.Request) bool) {
	killed := false
	s.intercept = func(r fakeapi.Request) error {
		if killed = killed || last(r); killed {
			return errors.New("killed")
		}
		return nil
	}
	s.lose()
	s.leadFor(gracePeriod + 8*time.Second)
	if s.intercept = nil; !killed {
		s.t.Fatal("no request matched")
	}
}

func deletesPod(r fakeapi.Request) bool {
	return r.Verb == "delete" && r.Resource == "pods" && !r.DryRun
}

func makesDraft(r fakeapi.Request) bool {
	return r.Verb == "create" && r.Resource == "persistentvolumeclaims" && strings.Contains(r.Name, "-move-") && !r.DryRun
}

func TestANewLeaderPromotesNothingOfANodeThatIsBack(t *testing.T) {
	inSite(t, func(s *site) {
		s.stopAt(makesDraft)
		s.revive()
		s.leadFor(10 * time.Second)
		s.want(lost)
	})
}

func TestStandbysThatWereSealedBeforeTheNodeWasLastSeenAreTooOld(t *testing.T) {
	inSite(t, func(s *site) {
		s.stopAt(deletesPod)
		time.Sleep(time.Hour)
		s.renewLease()
		// The new leader finds the node silent again by the time that it can read the journal.
		ready := time.Now().Add(silence + time.Second)
		s.intercept = func(r fakeapi.Request) error {
			if r.Resource == "secrets" && time.Now().Before(ready) {
				return errors.New("not yet")
			}
			return nil
		}
		s.leadFor(gracePeriod + 10*time.Second)
		for i, claim := range dbClaims {
			if s.VolumeOf(claim) != s.old[i] {
				t.Error(claim, "has lost an hour of writes")
			}
		}
	})
}

func TestTheTimeThatAPromotionTakesIsNoLag(t *testing.T) {
	inSite(t, func(s *site) {
		s.Set("nodes/node1", "{spec: {unschedulable: true}}")
		s.stopAt(makesDraft)
		time.Sleep(time.Hour)
		s.leadFor(10 * time.Second)
		s.want("node2")
	})
}

func TestClaimsWhosePodHasGoneArePromotedTogetherOrNotAtAll(t *testing.T) {
	inSite(t, func(s *site) {
		s.Remove("statefulsets/ns/db")
		s.Remove("pods/ns/db-0")
		s.annotate("wal-db-0", "null")
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.wantEvent(lost, reasonSkipped, "wal-db-0 of the same pod lacks")
	})
}

// beginRecovery makes the first write of kubectl hawser recover.
func (s *site) beginRecovery() {
	s.Set("volumesnapshotcontents/import", `{metadata: {annotations: {csi.hawser.io/restoring: data-db-0},
		labels: {csi.hawser.io/imported: "true"}},
		spec: {driver: %s, source: {snapshotHandle: "r1:local:x"}, volumeSnapshotRef: {namespace: ns, name: import}}}`,
		wellknown.LocalDriver)
}

func TestAPersonsRecoveryIsLeftAlone(t *testing.T) {
	inSite(t, func(s *site) {
		s.beginRecovery()
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.wantEvent("db-0", reasonSkipped, "a command is giving them new volumes")
	})
}

func TestStandbysThatCannotFollowAgainAreReplaced(t *testing.T) {
	inSite(t, func(s *site) {
		s.stopAt(makesDraft)
		s.Refuse[adminapi.UnsealStandbys] = errors.New("the standby was promoted")
		s.revive()
		s.leadFor(10 * time.Second)
		s.want(lost)
	})
}

func TestAClaimThatWasMadeAgainOnAnotherVolumeWaitsForAPerson(t *testing.T) {
	inSite(t, func(s *site) {
		s.stopAt(func(fakeapi.Request) bool { return s.VolumeOf(dbClaims[0]) != s.old[0] })
		s.Set("persistentvolumeclaims/ns/"+dbClaims[0], "{spec: {volumeName: pinned}}")
		s.leadFor(3 * probeEvery)
		s.wantEvent(lost, reasonBlocked, "see to that one")
	})
}

func TestAnotherLeaderFinishesAPromotionFromAnyWrite(t *testing.T) {
	const step = 4
	for writes, killed := 0, true; killed && !t.Failed(); writes += step {
		inSite(t, func(s *site) {
			left := writes
			s.intercept = func(r fakeapi.Request) error {
				if r.IsWrite() && r.Resource != "events" {
					left--
				}
				if killed = left < 0; killed {
					return errors.New("killed")
				}
				return nil
			}
			s.lose()
			s.leadFor(gracePeriod + 8*time.Second)
			s.intercept = nil
			s.leadFor(gracePeriod + 8*time.Second)
			s.want("node1")
		})
	}
}

func TestAPromotionYieldsToARecoveryThatBeginsAtTheSameTime(t *testing.T) {
	inSite(t, func(s *site) {
		s.intercept = func(r fakeapi.Request) error {
			if r.Verb == "create" && r.Resource == "secrets" {
				s.beginRecovery()
			}
			return nil
		}
		s.lose()
		s.leadFor(gracePeriod + 10*time.Second)
		s.wantEvent("db-0", reasonSkipped, "a command is giving them new volumes")
		if s.Sealed() > 0 || len(s.Keys("secrets")) > 0 || len(s.Keys("volumesnapshotcontents")) != 1 {
			t.Errorf("the operator has left %v and %v", s.Keys("secrets"), s.Keys("volumesnapshotcontents"))
		}
	})
}
