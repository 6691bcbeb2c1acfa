package snapshots

import (
	"context"
	"encoding/json"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
)

const (
	// setKey has what the target says of the set that the content's backup was taken with.
	setKey = "csi.hawser.io/set"
	// mixedKey is on the content of a claim's newest scheduled backup, while that backup's set is mixed.
	mixedKey = "csi.hawser.io/mixed"
)

// MixedCure is the advice for a claim whose newest set is mixed.
const MixedCure = "fix what the message names, and the schedule's next set is whole; for claims that need no common " +
	"instant, use a schedule with oneInstant: false"

// Set returns what RecordSet has recorded, or nil.
func (c Content) Set() (set *backup.Set) {
	if json.Unmarshal([]byte(c.Annotations[setKey]), &set) != nil {
		return nil
	}
	return set
}

// RecordSet records what a check has found.
func (c *Content) RecordSet(ctx context.Context, client kube.Client, set backup.Set) error {
	set.Mixed = bounded.Text(set.Mixed)
	text, err := json.Marshal(set)
	if err != nil {
		return err
	}
	return c.annotate(ctx, client, setKey, string(text))
}

// Mixed says why the content's set is mixed, if no newer set has replaced it.
func (c Content) Mixed() string { return c.Annotations[mixedKey] }

// SetMixed sets what Mixed returns.
func (c *Content) SetMixed(ctx context.Context, client kube.Client, why string) error {
	return c.annotate(ctx, client, mixedKey, bounded.Text(why))
}
