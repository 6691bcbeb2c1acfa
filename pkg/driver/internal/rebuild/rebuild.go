// Package rebuild chooses the backup that fills a new claim of a class with the parameter restoreFrom.
//
// A claim gets an empty volume only if it has asked for one, or provably has no backup. On any doubt it waits, with an
// error that says what would end the doubt.
package rebuild

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/apiserver"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Outcome is what a call did for its claim.
type Outcome string

// The outcomes. A claim waits at each of many calls.
const (
	Restored Outcome = "restored"
	Empty    Outcome = "empty"
	Waiting  Outcome = "waiting"
)

// Filler decides for the claims of one server.
type Filler struct {
	Survey func(context.Context, backup.SurveyRequest) (backup.Survey, error)
	Count  func(Outcome)
	// Kubernetes is nil if the server has no service account. It then goes by the target and by its own memory.
	Kubernetes *Kubernetes

	// attempts has an *attempt for each request that has not succeeded, by its name.
	attempts sync.Map
	// promised has, without Kubernetes, the plan that each claim is to follow because another claim of its set did.
	promised sync.Map
}

// Request is a CreateVolume request with no content source.
type Request struct{ Name, Target, Namespace, Claim string }

type attempt struct {
	began time.Time
	// chosen is set while the volume is being filled, so that the retries which ask after it read nothing.
	chosen *choice
}

// remember is far longer than the pause between a provisioner's retries.
const remember = time.Hour

// keep returns the key's value, which is this one if it had none, and forgets it in time.
func keep[V any](entries *sync.Map, key any, value *V) *V {
	found, known := entries.LoadOrStore(key, value)
	if !known {
		time.AfterFunc(remember, func() { entries.CompareAndDelete(key, value) })
	}
	return found.(*V)
}

// Fill calls create with the id of the backup that the claim is to get, or with none if it is to be empty.
// create reports whether the volume is still being filled.
func (f *Filler) Fill(ctx context.Context, req Request, create func(backupID string) (busy bool, _ error)) error {
	if req.Namespace == "" || req.Claim == "" {
		return fault.Invalid.Errorf(`"restoreFrom" needs the claim's name; give the provisioner --extra-create-metadata`)
	} else if err := operation.Lock(ctx, "the choice of a backup for "+req.Name); err != nil {
		return err
	}
	a := keep(&f.attempts, req.Name, &attempt{began: time.Now()})
	if a.chosen == nil {
		// The first listing begins after the request. Retries share listings, the more so the longer they have waited.
		chosen, err := f.decide(ctx, req, time.Since(a.began)/2)
		if fault.Of(err) == fault.Invalid {
			return err
		} else if err != nil {
			f.Count(Waiting)
			return fault.Unavailable.Errorf("the claim waits to be restored from the target %q: %w", req.Target, err)
		}
		a.chosen = &chosen
	}
	chosen := *a.chosen
	busy, err := create(chosen.plan[req.Claim].Backup)
	if busy {
		return err
	}
	a.chosen = nil // a restore that has failed may have found damage that no listing had shown
	f.promised.Delete(Request{Target: req.Target, Namespace: req.Namespace, Claim: req.Claim})
	if err == nil {
		f.attempts.Delete(req.Name)
		f.report(ctx, req, chosen)
	}
	return err
}

func (f *Filler) report(ctx context.Context, req Request, chosen choice) {
	outcome, reason := Restored, "Restored"
	if chosen.story == "" {
		return
	} else if chosen.plan == nil {
		outcome, reason = Empty, "StartedEmpty"
	}
	f.Count(outcome)
	log := klog.FromContext(ctx).WithValues("claim", klog.KRef(req.Namespace, req.Claim))
	log.Info(chosen.story)
	if f.Kubernetes != nil {
		if err := f.Kubernetes.announce(ctx, req, chosen, reason); err != nil {
			log.Error(err, "The claim's event could not be recorded")
		}
	}
}

