package placement

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// AskWants is the method by which a controller reaches Wants.Answer.
const AskWants adminapi.Method = "AskWants"

// holdFor is how long a node keeps places as they are, for a controller that is deleting the standbys elsewhere.
const holdFor = 15 * time.Second

// Question is what a controller asks of a node, beside its list of wants.
type Question struct {
	// Room asks for the room in each of the node's stores.
	Room  bool   `json:"room,omitempty"`
	Moves []Move `json:"moves,omitempty"`
}

// Move changes a volume's place, unless another controller has done so first, or the volume's data is gone.
// A Move to the same place holds the volume there for a while.
type Move struct {
	Volume string `json:"volume"`
	From   Place  `json:"from"`
	To     Place  `json:"to"`
}

// Answer is a node's answer to a Question.
type Answer struct {
	Wants []Want           `json:"wants,omitempty"`
	Room  map[string]int64 `json:"room,omitempty"`
	// Refused means that none of the moves was made.
	Refused bool `json:"refused,omitempty"`
}

// Answer touches no disk for an empty Question.
func (w *Wants) Answer(ctx context.Context, q Question) (answer Answer, _ error) {
	if err := w.move(ctx, q.Moves); errors.Is(err, errHeld) {
		return Answer{Refused: true}, nil
	} else if err != nil {
		return answer, err
	}
	if q.Room {
		answer.Room = map[string]int64{}
		for _, s := range w.catalog.Stores {
			if room, err := s.Available(ctx, params.New(nil)); err == nil && !s.Excluded {
				answer.Room[s.Name] = room
			}
		}
		return answer, nil
	}
	answer.Wants = w.all()
	for i, want := range answer.Wants {
		answer.Wants[i].Pods = w.podsOf(want.Volume)
	}
	return answer, nil
}

func (w *Wants) move(ctx context.Context, moves []Move) (err error) {
	if len(moves) == 0 {
		return nil
	}
	sizes := make([]int64, len(moves))
	for i, m := range moves {
		if sizes[i], err = w.sizeOf(ctx, m.Volume); err != nil {
			return err
		}
	}
	w.changing.Lock()
	defer w.changing.Unlock()
	if slices.ContainsFunc(moves, w.refuses) {
		return errHeld
	}
	for i, m := range moves {
		want, _ := w.get(m.Volume)
		if m.From == m.To {
			w.heldUntil[m.Volume] = time.Now().Add(holdFor)
		} else if want.Volume, want.Size, want.Place = m.Volume, sizes[i], m.To; err == nil {
			err = w.save(want)
		}
	}
	return err
}

func (w *Wants) refuses(m Move) bool {
	want, known := w.get(m.Volume)
	return want.deleted() || !known && m.To.OneOff == "" || want.Place != m.From ||
		m.To.Node != m.From.Node && m.To.Node != "" && time.Now().Before(w.heldUntil[m.Volume])
}
