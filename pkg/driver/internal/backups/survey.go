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

// Survey fails if a part of the target that might hold the namespace's newest backup cannot be read.
func (t *Targets) Survey(ctx context.Context, req backup.SurveyRequest) (backup.Survey, error) {
	survey := backup.Survey{Where: t.byName[req.Target].Where(), Oldest: map[string]time.Time{}}
	if err := t.Check(req.Target); err != nil {
		return survey, fault.Invalid.Errorf(`key "restoreFrom": %w`, err)
	}
	found, err := t.listSince(ctx, req.Target, time.Now().Add(-req.MaxAge))
	if err != nil {
		return survey, err
	} else if why := found.Unreadable[req.Namespace]; why != "" {
		return survey, fault.Unavailable.Errorf("%s", why)
	}
	survey.Confirmed = found.Confirmed
	homes := map[string]string{} // by volume, for the backups that name no namespace
	for _, b := range found.Backups {
		homes[b.Volume] = cmp.Or(b.Home(), homes[b.Volume])
	}
	for _, b := range found.Backups {
		if oldest, seen := survey.Oldest[b.Cluster]; !seen || b.Created.Before(oldest) {
			survey.Oldest[b.Cluster] = b.Created
		}
		if home := cmp.Or(b.Home(), homes[b.Volume]); home == "" && b.Set != nil {
			survey.Homeless = b.ID
		} else if home == req.Namespace {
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
			for namespace, why := range l.reply.Unreadable {
				l.reply.Unreadable[namespace] = operation.Redact(ctx, why)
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
