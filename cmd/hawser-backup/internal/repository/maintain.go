package repository

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kopia/kopia/repo"
	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/content"
	"github.com/kopia/kopia/repo/maintenance"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// kopia's lock on maintenance is a local file, and S3 has none. So servers bid for a repository in the catalog.
// A server maintains it only if its bid is from an earlier round, and is the first by name of those that are alive.
const (
	// minBidAge outlasts the time between one server's look at the catalog and its bid.
	minBidAge = 10 * time.Minute
	// bidLasts is far more than the time between rounds and the length of one.
	bidLasts = 48 * time.Hour
)

// Maintain frees the space of deleted backups, in the repositories that fall to this server. kopia's safety margins
// make that take several days.
func (t *Target) Maintain(ctx context.Context) error {
	if t.ReadOnly {
		return nil
	}
	return t.withReserve(ctx, func() error { return t.round(ctx) })
}

func (t *Target) round(ctx context.Context) error {
	me, err := t.identity()
	if err != nil {
		return err
	}
	c, err := t.catalog(ctx)
	if err != nil || len(c.repositories)+len(c.remains) == 0 {
		return err
	} else if err := t.checkClock(ctx, c); err != nil {
		return err
	}
	for _, repository := range c.remains {
		err = errors.Join(err, t.sweep(ctx, c, repository))
	}
	var mine []string
	for _, repository := range c.repositories {
		won, failure := t.bid(ctx, c, repository, me)
		err = errors.Join(err, failure)
		if won && failure == nil {
			mine = append(mine, repository)
		}
	}
	for _, repository := range mine {
		due, failure := t.due(ctx, repository)
		if due && failure == nil {
			failure = t.maintain(ctx, repository)
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", dirOf(repository), failure))
		}
	}
	return err
}

// clockEntry is an empty blob of the catalog, which is written only to read the target's clock.
const clockEntry = "clock"

// checkClock comes before anything is judged by its age. Nothing shows which of the two clocks is wrong.
func (t *Target) checkClock(ctx context.Context, c catalog) error {
	written, err := blob.PutBlobAndGetMetadata(ctx, c, clockEntry, text(""), blob.PutOptions{})
	if skew := written.Timestamp.Sub(t.now()).Abs(); err == nil && skew > maxSkew {
		return fault.Precondition.Errorf("this server's clock and that of %s differ by %v, so the server frees "+
			"no space there; set both right", t.Where(), skew.Round(time.Minute))
	}
	return err
}

func (t *Target) identity() (string, error) {
	file := filepath.Join(t.dir, "maintainer.json")
	saved := struct {
		Version int    `json:"version"`
		Name    string `json:"name"`
	}{1, strings.ToLower(rand.Text())}
	err := statefile.Load(file, saved.Version, &saved)
	if errors.Is(err, os.ErrNotExist) {
		err = statefile.Save(file, saved)
	}
	return saved.Name, err
}

func (t *Target) bid(ctx context.Context, c catalog, repository, me string) (won bool, err error) {
	own := blob.ID(repository + "-" + me)
	var first blob.Metadata
	for _, bid := range c.bids[repository] {
		if t.now().Sub(bid.Timestamp) < bidLasts && (first.BlobID == "" || bid.BlobID < first.BlobID) {
			first = bid
		}
	}
	oldEnough := t.now().Sub(first.Timestamp) > minBidAge
	if first.BlobID == "" || first.BlobID == own && t.now().Sub(first.Timestamp) > bidLasts/4 {
		err = c.PutBlob(ctx, own, catalogEntry, blob.PutOptions{})
	}
	for _, bid := range c.bids[repository] {
		lost := bid.BlobID == own && first.BlobID != "" && first.BlobID != own
		dead := t.now().Sub(bid.Timestamp) > 2*bidLasts
		if lost || dead && bid.BlobID != own {
			err = errors.Join(err, c.DeleteBlob(ctx, bid.BlobID))
		}
	}
	return first.BlobID == own && oldEnough, err
}

