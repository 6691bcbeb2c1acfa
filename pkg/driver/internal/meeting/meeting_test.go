package meeting

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

var pair = Key{Target: "nas", Set: "shop/db", Members: 2}

func newHall() (*Hall, *[]Outcome) {
	var ended []Outcome
	return &Hall{Ended: func(o Outcome) { ended = append(ended, o) }}, &ended
}

// await takes steps until all have reached the stage or the set is mixed.
func await(seat Seat, stage Stage) State {
	for {
		if state := seat(Step{Reach: stage}); state.Passed >= stage || state.Mixed != "" {
			return state
		}
	}
}

func wantMixed(t *testing.T, state State, why string) {
	t.Helper()
	if !strings.Contains(state.Mixed, why) {
		t.Errorf("got %+v; want it mixed because of %q", state, why)
	}
}

func TestAMissingMemberIsAwaitedForABoundedTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hall, ended := newHall()
		began := time.Now()
		hall.Join(Key{Target: "nas", Set: "other/db", Members: 2}, "b")(Step{Reach: Held})
		wantMixed(t, await(hall.Join(pair, "a"), Present), "only 1 of the set's 2")
		if waited := time.Since(began); waited < ArrivalLimit || waited > ArrivalLimit+4*StepWait {
			t.Errorf("it waited for %v", waited)
		}
		wantMixed(t, hall.Join(pair, "b")(Step{Reach: Present}), "only 1 of the set's 2")
		if !slices.Equal(*ended, []Outcome{Mixed}) {
			t.Errorf("the outcomes are %v", *ended)
		}
		time.Sleep(keepMixed + time.Second)
		if synctest.Wait(); hall.meetings[pair] != nil {
			t.Error("the meeting is never forgotten")
		}
	})
}

func TestAMemberThatFailsEarlyMayComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hall, ended := newHall()
		a := hall.Join(pair, "a")
		hall.Join(pair, "b")(Step{Leave: true, Trouble: "the target is down"})
		a(Step{Reach: Held})
		b := hall.Join(pair, "b")
		if first, second := await(b, Held), await(a, Held); first.Instant.IsZero() || first != second {
			t.Errorf("the members heard %+v and %+v", first, second)
		}
		a(Step{Leave: true})
		b(Step{Leave: true})
		if !slices.Equal(*ended, []Outcome{OneInstant}) || len(hall.meetings) > 0 {
			t.Errorf("the outcomes are %v, and %d meetings are left", *ended, len(hall.meetings))
		}
	})
}

func TestAMemberThatKeepsFailingHoldsNobodyForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hall, _ := newHall()
		a := hall.Join(pair, "a")
		var state State
		for began := time.Now(); state.Mixed == "" && time.Since(began) < 2*ArrivalLimit; state = a(Step{Reach: Present}) {
			hall.Join(pair, "b")(Step{Leave: true, Trouble: "its store is full"})
		}
		wantMixed(t, state, "its store is full")
	})
}

func TestASetTakesNoMoreThanItsMembers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hall, _ := newHall()
		a, b := hall.Join(pair, "a"), hall.Join(pair, "b")
		wantMixed(t, await(hall.Join(pair, "a"), Held), "same volume")
		wantMixed(t, await(hall.Join(pair, "c"), Held), "already had its 2")
		if a(Step{Reach: Held}); await(b, Held).Instant.IsZero() {
			t.Error("those who were refused have spoiled the set")
		}
		wantMixed(t, await(hall.Join(Key{Set: "shop/all", Members: 17}, "a"), Held), "at most 16")
	})
}

// Members come, step and go in any order. An instant is heard only if, at that time, all had said that they are held.
func TestAnInstantIsOneAtWhichAllWereHeld(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		hall, _ := newHall()
		key := Key{Members: rapid.IntRange(2, 3).Draw(t, "members")}
		seated, held, proven := map[string]*meeting{}, map[string]bool{}, map[time.Time]bool{}
		for range 40 {
			volume := fmt.Sprint(rapid.IntRange(0, key.Members).Draw(t, "volume"))
			if seated[volume] == nil {
				if m := hall.meetings[key]; m == nil || m.refusal(volume) == "" {
					hall.Join(key, volume)
					seated[volume] = hall.meetings[key]
				}
				continue
			}
			step := rapid.SampledFrom([]Step{{Reach: Held}, {Reach: Present}, {Reach: Ready}, {Leave: true}}).Draw(t, "step")
			state, _ := seated[volume].apply(volume, step)
			if step.Reach == Held {
				held[volume] = true
			} else if step.Leave {
				delete(held, volume)
				delete(seated, volume)
			}
			if !state.Instant.IsZero() && !proven[state.Instant] && len(held) != key.Members {
				t.Fatalf("there is an instant, though only %v are held", held)
			}
			proven[state.Instant] = true
		}
	})
}
