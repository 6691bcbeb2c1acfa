package rebind

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/test/fakeapi"
)

const claimKey = "persistentvolumeclaims/ns/data"

// boundClaim is a cluster with the claim "data" on the volume "old", and the volume "new" of a draft that has gone.
// It binds a claim to a volume that is reserved for it, and fails the test if it would delete a volume's data.
func boundClaim(t *testing.T) *fakeapi.Server {
	s := fakeapi.New(t)
	s.Set(claimKey, `{metadata: {uid: first, labels: {app: db}, finalizers: [%s]},
		spec: {volumeName: old}, status: {phase: Bound}}`, protection)
	const volume = "{spec: {persistentVolumeReclaimPolicy: Delete, claimRef: {namespace: ns, name: %s, uid: %s}}}"
	s.Set("persistentvolumes/old", volume, "data", "first")
	s.Set("persistentvolumes/new", volume, "draft", "draft")
	s.After = func(fakeapi.Request) {
		claim := fakeapi.Get[corev1.PersistentVolumeClaim](s, claimKey)
		for _, pv := range fakeapi.List[corev1.PersistentVolume](s, "persistentvolumes") {
			ref := pv.Spec.ClaimRef
			if ref.Name == "data" && !Retained(pv) && (claim == nil || claim.UID != ref.UID) {
				t.Errorf("the volume %s has no claim, and the policy Delete", pv.Name)
			}
			if claim != nil && claim.Spec.VolumeName == pv.Name && ref.Name == "data" && ref.UID == "" {
				s.Set("persistentvolumes/"+pv.Name, "{spec: {claimRef: {uid: %s}}}", claim.UID)
				s.Set(claimKey, "{status: {phase: Bound}}")
			}
		}
	}
	return s
}

// rebindToNew is one run of a caller, which knows only the state that an earlier run stored.
func rebindToNew(ctx context.Context, s *fakeapi.Server, stored *[]byte) error {
	c := Claim{State: &State{}, Client: s.Client(), Namespace: "ns", Name: "data", Draft: "draft"}
	c.Report = func(string, ...any) {}
	c.Save = func(context.Context) (err error) {
		*stored, err = json.Marshal(c.State)
		return err
	}
	if err := errors.Join(json.Unmarshal(*stored, c.State), c.Retain(ctx, "old"), c.Retain(ctx, "new")); err != nil {
		return err
	}
	if !c.Fenced {
		if err := c.Hold(ctx); err != nil {
			return err
		}
		c.Fenced = true
		if err := c.Save(ctx); err != nil {
			return err
		}
	}
	if _, err := c.Bind(ctx, corev1.PersistentVolumeClaimSpec{VolumeName: "new"}); err != nil {
		return err
	}
	return c.EditVolume(ctx, "new", MoveNote.Restore)
}

func TestARebindingResumesAfterAnyWrite(t *testing.T) {
	// Two volumes are retained; the claim gets a finalizer, is deleted, and loses its protection; the new volume is
	// reserved; the old claim is let go; the new claim is made; and the new volume's policy is restored.
	const writes = 9
	for limit := range writes {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s, stored := boundClaim(t), []byte(`{"claim": {"metadata": {"uid": "first"}}}`)
				errInterrupted, made := errors.New("interrupted"), 0
				s.Before = func(r fakeapi.Request) error {
					if r.IsWrite() && made == limit {
						return errInterrupted
					} else if r.IsWrite() {
						made++
					}
					return nil
				}
				if err := rebindToNew(t.Context(), s, &stored); !errors.Is(err, errInterrupted) {
					t.Fatal("the first run ended with", err)
				}
				s.Before = nil
				if err := rebindToNew(t.Context(), s, &stored); err != nil {
					t.Fatal(err)
				}
				claim := fakeapi.Get[corev1.PersistentVolumeClaim](s, claimKey)
				if claim.Spec.VolumeName != "new" || claim.Status.Phase != corev1.ClaimBound ||
					claim.Labels["app"] != "db" || len(claim.Finalizers) > 0 {
					t.Errorf("the claim is %v", claim)
				}
				var policies []string
				for _, pv := range fakeapi.List[corev1.PersistentVolume](s, "persistentvolumes") {
					policies = append(policies, pv.Name+" "+string(pv.Spec.PersistentVolumeReclaimPolicy))
				}
				if want := []string{"new Delete", "old Retain"}; !slices.Equal(policies, want) {
					t.Errorf("the policies are %v, want %v", policies, want)
				}
			})
		})
	}
}

func TestAVolumeOfAnotherClaimIsNotChanged(t *testing.T) {
	s := boundClaim(t)
	s.Set("persistentvolumes/new", "{spec: {claimRef: {namespace: other}}}")
	s.After = func(r fakeapi.Request) { t.Errorf("%s was changed", r.Key()) }
	c := Claim{Client: s.Client(), Namespace: "ns", Name: "data", Draft: "draft"}
	for _, err := range []error{c.Retain(t.Context(), "new"), c.Reserve(t.Context(), "new", "data")} {
		if !errors.Is(err, ErrForeign) {
			t.Errorf("got %v, want %v", err, ErrForeign)
		}
	}
}

// The volume controller tries a binding that failed again only when the claim changes, or after 15 seconds.
func TestABindingThatFailsAtFirstIsTriedAgainAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, stored := boundClaim(t), []byte(`{"claim": {"metadata": {"uid": "first"}}}`)
		bind := s.After
		s.After = func(r fakeapi.Request) {
			if r.Verb != "create" {
				bind(r)
			}
		}
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		err := rebindToNew(ctx, s, &stored)
		if claim := fakeapi.Get[corev1.PersistentVolumeClaim](s, claimKey); err != nil || len(claim.Annotations) != 1 {
			t.Fatal(err, claim.Annotations)
		}
	})
}