func (f *Filler) decide(ctx context.Context, req Request, maxAge time.Duration) (choice, error) {
	q := question{Request: req}
	if f.Kubernetes == nil && mover.IsTemporary(req.Claim, mover.Name) {
		return choice{}, nil
	} else if f.Kubernetes != nil {
		var err error
		if q.claims, err = f.Kubernetes.claimsIn(ctx, req.Namespace); err != nil {
			return choice{}, err
		} else if chosen, exempt, err := q.exempt(); exempt || err != nil {
			return chosen, err
		}
	}
	survey, err := f.Survey(ctx, backup.SurveyRequest{Target: req.Target, Namespace: req.Namespace, MaxAge: maxAge})
	if fault.Of(err) == fault.Invalid {
		return choice{}, err
	} else if err != nil {
		return choice{}, fmt.Errorf("a part of the target that might have its newest backup cannot be read: %w", err)
	}
	if f.Kubernetes == nil {
		return f.decideAlone(q, survey)
	}
	return f.Kubernetes.decide(ctx, q, survey)
}

func (f *Filler) decideAlone(q question, survey backup.Survey) (choice, error) {
	keyOf := func(claim string) Request { return Request{Target: q.Target, Namespace: q.Namespace, Claim: claim} }
	if promised, found := f.promised.Load(keyOf(q.Claim)); found {
		q.promised = *promised.(*plan)
	}
	chosen, err := q.choose(survey)
	if q.promised == nil && len(chosen.plan) > 1 {
		for claim := range chosen.plan {
			f.promised.Delete(keyOf(claim))
			keep(&f.promised, keyOf(claim), &chosen.plan)
		}
	}
	return chosen, err
}

// volumeName is how the provisioner names the volume of the claim with a UID.
var volumeName = regexp.MustCompile(`^pvc-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})$`)

// exempt reports whether the claim is to be empty whatever the target holds.
func (q question) exempt() (_ choice, exempt bool, _ error) {
	own, exists := q.claims[q.Claim]
	// The provisioner asks until it gets a volume even if the claim has been deleted, and then deletes that volume.
	if uid := volumeName.FindStringSubmatch(q.Name); uid != nil && uid[1] != own.Metadata.UID {
		return choice{}, true, nil
	} else if !exists {
		return choice{}, false, errors.New("the namespace has no such claim")
	} else if own.optsOut() {
		return choice{uid: own.Metadata.UID, story: "The claim starts empty, as its annotation " + restoreKey + " asks"},
			true, nil
	}
	return choice{}, own.temporary(), nil
}

// agreeTries allows for a write to each claim of a set, while the other claims write too.
const agreeTries = 3 * backup.MaxMembers

// decide returns a choice only once it has read that choice back from the claim, beside the plans of the other claims.
// So of two claims that choose at once, under either driver name, at least one sees what the other chose.
func (k *Kubernetes) decide(ctx context.Context, q question, survey backup.Survey) (chosen choice, err error) {
	if q.place, err = k.placeOf(ctx, q.Namespace); err != nil {
		return chosen, err
	} else if err := k.noteFirstOwner(ctx, q, survey); err != nil {
		return chosen, err
	}
	uid, wrote := q.claims[q.Claim].Metadata.UID, false
	for range agreeTries {
		if q.claims, err = k.claimsIn(ctx, q.Namespace); err != nil {
			return chosen, err
		}
		own := q.claims[q.Claim]
		if own.Metadata.UID != uid || own.optsOut() {
			break
		}
		chosen, err = q.choose(survey)
		if chosen.uid = uid; err != nil && wrote { // nothing has been filled yet, so this claim can give way
			return chosen, errors.Join(err, k.setPlan(ctx, own, nil))
		} else if err != nil {
			return chosen, err
		}
		holder, updated := q.nextWrite(chosen.plan)
		if updated == nil {
			return chosen, nil
		}
		if err := k.setPlan(ctx, holder, updated); err == nil {
			wrote = wrote || holder.Metadata.Name == q.Claim
		} else if !errors.Is(err, apiserver.ErrConflict) {
			return chosen, err
		}
	}
	return chosen, errors.New("it or the other claims of its set changed while their backups were being chosen")
}
