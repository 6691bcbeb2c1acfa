package repository

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
)

// samplePrefix starts the name of about one repository in a thousand.
const samplePrefix = "aa"

// Reach fails if the target does not answer, or would refuse a backup for its keys, its passphrase or being
// read-only. It stores nothing, so a path whose disk is not mounted stays empty.
func (t *Target) Reach(ctx context.Context) error {
	t.hasty = true
	err := t.reach(ctx)
	if fault.Of(err) == fault.Unavailable && poll.Sleep(ctx, time.Second/2) {
		err = t.reach(ctx)
	}
	if err != nil {
		return err
	}
	return t.checkWritable(ctx)
}

// reach first tries a sample of the repositories, so that a large target that works is never listed whole.
func (t *Target) reach(ctx context.Context) error {
	volumes, err := t.storage(ctx, volumesDir)
	if err != nil {
		return err
	}
	var sample []string
	err = volumes.ListBlobs(ctx, samplePrefix, func(entry blob.Metadata) error {
		if name := strings.TrimSuffix(string(entry.BlobID), "/"); isRepository(name) {
			sample = append(sample, name)
		}
		return nil
	})
	if err != nil || len(sample) > 0 && t.tryPassphrase(ctx, sample) == nil {
		return err
	}
	c, err := t.catalog(ctx)
	if err == nil {
		err = t.tryPassphrase(ctx, c.repositories)
	}
	if errors.Is(err, errNothingToOpen) {
		return nil
	}
	return err
}

// tryPassphrase accepts a new passphrase whose change the next backup would record.
func (t *Target) tryPassphrase(ctx context.Context, repositories []string) error {
	k, replaced, err := t.readKeyring(ctx, repositories)
	if err != nil || len(replaced) > 0 {
		return err
	}
	return k.explainRefusal(k.opens(ctx, t.secrets[passphraseKey], k.generation))
}
