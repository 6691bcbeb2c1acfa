package backups

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// keepListing bounds the age of a listing that is used again, and how long it takes up memory.
const keepListing = 2 * time.Minute

// listings lets the claims of a whole cluster share the listings of one target.
type listings struct {
	running flight.Group[*listing]
	last    atomic.Pointer[listing]
}

type listing struct {
	began time.Time
	reply backup.Reply
	err   error
}

// Survey fails if any part of the target cannot be read, since that part might hold the namespace's newest backup.
func (t *Targets) Survey(ctx context.Context, req backup.SurveyRequest) (backup.Survey, error) {
	survey := backup.Survey{Where: t.byName[req.Target].Where(), Oldest: map[string]time.Time{}}
	if err := t.Check(req.Target); err != nil {
		return survey, fault.Invalid.Errorf(`key "restoreFrom": %w`, err)
	}
	found, err := t.listSince(ctx, req.Target, time.Now().Add(-req.MaxAge))
	if err != nil {
		return survey, err
	}
	survey.Confirmed = found.Confirmed
	for _, b := range found.Backups {
		if oldest, seen := survey.Oldest[b.Cluster]; !seen || b.Created.Before(oldest) {
			survey.Oldest[b.Cluster] = b.Created
		}
		// The data belongs where the backup was asked for, even if the volume was first made for another namespace.
		if cmp.Or(b.SnapshotNamespace, b.Namespace) == req.Namespace {
			if b.Namespace != req.Namespace {
				b.Namespace, b.Claim = req.Namespace, ""
			}
			survey.Backups = append(survey.Backups, b)
		}
	}
	return survey, nil
}

func (t *Targets) listSince(ctx context.Context, target string, since time.Time) (_ backup.Reply, err error) {
	shared := t.listings[target]
	found := shared.last.Load()
	for found == nil || found.began.Before(since) {
		found, err = shared.running.Share(ctx, "", func() *listing {
			ctx, l := context.WithoutCancel(ctx), &listing{began: time.Now()}
			request := backup.Request{Verb: backup.List, ID: backup.ID{Target: target}}
			if l.reply, l.err = t.replyTo(ctx, request, command.Command{Limit: quickLimit}); l.err != nil {
				l.err = fault.Unavailable.Errorf("%s", operation.Redact(ctx, l.err.Error())) // other calls share it
			}
			shared.last.Store(l)
			time.AfterFunc(keepListing, func() { shared.last.CompareAndSwap(l, nil) })
			return l
		})
		if err != nil {
			return backup.Reply{}, err
		}
	}
	return found.reply, found.err
}
