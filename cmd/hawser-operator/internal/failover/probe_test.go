package failover

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// dropped is the answer of a node that gives none.
var dropped = os.ErrDeadlineExceeded

func (w *world) dial(ctx context.Context, address string) error {
	node, _, _ := net.SplitHostPort(address)
	w.mu.Lock()
	err := w.answer[node]
	w.mu.Unlock()
	if errors.Is(err, dropped) {
		<-ctx.Done()
	}
	return err
}

func (w *world) answerWith(err error, nodes ...string) {
	w.locked(func() {
		for _, name := range nodes {
			w.answer[name] = err
		}
	})
}

func (w *world) powerOff(nodes ...string) {
	w.silence(nodes...)
	w.answerWith(dropped, nodes...)
}

// probed runs a test under a controller that has probed three nodes for a while, from just after their heartbeats.
func probed(t *testing.T, test func(*world)) {
	inWorld(t, 3, func(w *world, _ *corev1.Pod) {
		w.probePort = 9821
		w.lead()
		time.Sleep(time.Minute + time.Second/2)
		test(w)
	})
}

func TestANodeThatVanishesIsLostLongBeforeKubernetesSaysSo(t *testing.T) {
	for _, answer := range []error{dropped, syscall.EHOSTUNREACH} {
		for _, late := range []time.Duration{0, 4 * time.Second, 9 * time.Second} {
			probed(t, func(w *world) {
				time.Sleep(late)
				w.silence(lost)
				w.answerWith(answer, lost)
				w.wantAfter(overdue-late-time.Second, untouched)
				w.wantAfter(3*time.Second, "tainted")
				w.wantEvent(lost, reasonStarted, "answers no connection")

				// Kubernetes still shows the node as ready, which must not pass for its return.
				w.locked(func() { w.stale = false })
				w.wantAfter(30*time.Second, "tainted")
				w.wantMetrics(`hawser_failover_state{lost_node="node0",state="fenced"} 1`)
				w.answerWith(nil, lost)
				w.setReady(lost, corev1.ConditionTrue)
				w.wantAfter(probeEvery+seldom, "")
			})
		}
	}
}

func TestANodeThatIsNotLostKeepsItsPods(t *testing.T) {
	all := []string{lost, "node1", "node2"}
	unreachable := func() error { return errors.New("no route to host") }
	for name, fault := range map[string]func(*world){
		"kubelet restarts":      func(w *world) { w.silence(lost) },
		"Hawser's pod restarts": func(w *world) { w.answerWith(syscall.ECONNREFUSED, lost) },
		"both restart": func(w *world) {
			w.silence(lost)
			w.answerWith(syscall.ECONNREFUSED, lost)
		},
		"the API server restarts": func(w *world) {
			w.silence(all...)
			w.locked(func() { w.intercept = unreachable })
			time.Sleep(15 * time.Second)
			w.locked(func() { w.intercept = nil })
		},
		"under full load it answers one probe in three": func(w *world) {
			w.silence(lost)
			for range 15 {
				w.answerWith(dropped, lost)
				time.Sleep(2 * probeLimit)
				w.answerWith(nil, lost)
				time.Sleep(probeLimit)
			}
		},
		"the operator is cut off": func(w *world) {
			w.powerOff(all...) // or so it seems from there
			w.locked(func() { w.intercept = unreachable })
		},
		"the operator reaches only the API server and its own node, and kubelet restarts": func(w *world) {
			w.powerOff(lost)
			w.answerWith(dropped, "node1")
		},
		"a firewall has begun to drop its probes, and kubelet restarts": func(w *world) {
			w.answerWith(dropped, lost)
			time.Sleep(30 * time.Second)
			w.silence(lost)
		},
		"the operator has run out of descriptors, and kubelet restarts": func(w *world) {
			w.silence(lost)
			w.answerWith(syscall.EMFILE, lost)
		},
		"a partition heals one node at a time": func(w *world) {
			w.powerOff(lost)
			time.Sleep(time.Second)
			w.powerOff("node1")
			time.Sleep(20 * time.Second)
			w.answerWith(nil, "node1")
			w.setReady("node1", corev1.ConditionTrue)
		},
	} {
		t.Run(name, func(t *testing.T) {
			probed(t, func(w *world) {
				fault(w)
				w.wantAfter(45*time.Second, untouched)
			})
		})
	}
}

func TestWhereNoProbeArrivesKubernetesDecides(t *testing.T) {
	inWorld(t, 3, func(w *world, _ *corev1.Pod) {
		w.probePort = 9821
		w.answerWith(dropped, lost, "node1", "node2")
		w.fail()
		w.wantAfter(after-time.Second, untouched)
		w.wantAfter(2*time.Second, "tainted")
	})
}

func TestAKubeletWithALongerIntervalGetsLonger(t *testing.T) {
	inWorld(t, 3, func(w *world, _ *corev1.Pod) {
		w.probePort, w.renewEvery = 9821, 30*time.Second
		w.lead()
		time.Sleep(time.Minute + time.Second)
		w.powerOff(lost)
		w.wantAfter(34*time.Second, untouched)
		w.wantAfter(3*time.Second, "tainted")
	})
}

func TestANewLeaderActsOnWhatItSawWhileItStoodBy(t *testing.T) {
	inWorld(t, 3, func(w *world, _ *corev1.Pod) {
		w.probePort = 9821
		w.leadAfter(time.Minute + 17*time.Second)
		time.Sleep(time.Minute)
		w.powerOff(lost)
		w.wantAfter(16*time.Second, untouched)
		w.wantAfter(2*time.Second, "tainted")
	})
}

func TestAVolumeThatKubeletReportsAgainIsLeftToItUntilItVanishesAgain(t *testing.T) {
	probed(t, func(w *world) {
		w.locked(func() { w.fenceError = "the gateway is down" })
		w.powerOff(lost)
		w.wantAfter(15*time.Second, "tainted volume/data")
		w.answerWith(nil, lost)
		w.setReady(lost, corev1.ConditionTrue)
		time.Sleep(probeEvery)
		w.locked(func() {
			w.api.Set("nodes/"+lost, "{status: {volumesInUse: [%q]}}", inUseName("data"))
			w.fenceError = ""
		})
		w.wantAfter(20*time.Second, "tainted volume/data")
		w.powerOff(lost)
		w.wantAfter(15*time.Second, "tainted")
	})
}

func TestARefusedConnectionIsAnAnswer(t *testing.T) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	c := &Controller{dial: connect}
	for _, port := range []string{"open, though nothing accepts", "closed"} {
		n := &contact{misses: 1}
		if c.probe(t.Context(), listener.Addr().String(), n); n.misses != 0 {
			t.Errorf("a port that is %s gave no answer", port)
		}
		_ = listener.Close()
	}
}
