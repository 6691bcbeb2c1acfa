package repository

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/object"
	"github.com/kopia/kopia/snapshot"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

const (
	recordVersion = 1
	// nameTag finds a backup's snapshot. pin keeps any retention policy from deleting it.
	nameTag, pin = "tag:hawser", "hawser"
)

// record is the description of a backup's kopia snapshot.
type record struct {
	Version int `json:"version"`
	backup.Backup
	Header transfer.Header `json:"header"`
	// Root is the image, or the index of a tree. Zeros are objects that a restore need not read.
	Root  object.ID   `json:"root"`
	Zeros []object.ID `json:"zeros,omitempty"`

	name string
	// top is the snapshot's directory, from which all of its objects can be reached.
	top object.ID
}

// records returns the backups with these tags, in the order in which they were saved.
func (t *Target) records(ctx context.Context, s *session, tags map[string]string) (records []record, err error) {
	manifests, err := snapshot.ListSnapshotManifests(ctx, s, nil, tags)
	for _, id := range manifests {
		saved, err := snapshot.LoadSnapshot(ctx, s, id)
		if err != nil {
			return nil, err
		} else if name := saved.Tags[nameTag]; name == "" || s.deleted[name] { // stock kopia's have no name
			continue
		}
		var r record
		if err := statefile.Decode([]byte(saved.Description), recordVersion, &r); errors.Is(err,
			statefile.ErrVersion) {
			return nil, fault.Precondition.Errorf("a backup in %s: %w", t.Where(), err)
		} else if err != nil {
			return nil, err
		}
		r.name, r.top = t.adopt(&r.Backup, s.name).Name, saved.RootObjectID()
		records = append(records, r)
	}
	return records, err
}

// adopt says where a backup was found. Another cluster may have given the target another name.
func (t *Target) adopt(b *backup.Backup, repository string) backup.ID {
	id, _ := backup.ParseID(b.ID)
	id.Target = t.Name
	b.ID, b.Target, b.Repository = id.String(), t.Name, dirOf(repository)
	return id
}

var errLostManifests = errors.New("the descriptions of some backups have been lost")

func (t *Target) record(ctx context.Context, s *session, name string) (record, error) {
	switch found, err := t.records(ctx, s, map[string]string{nameTag: name}); {
	case err != nil:
		return record{}, err
	case len(found) > 0:
		return found[len(found)-1], nil
	case s.others() != nil:
		return record{}, s.others()
	case s.lostManifests:
		return record{}, errLostManifests
	}
	return record{}, t.noSuchBackup()
}

func (t *Target) noSuchBackup() error {
	return fault.NotFound.Errorf("%s holds no such backup", t.Where())
}

func isDamaged(b backup.Backup) bool { return b.Damage != "" }

func backupsOf(records []record) (backups []backup.Backup) {
	for _, r := range records {
		backups = append(backups, r.Backup)
	}
	return backups
}

func (t *Target) list(ctx context.Context, repository string) (backups []backup.Backup, err error) {
	err = t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
		records, err := t.records(ctx, s, nil)
		if err = cmp.Or(err, s.check(ctx, records)); err != nil {
			return err
		}
		backups = append(backups, backupsOf(records)...)
		if s.lostManifests {
			return cmp.Or(s.others(), errLostManifests)
		}
		return s.others()
	})
	return backups, err
}

// recentCount is how many of the latest backups Prepare checks. Store checks a base of any age.
const recentCount = 3

// recent also reports whether the repository can take a new backup. A summary that is current answers for it,
// unless that would make the id's own backup ready.
func (t *Target) recent(
	ctx context.Context, repository string, id backup.ID,
) (backups []backup.Backup, usable bool, err error) {
	last, err := t.summaryOf(ctx, repository, []string{t.secrets[passphraseKey]})
	if fault.Of(err) == fault.Unavailable {
		return nil, false, err
	} else if last != nil && !has(last.Backups, id.String()) {
		return last.Backups, true, nil
	}
	err = t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
		usable = s.passphrase == t.secrets[passphraseKey] && !s.shared()
		records, err := t.records(ctx, s, nil)
		first := max(0, len(records)-recentCount)
		if own := slices.IndexFunc(records, func(r record) bool { return r.name == id.Name }); own >= 0 {
			first = min(first, own)
		}
		err = cmp.Or(err, s.check(ctx, records[first:]), s.others())
		backups = append(backups, backupsOf(records)...)
		return err
	})
	return backups, usable && err == nil, err
}

// List returns every backup that can be read, and says why others cannot.
func (t *Target) List(ctx context.Context) ([]backup.Backup, error) {
	return t.listAll(ctx, func(_ string, _ []backup.Backup, failure error) error { return failure })
}

