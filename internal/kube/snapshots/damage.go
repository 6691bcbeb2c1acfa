package snapshots

import (
	"context"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube"
)

// damageKey is on the content of a backup that its last check found damaged.
// The snapshotter never asks about a ready snapshot again, so the content's status cannot say it.
const damageKey = "csi.hawser.io/damage"

// Damage returns why the content's backup cannot be restored, or "" if no damage is known.
func (c Content) Damage() string { return c.Annotations[damageKey] }

// SetDamage records what a check has found.
func (c *Content) SetDamage(ctx context.Context, client kube.Client, damage string) error {
	return c.annotate(ctx, client, damageKey, bounded.Text(damage))
}
