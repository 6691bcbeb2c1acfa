// Package restore is `kubectl hawser restore` and `recover`. Package recovery chooses the copies, and package cutover
// swaps the volumes.
package restore

import (
	"context"
	"fmt"
	"io"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/recovery"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Options are common to both commands.
type Options struct {
	API     kube.Client
	Ask     release.Asker
	Backups recovery.Lister
	// Progress may be nil.
	Progress func(context.Context, *corev1.PersistentVolumeClaim) string

	FollowUp recovery.FollowUp

	Apply, Abort, DeleteEmptyDirs bool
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
		Command: command + cutover.EmptyDirFlag(o.DeleteEmptyDirs), Evict: true, DeleteEmptyDirs: o.DeleteEmptyDirs,
		Cleanup: o.FollowUp.After(recovery.Cleanup(o.API)), Progress: o.Progress, Alone: checkNoPromotion,
	}
}

// checkNoPromotion cannot help a user who may not read the operator's journals.
func checkNoPromotion(ctx context.Context, u *cutover.Unit) error {
	operator := cutover.Engine{API: u.API, Home: wellknown.PromotionsNamespace}
	promotion, err := operator.Find(ctx, u.Namespace, u.Claims()...)
	if promotion != nil {
		return fmt.Errorf("the operator is promoting the standby of %s; kubectl hawser recover %s shows how far it has got",
			promotion.Claims()[0], promotion.Node)
	} else if apierrors.IsForbidden(err) {
		return nil
	}
	return err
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
