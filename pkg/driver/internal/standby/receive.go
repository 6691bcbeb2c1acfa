package standby

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// A standby is compared with its volume once in compareEvery, a step in each pass, so that its lag does not grow.
const (
	compareEvery = 7 * 24 * time.Hour
	compareStep  = 256 << 20
)

// receiver is one pass, on the standbys' node.
type receiver struct {
	*Manager
	set   string
	flush bool
	// worked is how long the pass went on after its plan.
	worked time.Duration
	// idle means that nothing had changed, and afterIdle that the last pass found the same.
	idle, afterIdle bool

	request passRequest
	// asked is before the request was sent, and so before the instant.
	asked moment
	files []sizedFile
}

func (p *receiver) run(ctx context.Context) error {
	if err := p.settle(ctx, p.set); err != nil {
		return err
	}
	members := p.members(p.set)
	p.ask(members)
	session, err := p.Peers.OpenPass(ctx, members[0].Source, p.request)
	if err != nil {
		return err
	}
	defer session.Close()
	var planned plan
	if err := session.Plan(&planned); err != nil {
		return err
	}
	switch {
	case planned.Failure != nil:
		err = planned.Failure.Err()
		for _, r := range members { // all of them, since a pod can use its standbys only while they hold one instant
			if r.whole() && (planned.Diverged && !r.Diverged || planned.Ahead && !r.Ahead) {
				err = errors.Join(err, p.update(r.Volume, func(r *record) { r.Diverged, r.Ahead = true, planned.Ahead }))
			}
		}
		return err
	case planned.Idle && p.request.Has != "":
		if p.idle = true; !p.afterIdle {
			p.shrinkJournal(ctx, members)
		}
		for _, r := range members {
			r.Holds.AsOf, r.unsaved = p.asked, true
			p.remember(r)
		}
		return nil
	case len(planned.Members) != len(members):
		return fault.Unavailable.Errorf("the volumes' node planned a pass of other volumes")
	}
	began := time.Now()
	defer time.AfterFunc(recoveredAfter, func() { p.forgetProblem(p.set) }).Stop()
	// A source that has fallen silent was not worked, and must not be waited for twice.
	if err = p.receive(ctx, session, members, planned); fault.Of(err) != fault.Unavailable {
		p.worked = time.Since(began)
	}
	return err
}

func (p *receiver) ask(members []record) {
	p.asked, p.request = now(), passRequest{Version: version, Has: commonInstant(members), Flush: p.flush}
	for _, r := range members {
		wanted := wantedMember{Volume: r.Volume, Token: r.Token, Stamp: r.Holds.Stamp, Size: r.Holds.Size}
		if r.whole() && p.asked.Wall.Sub(r.Holds.Compared).Abs() > compareEvery {
			wanted.Compare = changes.Extent{Offset: r.Holds.CompareFrom, Length: compareStep}
		}
		if r.Holds.AsOf.Boot != p.asked.Boot { // anything may have happened to the disk of a node that was off
			p.request.Has = ""
		}
		p.request.Members = append(p.request.Members, wanted)
	}
}

func (p *receiver) receive(ctx context.Context, session io.ReadWriter, members []record, planned plan) error {
	var total int64
	for i, r := range members {
		file, err := p.admit(ctx, r.Volume, planned.Members[i].Size)
		if err != nil {
			return err
		}
		defer func() { _ = file.Release() }() // whatever counts is synced before
		if p.get(r.Volume).whole() != r.whole() {
			return fault.Busy.Errorf("the standby's data was lost, so it is copied again")
		}
		p.files, total = append(p.files, file), total+planned.Members[i].Size
	}
	log := p.journalOf(ctx, members, total)
	defer log.close()
	var result outcome
	err := log.record(len(members), func(journalled *transfer.Writer) (err error) {
		parts := make(spread, len(members))
		for i, r := range members {
			// A standby that holds no instant has nothing to lose, so its first copy needs no journal.
			if parts[i] = (part{patcherOf(p.files[i]), planned.Members[i].Size}); r.whole() {
				parts[i].Patcher = shifted{journalled, i}
			}
		}
		if result, err = p.read(session, parts); err != nil {
			return err
		}
		return outcome{Instant: result.Instant}.write(journalled)
	})
	for i := 0; i < len(members) && err == nil; i++ {
		if !members[i].whole() {
			err = syncData(p.files[i])
		}
	}
	if err != nil {
		return err
	}
	c := p.commitOf(members, planned, result, log.written)
	if err := p.saveCommit(p.set, c); err != nil {
		return err
	}
	return p.apply(ctx, p.set, c, log.file, p.files)
}

func (p *receiver) read(session io.ReadWriter, parts spread) (outcome, error) {
	stream, err := transfer.NewReader(session)
	if err != nil {
		return outcome{}, err
	}
	result, err := parts.read(stream, func(asked changes.Extent) error {
		i, within, err := parts.find(asked)
		if err != nil {
			return err
		}
		return answerSums(session, p.files[i], within)
	})
	if err == nil && (result.Instant == "" || len(result.Members) != len(parts)) {
		err = fault.Unavailable.Errorf("the pass ended without its instant")
	}
	return result, err
}

func (p *receiver) commitOf(members []record, planned plan, result outcome, journalled int64) commit {
	// The other node measures only a span of time. A margin covers a clock that runs fast.
	took, _ := p.asked.age(now())
	asOf := p.asked.add(max(0, min(result.After-result.After/1000, took)))
	c := commit{Version: version, JournalStore: members[0].JournalStore, Bytes: journalled}
	for i, r := range members {
		next := contents{planned.Members[i], result.Instant, asOf, r.Holds.Compared, r.Holds.CompareFrom}
		next.Stamp = result.Members[i].Stamp
		next.CompareFrom = cmp.Or(p.request.Members[i].Compare.End(), next.CompareFrom)
		if result.Members[i].ComparedAll || next.CompareFrom >= next.Size {
			next.Compared, next.CompareFrom = p.asked.Wall, 0
		}
		c.Members = append(c.Members, committed{r.Volume, digest(r.Token), r.Holds.Instant, next})
	}
	return c
}
