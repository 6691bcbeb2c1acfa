package backups

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// snapshotterLimit is how long a snapshotter and its driver get for one call.
const snapshotterLimit = 5 * time.Minute

// Delete removes backups from their targets, with their VolumeSnapshots and contents.
// Each is named by its id, or by its VolumeSnapshot. Unless breakSets is true, it deletes all of a set or none.
func (c Client) Delete(ctx context.Context, names []string, breakSets bool) error {
	if !breakSets {
		if err := c.checkSetsStayWhole(ctx, names); err != nil {
			return err
		}
	}
	var failures []error
	for _, name := range names {
		if err := c.deleteOne(ctx, name); err != nil {
			failures = append(failures, fmt.Errorf("%.140s: %w", name, err))
			continue
		}
		fmt.Fprintln(c.Out, name, "deleted")
	}
	return errors.Join(failures...)
}

func (c Client) deleteOne(ctx context.Context, name string) error {
	id, named, err := c.resolve(ctx, name)
	if err != nil {
		return err
	} else if id == (backup.ID{}) {
		return c.dispose(ctx, *named)
	}
	s, err := c.server("", id.Target)
	if err != nil {
		return err
	}
	contents, err := c.contentsOf(ctx, id, named)
	if err != nil {
		return err
	}
	for _, content := range contents {
		if err := c.dispose(ctx, content); err != nil {
			return err
		}
	}
	found, err := c.inTarget(ctx, s, id)
	if err != nil {
		return err
	} else if !found && len(contents) == 0 {
		return errors.New("there is no such backup; kubectl hawser backup list shows the ids")
	} else if !found {
		return nil
	}
	if err := c.deleteThrough(ctx, s, id); err != nil {
		return err
	}
	found, err = c.inTarget(ctx, s, id)
	if found {
		return fmt.Errorf("the target still has the backup; see the logs of the containers %s and %[1]s-snapshotter "+
			"in hawser-controller", s.Container.Name)
	}
	return err
}

// contentsOf returns a backup's contents. It fails if one is an import in use that the user has not named.
func (c Client) contentsOf(ctx context.Context, id backup.ID, named *snapshots.Content) ([]snapshots.Content, error) {
	contents, err := snapshots.ListContents(ctx, c.API)
	contents = slices.DeleteFunc(contents, func(content snapshots.Content) bool { return content.ID() != id.String() })
	for _, content := range contents {
		if content.Dynamic() || named != nil && named.Name == content.Name {
			continue
		}
		if user, err := snapshots.SnapshotOf(ctx, c.API, content); err != nil {
			return nil, err
		} else if user != nil {
			return nil, fmt.Errorf("the backup is imported as the VolumeSnapshot %s/%s; delete that first",
				user.Namespace, user.Name)
		}
	}
	return contents, err
}

// dispose deletes a content, and also its backup if the content is dynamic.
func (c Client) dispose(ctx context.Context, content snapshots.Content) error {
	if content.Dynamic() {
		return c.disposeAs(ctx, content, snapshots.Delete)
	}
	return c.disposeAs(ctx, content, snapshots.Retain)
}

// disposeAs deletes a content under a policy, and waits until the content has gone.
func (c Client) disposeAs(ctx context.Context, content snapshots.Content, policy snapshots.Policy) error {
	if err := snapshots.Dispose(ctx, c.API, content, policy); err != nil {
		return err
	}
	awaited := "the VolumeSnapshotContent " + content.Name + " to go; its events say why it stays"
	return poll.Until(ctx, snapshotterLimit, awaited, func() (bool, error) {
		_, err := snapshots.GetContent(ctx, c.API, content.Name)
		return apierrors.IsNotFound(err), kube.IgnoreMissing(err)
	})
}

// inTarget reports whether the target has a backup. The list shows no volume for a backup that is missing.
func (c Client) inTarget(ctx context.Context, s driverpod.Server, id backup.ID) (bool, error) {
	listed, err := c.read(ctx, s, id.String())
	return len(listed) > 0 && listed[0].Volume != "", err
}

// deleteThrough has a driver's snapshotter delete a backup that has no content, by making a content for it.
func (c Client) deleteThrough(ctx context.Context, s driverpod.Server, id backup.ID) error {
	contents := c.API.Snapshots.VolumeSnapshotContents()
	ref := corev1.ObjectReference{Namespace: s.Pod.Namespace, Name: "hawser-delete"}
	content := snapshots.StaticContent("hawser-delete-", s.Driver, id.String(), ref)
	// The snapshot-controller gives this finalizer only to a content that is bound.
	content.Finalizers = []string{"snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"}
	content, err := contents.Create(ctx, content, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	// The snapshotter deletes only the id in a content's status, and writes no id if the driver failed to describe it.
	err = poll.Until(ctx, snapshotterLimit, "the snapshotter of "+s.Driver, func() (bool, error) {
		seen, err := snapshots.GetContent(ctx, c.API, content.Name)
		if err == nil && seen.StatusID() == "" && seen.Failure() != "" {
			handle := kube.Fields{"status": kube.Fields{"snapshotHandle": id.String()}}
			_, err = kube.MergePatch(ctx, contents, content.Name, handle, "status")
		}
		return seen.StatusID() != "", err
	})
	if err != nil {
		return err
	}
	return c.disposeAs(ctx, snapshots.Content{VolumeSnapshotContent: *content}, snapshots.Delete)
}
