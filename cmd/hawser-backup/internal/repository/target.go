// Package repository keeps backups in a target, in kopia repositories that each hold one volume.
//
//	volumes/<repository>/              a repository, which stock kopia can open; see place for its name
//	catalog/<repository>               says that it exists
//	catalog/<repository>-<maintainer>  a bid to maintain it
//	catalog/<repository>_<state>       says that it is closed or retired
//	keys/<generation>.<random>         a change of the passphrase
//
// It writes kopia's snapshots itself. kopia's uploader obeys files that a pod wrote, trusts sizes and times,
// leaves out what it has no place for, and applies a retention policy at each checkpoint.
package repository

import (
	"context"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Target is a backup.Target with its secrets.
type Target struct {
	backup.Target
	dir     string
	secrets map[string]string
	// server is unused if the target is a directory.
	server server
	// hasty makes each request only once, so that a check reports the cause of a failure before its time is up.
	hasty bool

	now func() time.Time
	// diskNow stands in for the clock of a path's filesystem in tests, and is otherwise nil.
	diskNow func() time.Time
	// intercept lets tests count and disturb the requests to a path, and is otherwise nil.
	intercept func(blob.Storage) blob.Storage
	// checkpointEvery is how much of an upload must be repeated after a kill.
	checkpointEvery time.Duration
}

const passphraseKey, previousKey = secretdir.PassphraseKey, secretdir.PreviousKey

// NewTarget reads the target's Secret. dir is for this program's own files.
func NewTarget(target backup.Target, dir string) (*Target, error) {
	secrets, err := secretdir.Read(target.SecretDir)
	if err != nil {
		return nil, fault.Precondition.Errorf("the secretDir cannot be read; mount the Secret there: %w", err)
	}
	t := &Target{Target: target, dir: dir, secrets: secrets, now: time.Now, checkpointEvery: 10 * time.Minute}
	secrets[passphraseKey], _ = secretdir.Value(secrets, passphraseKey)
	if err := needKey(secrets, passphraseKey); err != nil || target.Path != "" {
		return t, err
	}
	return t, t.connect()
}

func needKey(secrets map[string]string, key string) error {
	if strings.TrimSpace(secrets[key]) == "" {
		return fault.Denied.Errorf("the Secret has no %s; add that key", key)
	}
	return nil
}

// storage returns the blobs under a directory of the target.
func (t *Target) storage(ctx context.Context, dir string) (*retrying, error) {
	e := &retrying{target: t, failed: func(error) {}}
	if t.Path == "" {
		e.Storage = bucket{target: t, client: t.server.Core, prefix: t.Prefix + dir + "/"}
		return e, nil
	}
	return e, e.call(ctx, 0, func(context.Context, func()) (err error) {
		if e.Storage, err = openDirectory(t.Path, dir, t.diskNow); t.intercept != nil {
			e.Storage = t.intercept(e.Storage)
		}
		return err
	})
}