// Survey is List, but it does not fail for an unreadable repository whose namespace is known.
func (t *Target) Survey(ctx context.Context) (reply backup.Reply, err error) {
	reply.Unreadable = map[string]string{}
	reply.Backups, err = t.listAll(ctx, func(repository string, found []backup.Backup, failure error) error {
		passphrases, _ := t.passphrases(ctx)
		if last, _ := t.readSummary(ctx, repository, passphrases); last != nil {
			found = slices.Concat(found, last.Backups)
		}
		if len(found) == 0 || slices.ContainsFunc(found, func(b backup.Backup) bool { return b.Origin() == "" }) {
			return failure
		}
		for _, b := range found {
			reply.Unreadable[b.Home()] = failure.Error()
		}
		return nil
	})
	if err == nil {
		reply.Confirmed, err = t.Confirmed(ctx)
	}
	return reply, err
}

// listAll lets judge decide whether an unreadable repository, in which some backups may have been found, is a failure.
func (t *Target) listAll(
	ctx context.Context, judge func(repository string, found []backup.Backup, failure error) error,
) (all []backup.Backup, err error) {
	c, err := t.catalog(ctx)
	if err != nil {
		return nil, err
	}
	summaries, unavailable := t.summaries(ctx, c.repositories)
	checkPassphrase := sync.OnceValue(func() error { return t.checkPassphrase(ctx, c) })
	for i, repository := range c.repositories {
		if summaries[i] != nil {
			all = append(all, summaries[i].Backups...)
			continue
		} else if unavailable != nil {
			continue
		}
		found, failure := t.list(ctx, repository)
		if errors.Is(failure, errRetired) {
			continue
		} else if !c.entries[blob.ID(repository)] { // the attempt to create the repository may have been killed
			failure = ignoreEmpty(failure)
		}
		if kind := fault.Of(failure); kind == fault.Unavailable || kind == fault.Denied && checkPassphrase() != nil {
			return all, errors.Join(err, failure)
		} else if failure != nil {
			err = errors.Join(err, judge(repository, found, fmt.Errorf("%s: %w", dirOf(repository), failure)))
		}
		all = append(all, found...)
	}
	for _, repository := range c.remains {
		if unavailable == nil {
			found, _ := t.list(ctx, repository) // most are garbage
			all = append(all, slices.DeleteFunc(found, isDamaged)...)
		}
	}
	return all, cmp.Or(unavailable, err)
}

// Check returns these backups, and reports one that does not exist as damaged. It leaves out the backups
// that it cannot check, and its error says why.
func (t *Target) Check(ctx context.Context, ids []backup.ID) (all []backup.Backup, err error) {
	byVolume := map[string][]backup.ID{}
	for _, id := range ids {
		byVolume[id.Repository] = append(byVolume[id.Repository], id)
	}
	for volume, ids := range byVolume {
		found, failure := t.checkVolume(ctx, volume, ids)
		if fault.Of(failure) == fault.Unavailable { // each other repository would fail too, after as long a wait
			return all, errors.Join(err, failure)
		}
		unknown := fault.NotFound.Ignore(failure) != nil && !errors.Is(failure, errDamaged)
		if unknown && slices.ContainsFunc(ids, func(id backup.ID) bool { return found[id.Name].ID == "" }) {
			err = errors.Join(err, failure)
		}
		for _, id := range ids {
			b, exists := found[id.Name]
			if !exists && unknown {
				continue
			} else if !exists {
				b = backup.Backup{Repository: dirOf(volume), Damage: cmp.Or(failure, t.noSuchBackup()).Error()}
			}
			b.ID, b.Target = id.String(), t.Name
			all = append(all, b)
		}
	}
	return all, err
}

// checkVolume returns by name the backups of one volume that it finds, and why it may have missed others.
func (t *Target) checkVolume(ctx context.Context, volume string, ids []backup.ID) (map[string]backup.Backup, error) {
	found := map[string]backup.Backup{}
	repositories, failure := t.repositoriesOf(ctx, volume)
	if failure != nil {
		return nil, failure
	}
	for _, repository := range repositories {
		err := t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
			records, err := t.records(ctx, s, nil)
			records = slices.DeleteFunc(records, func(r record) bool {
				wanted := slices.ContainsFunc(ids, func(id backup.ID) bool { return id.Name == r.name })
				return !wanted || found[r.name].ID != ""
			})
			if err = cmp.Or(err, s.check(ctx, records)); err != nil {
				return err
			}
			for _, r := range records {
				found[r.name] = r.Backup
			}
			return s.others()
		})
		if err != nil {
			failure = gravest(failure, err)
		}
	}
	return found, failure
}

// Find returns one backup.
func (t *Target) Find(ctx context.Context, id backup.ID) (backup.Backup, error) {
	repository, err := t.holder(ctx, id)
	if err != nil {
		return backup.Backup{}, err
	}
	var found [1]record
	err = t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) (err error) {
		if found[0], err = t.record(ctx, s, id.Name); err != nil {
			return err
		}
		return s.check(ctx, found[:])
	})
	return found[0].Backup, err
}
