package backup

// Package transfer builds only for Linux, and the plugin imports this package on other systems too.
import "github.com/hawser-csi/hawser/internal/data/transfer"

// Reply is the child's output.
type Reply struct {
	Backups   []Backup
	Confirmed bool
	// Unreadable says, by namespace, why a repository with some of its backups could not be listed.
	Unreadable map[string]string
	Failure    *transfer.Failure
}
