package repository

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// vouched are backups that were whole when their repository had a certain listing. They stay whole while it only gains
// packs and indexes, so a new backup need not check all earlier ones again. Maintenance still does, and finds their rot.
type vouched struct {
	listed  map[blob.ID]blob.Metadata
	backups []backup.Backup
	// bytes is the size of the packs that hold their data.
	bytes int64
}

// readSummaryEarly reads a repository's summary, or prepares the key of its first, while kopia derives its own key.
// The caller must call the result, which waits for that.
func (t *Target) readSummaryEarly(ctx context.Context, repository string) func() *summary {
	read := sync.OnceValue(func() *summary {
		last, err := t.readSummary(ctx, repository, []string{t.secrets[passphraseKey]})
		if last == nil && err == nil {
			_, _ = t.summaryCipher(ctx, t.secrets[passphraseKey])
		}
		return last
	})
	go read()
	return read
}

// trust takes over the backups of the summary, if that is current.
func (s *session) trust(ctx context.Context, last func() *summary) error {
	listed, err := s.blobs.all(ctx)
	if _, exists := listed[summaryBlob]; !exists || len(s.suspects) > 0 || !last().matches(listed) {
		return err
	}
	s.vouched = vouched{listed: listed, backups: last().Backups}
	for _, b := range s.vouched.backups {
		s.vouched.bytes = b.RepositoryBytes
	}
	return nil
}

func (v vouched) holdsIn(listed map[blob.ID]blob.Metadata) bool {
	listed = maps.Clone(listed)
	maps.DeleteFunc(listed, func(id blob.ID, _ blob.Metadata) bool {
		_, earlier := v.listed[id]
		return !earlier && startsWithAny(id, "p", "q", indexPrefix)
	})
	return v.listed != nil && fingerprint(listed, summarized...) == fingerprint(v.listed, summarized...)
}

// vouchFor fails unless a backup that is about to be saved is whole by a new listing.
func (s *session) vouchFor(ctx context.Context, r record) error {
	s.blobs.expire()
	listed, err := s.blobs.all(ctx)
	if err != nil {
		return err
	} else if s.suspects, err = s.blobs.notes(ctx, suspectNote); err != nil { // readers may have added notes
		return err
	}
	c, records := newChecker(s), []record{r}
	c.usage = usage{}
	if err := c.damageOf(ctx, r.top); err != nil {
		return err
	} else if err := c.date(ctx, records); err != nil {
		return err
	}
	v := &s.vouched
	if !v.holdsIn(listed) || len(v.backups) == 0 {
		*v = vouched{}
	}
	for pack := range c.usage {
		if _, counted := v.listed[pack]; !counted {
			v.bytes += listed[pack].Length
		}
	}
	v.listed, v.backups = listed, append(slices.Clip(v.backups), records[0].Backup)
	return nil
}

// describe does what session.check would, if these are exactly the vouched backups and they are still whole.
func (v vouched) describe(listed map[blob.ID]blob.Metadata, records []record) bool {
	if len(records) != len(v.backups) || !v.holdsIn(listed) {
		return false
	}
	byName := map[string]backup.Backup{}
	for _, b := range v.backups {
		id, _ := backup.ParseID(b.ID)
		byName[id.Name] = b
	}
	for i, r := range records {
		b, known := byName[r.name]
		if !known || !b.Created.Equal(r.Created) {
			return false
		}
		records[i].Verification, records[i].RepositoryBytes = b.Verification, v.bytes
	}
	return true
}
