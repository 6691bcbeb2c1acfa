package standby

import (
	"context"

	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

// Vouch asks a volume's node whether the volume has all that a standby has. If not, that is a fault.Precondition.
// For a Copy with no Stamp it asks only whether the volume exists.
func (c Client) Vouch(ctx context.Context, standby Copy) error {
	_, err := c.call(ctx, call{Vouch: &wantedMember{Volume: standby.Volume, Stamp: standby.Stamp}})
	return err
}

func (m *Manager) vouch(ctx context.Context, standby wantedMember) error {
	spec := operation.Spec{Name: "VouchForVolume", Subject: standby.Volume, Limit: operation.ShortLimit, Background: true}
	return m.Runner.Run(ctx, spec, func(ctx context.Context) error {
		_, v, err := m.findFollowed(ctx, standby.Volume)
		if err == nil {
			_, err = m.check(ctx, v, standby)
		}
		return err
	})
}
