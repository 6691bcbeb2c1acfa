package snapshots

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube"
)

// ImportedLabel is on the VolumeSnapshot and the content that an import makes.
const ImportedLabel = "csi.hawser.io/imported"

const (
	// beingCreated keeps a snapshotter from deleting a content until its CreateSnapshot has had a final answer.
	beingCreated = "snapshot.storage.kubernetes.io/volumesnapshot-being-created"
	// beingDeleted lets a snapshotter delete a content. The snapshot-controller writes it as the VolumeSnapshot goes,
	// unless someone removes that object's finalizers first.
	beingDeleted = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
	// protectedKey says that Hawser, and not a person, changed a content's policy to Retain.
	protectedKey = "csi.hawser.io/protected"
	// lastImportKey names the content of the latest import of a dynamic content's backup.
	lastImportKey = "csi.hawser.io/last-import"

	snapshotGoesWithin = 30 * time.Second
)

// Dynamic reports whether the content made its snapshot. A static content only refers to a snapshot.
func (c Content) Dynamic() bool { return c.SourceVolume() != "" }

// Unanswered reports whether the snapshotter still waits for a final answer to the content's CreateSnapshot.
func (c Content) Unanswered() bool { return c.Annotations[beingCreated] != "" }

// BoundTo reports whether s is the content's VolumeSnapshot, and not a later one of that name.
// It ignores the status of s, which a namespace's users can write.
func (c Content) BoundTo(s Snapshot) bool {
	ref := c.Spec.VolumeSnapshotRef
	return ref.Namespace == s.Namespace && ref.Name == s.Name &&
		(ref.UID == s.UID || ref.UID == "" && orZero(s.Spec.Source.VolumeSnapshotContentName) == c.Name)
}

// RetainedByHand reports whether a person changed a dynamic content's policy to Retain.
// Nothing else changes such a content's spec, and so its generation.
func (c Content) RetainedByHand() bool {
	return c.Spec.DeletionPolicy == Retain && c.Generation > 1 && c.Annotations[protectedKey] == ""
}

// MadeUnprotected reports whether the content's class said Delete when it was made.
func (c Content) MadeUnprotected() bool {
	return c.Spec.DeletionPolicy == Delete || c.Annotations[protectedKey] != ""
}

// update sets a policy and merges in metadata. It fails if the content has changed since it was read.
func (c *Content) update(ctx context.Context, client kube.Client, metadata kube.Fields, policy Policy) error {
	metadata["resourceVersion"] = c.ResourceVersion
	return c.patch(ctx, client, kube.Fields{"metadata": metadata, "spec": kube.Fields{"deletionPolicy": policy}})
}

func (c *Content) patch(ctx context.Context, client kube.Client, fields kube.Fields, subresource ...string) error {
	patched, err := kube.MergePatch(ctx, client.Snapshots.VolumeSnapshotContents(), c.Name, fields, subresource...)
	if err != nil {
		return fmt.Errorf("changing the VolumeSnapshotContent %s: %w", c.Name, err)
	}
	c.VolumeSnapshotContent = *patched
	return nil
}

// annotate removes the annotation if text is empty.
func (c *Content) annotate(ctx context.Context, client kube.Client, key, text string) error {
	if text == c.Annotations[key] {
		return nil
	}
	var value *string // null removes the annotation
	if text != "" {
		value = &text
	}
	return c.patch(ctx, client, kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{key: value}}})
}

// ImportedSince reports whether the content's backup has been imported since the content was as in seen.
func (c Content) ImportedSince(seen Content) bool {
	return c.Annotations[lastImportKey] != seen.Annotations[lastImportKey]
}

// Label adds labels to the content.
func (c *Content) Label(ctx context.Context, client kube.Client, labels kube.Fields) error {
	return c.patch(ctx, client, kube.Fields{"metadata": kube.Fields{"labels": labels}})
}

// SetReady marks the content's backup as finished, which the snapshotter cannot learn from a lost node.
func (c *Content) SetReady(ctx context.Context, client kube.Client) error {
	return c.patch(ctx, client, kube.Fields{"status": kube.Fields{"readyToUse": true, "error": nil}}, "status")
}

// Protect makes the content's backup outlive its VolumeSnapshot.
func (c *Content) Protect(ctx context.Context, client kube.Client) error {
	if c.Spec.DeletionPolicy == Retain {
		return nil
	}
	return c.update(ctx, client, kube.Fields{"annotations": kube.Fields{protectedKey: "true"}}, Retain)
}

// NoteImport protects a dynamic content for an import of its backup, and makes any Dispose that was decided on
// earlier fail. NoteImport itself fails if the deletion has already begun.
func NoteImport(ctx context.Context, client kube.Client, name, importName string) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		c, err := GetContent(ctx, client, name)
		if apierrors.IsNotFound(err) || c.DeletionTimestamp != nil && c.Spec.DeletionPolicy == Delete {
			return errors.New("the backup is being deleted")
		} else if err != nil {
			return err
		} else if err := c.Protect(ctx, client); err != nil {
			return err
		}
		return c.update(ctx, client, kube.Fields{"annotations": kube.Fields{lastImportKey: importName}}, Retain)
	})
}

// SnapshotOf returns a content's VolumeSnapshot, or nil if it has none.
func SnapshotOf(ctx context.Context, client kube.Client, c Content) (*Snapshot, error) {
	s, err := GetSnapshot(ctx, client, c.Spec.VolumeSnapshotRef.Namespace, c.Spec.VolumeSnapshotRef.Name)
	if err != nil || !c.BoundTo(s) {
		return nil, kube.IgnoreMissing(err)
	}
	return &s, nil
}

// Dispose deletes a content and its VolumeSnapshot. With the policy Delete, the snapshotter then deletes the backup.
// It fails if the backup has turned ready, or has been imported, since the caller saw it.
//
// The VolumeSnapshot goes first: it stays while a claim is restored from it, and the snapshot-controller would
// give it a new content if its content had gone.
func Dispose(ctx context.Context, client kube.Client, seen Content, policy Policy) error {
	ref := seen.Spec.VolumeSnapshotRef
	awaited := fmt.Sprintf("the VolumeSnapshot %s/%s to go; a pending claim or a finalizer holds it",
		ref.Namespace, ref.Name)
	return poll.Until(ctx, snapshotGoesWithin, awaited, func() (bool, error) {
		c, err := GetContent(ctx, client, seen.Name)
		if err != nil || c.DeletionTimestamp != nil && c.Annotations[beingDeleted] != "" {
			return true, kube.IgnoreMissing(err)
		} else if c.Dynamic() && c.Ready() && !seen.Ready() || c.ImportedSince(seen) {
			return false, fmt.Errorf("the backup %s/%s stays: it has just become ready, or been imported",
				ref.Namespace, ref.Name)
		}
		if s, err := SnapshotOf(ctx, client, c); err != nil {
			return false, err
		} else if s != nil {
			anyVersion := metav1.ObjectMeta{Name: s.Name, UID: s.UID}
			return false, kube.Remove(ctx, client.Snapshots.VolumeSnapshots(s.Namespace), anyVersion)
		}
		err = c.update(ctx, client, kube.Fields{"annotations": kube.Fields{beingDeleted: "yes"}}, policy)
		if err == nil {
			err = kube.Remove(ctx, client.Snapshots.VolumeSnapshotContents(), c.ObjectMeta)
		}
		if apierrors.IsConflict(err) {
			return false, nil
		}
		return true, kube.IgnoreMissing(err)
	})
}
