// Package restore is `kubectl hawser restore` and `recover`. Package recovery chooses the copies, and package cutover
// swaps the volumes.
package restore

import (
	"context"
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
)

// Options are common to both commands.
type Options struct {
	API     kube.Client
	Ask     release.Asker
	Backups recovery.Lister
	// Progress may be nil.
	Progress func(context.Context, *corev1.PersistentVolumeClaim) string

	Apply, Abort bool
	// Mixed allows backups of different instants where there are none of one.
	Mixed bool
	// Keep names claims that stay as they are.
	Keep []string

	Stdout, Stderr io.Writer
	// Terminal means that Stderr can redraw a line.
	Terminal bool
}

func (o Options) engine(command string) *cutover.Engine {
	return &cutover.Engine{
		API: o.API, Stdout: o.Stdout, Stderr: o.Stderr, Terminal: o.Terminal,
		Command: command, Evict: true, Cleanup: recovery.Cleanup(o.API), Progress: o.Progress,
	}
}

func (o Options) readCatalog(ctx context.Context) (*recovery.Catalog, error) {
	catalog, err := recovery.Read(ctx, o.API, o.Backups)
	if err == nil && catalog.Unread != nil {
		fmt.Fprintln(o.Stderr, "Warning:", catalog.Unread)
	}
	return catalog, err
}

// otherWork is the error for claims that another command is working on.
func otherWork(unit *cutover.Unit) error {
	return fmt.Errorf("a %s of %s is under way; finish it, or give it up with: kubectl hawser move -n %s %[2]s --abort",
		unit.Kind, unit.Claims()[0], unit.Namespace)
}
