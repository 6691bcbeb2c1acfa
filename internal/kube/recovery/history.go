package recovery

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const historyKey, historyVersion = "csi.hawser.io/undone", 1

// history is an annotation on a PersistentVolume. It says which of its claim's writes the volume lacks, so that a
// backup of those is not taken for the claim's newest.
type history struct {
	Version int      `json:"version"`
	Undone  []undone `json:"undone"`
}

// undone is a time whose writes were given up. At its end, the claim got the volume with the id By.
type undone struct {
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	By    string    `json:"by"`
}

// maxUndone bounds the annotation.
const maxUndone = 32

func undoneOf(pv *corev1.PersistentVolume) []undone {
	var h history
	if pv == nil || statefile.Decode([]byte(pv.Annotations[historyKey]), historyVersion, &h) != nil {
		return nil
	}
	return h.Undone
}

// undoneAt returns when the claim gave up the writes that a pick holds, or the zero time if it has not.
func (l lineage) undoneAt(pick Pick) time.Time {
	for _, u := range undoneOf(l.volume) {
		if at := pick.Point.Time; !pick.Current && pick.Copy.Volume != u.By && at.After(u.Since) && !at.After(u.Until) {
			return u.Until
		}
	}
	return time.Time{}
}

// Instants is the part of a unit's Asked that has the time of each claim's copy. A tenant who forges it changes only
// which of the tenant's own copies is preferred.
type Instants struct {
	AsOf map[string]time.Time `json:"asOf,omitempty"`
}

// InstantsOf returns the times of the picks that are not empty.
func InstantsOf(picks []Pick) Instants {
	instants := Instants{AsOf: map[string]time.Time{}}
	for _, pick := range picks {
		if pick.Point != nil {
			instants.AsOf[pick.Claim] = pick.Point.Time
		}
	}
	return instants
}

func asOf(u *cutover.Unit, claim string) (time.Time, bool) {
	var instants Instants
	_ = json.Unmarshal(u.Asked, &instants) // a move has none
	at, found := instants.AsOf[claim]
	return at, found
}

// Outdates returns a pick that is newer than what a unit had chosen for the same claim, or nil.
func (c Choice) Outdates(u *cutover.Unit) *Pick {
	for _, pick := range c.Picks {
		chosen, found := asOf(u, pick.Claim)
		if !found || pick.Point == nil {
			continue
		}
		// A unit takes its standby as it is when it is sealed, and not as it was when it was chosen.
		own := pick.Point.Kind == Standby && slices.ContainsFunc(u.Members, func(m *cutover.Member) bool {
			return m.Name() == pick.Claim && IsPromoted(m) && keeperOf(m) == pick.Point.Node
		})
		if pick.Point.Time.After(chosen) && !own {
			return &pick
		}
	}
	return nil
}

// noteHistory gives the volume that a claim has just got its history, and tells the claim's schedules of a restore.
func noteHistory(ctx context.Context, u *cutover.Unit, m *cutover.Member) error {
	claim, err := kube.Find(ctx, u.API.Claims(u.Namespace), m.Name())
	if claim == nil || claim.Spec.VolumeName != m.To.Volume {
		return err
	}
	old, err := kube.Find(ctx, u.API.Volumes(), m.From.Volume)
	if err != nil {
		return err
	}
	since, restored := asOf(u, m.Name())
	if !restored && !m.Back && undoneOf(old) == nil {
		return nil
	}
	if restored || m.Back {
		err := u.Binding(m).EditClaim(ctx, claim.Name, func(claim *corev1.PersistentVolumeClaim) {
			metav1.SetMetaDataAnnotation(&claim.ObjectMeta, wellknown.RestoredAt, Stamp(claim.CreationTimestamp.Time))
		})
		if err != nil {
			return err
		}
	}
	return u.Binding(m).EditVolume(ctx, m.To.Volume, func(pv *corev1.PersistentVolume) {
		// The claim was made again for the swap, so a repeated call finds the same time.
		all, last := undoneOf(old), undone{since, claim.CreationTimestamp.Time, handleOf(pv)}
		if m.Back { // all that other volumes were given since this one was made
			last.Since = pv.CreationTimestamp.Time
			all = append(slices.DeleteFunc(undoneOf(pv), func(u undone) bool { return u.Until.Equal(last.Until) }), last)
		} else if restored { // the copy may bring back what an earlier restore gave up
			all = append(slices.DeleteFunc(all, func(u undone) bool { return !u.Until.Before(since) }), last)
		}
		text, _ := json.Marshal(history{historyVersion, all[max(0, len(all)-maxUndone):]}) // all came from JSON
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, historyKey, string(text))
	})
}