func (t *Target) maintain(ctx context.Context, repository string) error {
	if t.Path != "" {
		if err := removeTemporaries(filepath.Join(t.Path, dirOf(repository)), t.now().Add(-24*time.Hour)); err != nil {
			return err
		}
	}
	safety := maintenance.SafetyFull
	return t.withReserve(ctx, func() error {
		err := t.withSession(ctx, repository, maintaining, func(ctx context.Context, s *session) error {
			if handled, err := t.retireIfEmpty(ctx, s); handled || err != nil {
				return err
			}
			unused, err := s.maintain(ctx, safety)
			if err != nil {
				return err
			}
			t.summarize(ctx, s, lookEvery)
			if tidy, err := s.tidy(ctx); unused || !tidy || err != nil {
				return err
			}
			return t.settle(repository)
		})
		// withReserve tries again only on a full target. There kopia must not copy short packs before it frees any.
		safety.RewriteMinAge = math.MaxInt64
		return ignoreEmpty(err)
	})
}

// maintain also reports whether any content is unused, or may be.
func (s *session) maintain(ctx context.Context, safety maintenance.SafetyParameters) (unused bool, _ error) {
	if err := s.dropBookkeeping(ctx); err != nil {
		return true, err
	}
	began, unused := s.Time(), true
	s.DisableIndexRefresh() // the snapshots and the contents must be those of one instant
	failure := s.write(ctx, func(ctx context.Context, w repo.DirectRepositoryWriter) error {
		if err := cmp.Or(s.compactInParts(ctx, indexPartBytes), setOwner(ctx, w)); err != nil {
			return err
		}
		full := func(ctx context.Context, run maintenance.RunParameters) (err error) {
			if unused, err = s.collect(ctx, w, run); err != nil {
				return err
			}
			run.Params.ListParallelism = 3 // with more, kopia lists each kind of blob in 16 parts
			return maintenance.Run(ctx, run, safety)
		}
		return maintenance.RunExclusive(ctx, shortPacksOnly{w}, maintenance.ModeFull, false, full)
	})
	if failure == nil {
		return unused, nil
	}
	// What kopia could not read would fail every later round too, and be reused by the next backup.
	schedule, err := maintenance.GetSchedule(ctx, s)
	if err != nil {
		return true, err
	}
	metRot := slices.ContainsFunc(schedule.Runs[maintenance.TaskRewriteContentsFull], func(r maintenance.RunInfo) bool {
		return !r.Success && !r.Start.Before(began)
	})
	return true, cmp.Or(s.discardLostContents(ctx, metRot),
		fmt.Errorf("the repository frees no space until its damaged backups are deleted: %w", failure))
}

// dropBookkeeping deletes what kopia can do without and would fail on for ever: a schedule that cannot be read,
// and the markers of sessions that have expired.
func (s *session) dropBookkeeping(ctx context.Context) error {
	markers, err := blob.ListAllBlobs(ctx, s.blobs, content.BlobIDPrefixSession)
	if err != nil {
		return err
	}
	useless := blob.IDsFromMetadata(slices.DeleteFunc(markers, func(marker blob.Metadata) bool {
		return s.Time().Sub(marker.Timestamp) < maintenance.SafetyFull.SessionExpirationAge
	}))
	if _, err := maintenance.GetSchedule(ctx, s); err != nil {
		useless = append(useless, "kopia.maintenance")
	}
	return blob.DeleteMultiple(ctx, s.blobs, useless, 1)
}

// Without this, a deleted content whose pack has been lost would stop kopia's maintenance for ever.
func init() { _ = os.Setenv("KOPIA_IGNORE_MAINTENANCE_REWRITE_ERROR", "true") }

// setOwner is needed since kopia maintains no repository that has no owner. To kopia, every server is the same user.
func setOwner(ctx context.Context, w repo.DirectRepositoryWriter) error {
	if owned, err := maintenance.IsOwnedByThisUser(ctx, w); owned || err != nil {
		return err
	}
	params := maintenance.DefaultParams()
	params.Owner = w.ClientOptions().UsernameAtHost()
	return cmp.Or(maintenance.SetParams(ctx, w, &params), w.Flush(ctx))
}
