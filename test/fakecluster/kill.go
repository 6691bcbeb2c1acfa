package fakecluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// Scenario is a command to kill.
type Scenario struct {
	Setup func(*testing.T) *Cluster
	// Run is one run of the command, with --apply or with --abort.
	Run func(ctx context.Context, c *Cluster, abort bool, out io.Writer) error
	// Check sees the cluster once it has settled. With aborted, some claim of the command's is on its old volume.
	Check func(t *testing.T, c *Cluster, aborted bool)
	// Claims are those that the command is about. By default they are the ones that a whole run gives other volumes.
	Claims []string
}

// KillAtEveryCall kills a command at each of its calls to the API server, and then runs it again, or aborts it.
// The last line must name the volume of each claim, and nothing may be left held. The cluster itself fails the test
// if an old volume is deleted, a claim gets an empty one, or a pod starts on old and new ones.
//
// Without the build tag long, it kills the command only at a sample of the calls that change something.
func KillAtEveryCall(t *testing.T, s Scenario) {
	var points []int
	synctest.Test(t, func(t *testing.T) {
		c, calls := s.Setup(t), 0
		before := c.bindings()
		c.Before = func(r fakeapi.Request) error {
			if everyCall || r.IsWrite() {
				points = append(points, calls)
			}
			calls++
			return nil
		}
		last, err := s.lastLine(t, c, false)
		if err != nil {
			t.Fatal(err)
		}
		if s.Claims == nil {
			for claim, volume := range before {
				if c.VolumeOf(claim) != volume {
					s.Claims = append(s.Claims, claim)
				}
			}
		}
		s.check(t, c, before, last, false)
	})
	const sample = 12
	for i, point := range points {
		if t.Failed() || !everyCall && i%(1+len(points)/sample) != 0 {
			continue
		}
		for _, abort := range []bool{false, true} {
			t.Run(fmt.Sprintf("call=%d,abort=%t", point, abort), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { s.killAt(t, point, abort) })
			})
		}
	}
}

func (c *Cluster) bindings() map[string]string {
	all := map[string]string{}
	for _, claim := range list[corev1.PersistentVolumeClaim](c, claims) {
		all[claim.Name] = claim.Spec.VolumeName
	}
	return all
}

func (s Scenario) killAt(t *testing.T, point int, abort bool) {
	c, calls := s.Setup(t), 0
	before := c.bindings()
	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	c.Before = func(fakeapi.Request) error {
		if calls++; calls > point {
			kill()
			return errors.New("killed")
		}
		return nil
	}
	_ = s.Run(ctx, c, false, io.Discard)
	c.Before = nil
	c.Settle()
	last, err := s.lastLine(t, c, abort)
	if errors.Is(err, cutover.ErrTooLate) {
		abort = false
		last, err = s.lastLine(t, c, false)
	}
	if err != nil && !abort { // an abort may find nothing to give up, but must still name the volumes
		t.Fatal(err)
	}
	s.check(t, c, before, last, abort)
}

func (s Scenario) lastLine(t *testing.T, c *Cluster, abort bool) (string, error) {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	var out strings.Builder
	err := s.Run(ctx, c, abort, &out)
	if err != nil {
		fmt.Fprintln(&out, err)
	}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(out.String())
		}
	})
	lines := strings.Split(strings.TrimSpace(out.String()), "\n")
	return lines[len(lines)-1], err
}

func (s Scenario) check(t *testing.T, c *Cluster, before map[string]string, last string, abort bool) {
	c.Settle()
	words, aborted := strings.FieldsFunc(last, func(r rune) bool { return strings.ContainsRune(" ,.", r) }), false
	for _, claim := range s.Claims {
		volume := c.VolumeOf(claim)
		aborted = aborted || volume == before[claim]
		if !slices.Contains(words, volume) {
			t.Errorf("the claim %s has the volume %q, and the last line is: %s", claim, volume, last)
		}
		if c.Writes && c.DataOf(claim) != c.Written[claim] {
			t.Errorf("the claim %s holds %q, and its pods wrote %q", claim, c.DataOf(claim), c.Written[claim])
		}
	}
	if aborted && !abort || len(s.Claims) == 0 {
		t.Errorf("not all of the claims %v have other volumes", s.Claims)
	}
	for _, claim := range list[corev1.PersistentVolumeClaim](c, claims) {
		if claim.DeletionTimestamp != nil || slices.Contains(claim.Finalizers, mover.Finalizer) ||
			claim.Labels[wellknown.NameLabel] == mover.Name {
			t.Errorf("the claim %s is left held, or is a draft", claim.Name)
		}
	}
	if left := c.Keys("secrets"); len(left) > 0 || slices.ContainsFunc(list[corev1.Pod](c, pods), isMover) {
		t.Errorf("a journal or a pod that copies is left: %v %v", left, c.Keys(pods))
	}
	if s.Check != nil {
		s.Check(t, c, aborted)
	}
}
