package backup

// Package transfer builds only for Linux, and the plugin imports this package on other systems too.
import "github.com/hawser-csi/hawser/internal/data/transfer"

// Reply is the child's output.
type Reply struct {
	Backups   []Backup
	Confirmed bool
	Failure   *transfer.Failure
}
