package snapshots

import (
	"context"
	"encoding/json"
	"math/bits"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
)

// verificationKey holds a Verification. It is a copy of what the target says, which each check renews.
const verificationKey = "csi.hawser.io/verification"

// Verification says how lately a backup was read back, and how much there is to read in its repository.
type Verification struct {
	backup.Verification
	Repository      string `json:"repository"`
	RepositoryBytes int64  `json:"repositoryBytes"`
}

// Verification is zero for a backup that has not been checked.
func (c Content) Verification() (found Verification) {
	if json.Unmarshal([]byte(c.Annotations[verificationKey]), &found) != nil {
		return Verification{}
	}
	return found
}

// SetFindings records what a target has said of the content's backup.
func (c *Content) SetFindings(ctx context.Context, client kube.Client, found backup.Backup) error {
	if err := c.SetDamage(ctx, client, found.Damage); err != nil {
		return err
	}
	// The size is rounded, so that each new backup does not change all of its volume's contents.
	dropped := max(0, bits.Len64(uint64(found.RepositoryBytes))-6)
	size := found.RepositoryBytes >> dropped << dropped
	text, err := json.Marshal(Verification{found.Verification, found.Repository, size})
	if err != nil || found.Verification == (backup.Verification{}) {
		return err
	}
	return c.annotate(ctx, client, verificationKey, string(text))
}
