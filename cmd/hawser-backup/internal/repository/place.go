package repository

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// place is a repository's name. A volume needs a further repository whenever it needs new keys.
type place struct {
	// volume is the Repository of its backups' ids.
	volume string
	// generation counts the changes of the target's passphrase. attempt counts the volume's repositories within one.
	generation, attempt int
}

var placeName = regexp.MustCompile(`^([^.]+)(?:\.(\d{1,9})\.(\d{1,9}))?$`)

// placeOf returns the zero place for what is not a repository's name.
func placeOf(repository string) (p place) {
	if parts := placeName.FindStringSubmatch(repository); parts != nil && backup.IsDigest(parts[1]) {
		p.volume = parts[1]
		p.generation, _ = strconv.Atoi(parts[2])
		p.attempt, _ = strconv.Atoi(parts[3])
	}
	return p
}

func (p place) String() string {
	if p.generation == 0 && p.attempt == 0 {
		return p.volume
	}
	return fmt.Sprintf("%s.%d.%d", p.volume, p.generation, p.attempt)
}

func isRepository(name string) bool { return name != "" && placeOf(name).String() == name }

// newestFirst returns those of the repositories that belong to a volume.
func newestFirst(repositories []string, volume string) []string {
	own := slices.DeleteFunc(slices.Clone(repositories), func(name string) bool {
		return !isRepository(name) || placeOf(name).volume != volume
	})
	slices.SortFunc(own, func(a, b string) int {
		older, newer := placeOf(a), placeOf(b)
		return cmp.Or(newer.generation-older.generation, newer.attempt-older.attempt)
	})
	return own
}

// repositoriesOf returns a volume's repositories, newest first. If it has none, it returns the name of its first.
func (t *Target) repositoriesOf(ctx context.Context, volume string) ([]string, error) {
	volumes, err := t.storage(ctx, volumesDir)
	if err != nil {
		return nil, err
	}
	var names []string
	err = volumes.ListBlobs(ctx, blob.ID(volume), func(entry blob.Metadata) error {
		names = append(names, strings.TrimSuffix(string(entry.BlobID), "/"))
		return nil
	})
	if names = newestFirst(names, volume); len(names) == 0 {
		names = []string{volume}
	}
	return names, err
}

// holder returns the repository in which to look for a backup.
func (t *Target) holder(ctx context.Context, id backup.ID) (string, error) {
	all, err := t.repositoriesOf(ctx, id.Repository)
	if err != nil {
		return "", err
	} else if len(all) == 1 {
		return all[0], nil
	}
	absent := t.noSuchBackup()
	for _, repository := range all {
		err := t.lookFor(ctx, repository, id)
		if err == nil {
			return repository, nil
		}
		absent = gravest(absent, err)
	}
	return "", absent
}

func (t *Target) lookFor(ctx context.Context, repository string, id backup.ID) error {
	return t.withSession(ctx, repository, reading, func(ctx context.Context, s *session) error {
		_, err := t.record(ctx, s, id.Name)
		return err
	})
}

// gravest chooses between two reasons why a backup was not found in a volume's repositories. The backup is missing or
// damaged only if every repository could be searched.
func gravest(a, b error) error {
	rank := func(err error) int {
		switch {
		case ignoreEmpty(err) == nil:
			return 0
		case fault.Of(err) == fault.NotFound:
			return 1
		case errors.Is(err, errDamaged):
			return 2
		case errors.Is(err, errPassphrase):
			return 3
		}
		return 4
	}
	if a == nil || rank(b) > rank(a) {
		return b
	}
	return a
}

func (t *Target) justChanged() error {
	return fault.Unavailable.Errorf("the passphrase of %s has just been changed; the next try will use the new one",
		t.Where())
}

// newest returns the repository that Prepare chose for a volume's new backups.
func (t *Target) newest(ctx context.Context, id backup.ID) (string, error) {
	all, err := t.repositoriesOf(ctx, id.Repository)
	if err != nil {
		return "", err
	}
	for len(all) > 1 && errors.Is(t.refuseClosed(ctx, all[0]), errRetired) {
		all = all[1:]
	}
	changes, err := t.changes(ctx)
	if err == nil && placeOf(all[0]).generation < changes.latest() {
		err = t.justChanged()
	}
	return all[0], err
}

// withBackupSession runs work that adds a backup, and then renews the spare of the repository's keys.
func (t *Target) withBackupSession(
	ctx context.Context, repository string, work func(context.Context, *session) error,
) error {
	return t.withSession(ctx, repository, writing, func(ctx context.Context, s *session) error {
		if s.passphrase != t.secrets[passphraseKey] { // the Secret has changed since Prepare
			return t.justChanged()
		}
		used, err := readText(ctx, s.blobs, formatBlob)
		if err != nil {
			return err
		} else if err := work(ctx, s); err != nil {
			return err
		}
		return t.keepFormat(ctx, s, used)
	})
}
