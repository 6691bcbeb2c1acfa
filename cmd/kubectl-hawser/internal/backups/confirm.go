package backups

import "context"

// Confirm marks a target as the right one for the classes that restore from it.
func (c Client) Confirm(ctx context.Context, target string) error {
	s, err := c.server("", target)
	if err != nil {
		return err
	}
	return c.Exec(ctx, s, nil, c.Out, "hawser-backup", "confirm", configFlag, target)
}
