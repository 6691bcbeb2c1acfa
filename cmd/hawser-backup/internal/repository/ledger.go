package repository

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/statefile"
)

// ledgerBlob holds a line with a MAC, and then a ledger.
const ledgerBlob, ledgerVersion = "hawser.verified", 1

// ledger says when a repository's data was last read back, in Unix seconds by the target's clock. If it is lost,
// the data is only read again sooner.
type ledger struct {
	Version int               `json:"version"`
	Packs   map[blob.ID]int64 `json:"packs"`
	// Backups outlasts maintenance, which moves data to other packs. Its keys are the backups' top directories, since
	// another backup can take a name.
	Backups map[string]int64 `json:"backups"`
}

func newLedger() ledger { return ledger{ledgerVersion, map[blob.ID]int64{}, map[string]int64{}} }

// sign keeps rot, and anyone who can write to the target but lacks the passphrase, from vouching for a backup.
func (s *session) sign(body []byte) (string, error) {
	key, err := s.DeriveKey(ledgerBlob, sha256.Size)
	mac := hmac.New(sha256.New, key)
	mac.Write(body)
	return hex.EncodeToString(mac.Sum(nil)), err
}

// readLedger returns an empty ledger in place of one that is missing or damaged. It fails only if the storage does.
func (s *session) readLedger(ctx context.Context, from blob.Storage) (ledger, error) {
	stored, err := readText(ctx, from, ledgerBlob)
	if fault.Of(err) != "" {
		return newLedger(), err
	}
	l := newLedger()
	claimed, body, _ := strings.Cut(string(stored), "\n")
	mac, err := s.sign([]byte(body))
	if !hmac.Equal([]byte(claimed), []byte(mac)) || statefile.Decode([]byte(body), ledgerVersion, &l) != nil {
		return newLedger(), err
	}
	return l, err
}

// updateLedger returns the changed ledger, and the target's time. Of two updates at one instant, one may be lost.
func (t *Target) updateLedger(ctx context.Context, s *session, change func(ledger)) (l ledger, now time.Time, _ error) {
	storage, err := t.storage(ctx, dirOf(s.name)) // a reader's own storage keeps its writes in memory
	if err != nil {
		return l, now, err
	} else if l, err = s.readLedger(ctx, storage); err != nil {
		return l, now, err
	}
	change(l)
	body, err := json.Marshal(l)
	if err != nil {
		return l, now, err
	}
	mac, err := s.sign(body)
	if err == nil {
		err = storage.PutBlob(ctx, ledgerBlob, text(mac+"\n"+string(body)), blob.PutOptions{GetModTime: &now})
	}
	return l, now, err
}

// forgetFuture drops what was recorded while the target's clock was ahead, which would put off the next reading.
func (l ledger) forgetFuture(now time.Time) {
	limit := now.Add(maxSkew).Unix()
	maps.DeleteFunc(l.Packs, func(_ blob.ID, at int64) bool { return at > limit })
	maps.DeleteFunc(l.Backups, func(_ string, at int64) bool { return at > limit })
}

// recordVerified records that all of a backup has been read, starting this long ago.
func (t *Target) recordVerified(ctx context.Context, s *session, r record, took time.Duration) error {
	_, now, err := t.updateLedger(ctx, s, func(ledger) {})
	if err == nil {
		_, _, err = t.updateLedger(ctx, s, func(l ledger) { l.Backups[r.top.String()] = now.Add(-took).Unix() })
	}
	return err
}
