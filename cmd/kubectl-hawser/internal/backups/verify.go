package backups

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

// Verify reads back a backup, which is named by its id or by its VolumeSnapshot.
func (c Client) Verify(ctx context.Context, name string) error {
	id, content, err := c.resolve(ctx, name)
	if err != nil {
		return err
	} else if content != nil && !content.Ready() {
		return fmt.Errorf("the VolumeSnapshot %s is not ready yet", name)
	}
	s, err := c.server("", id.Target)
	if err != nil {
		return err
	}
	err = c.Exec(ctx, s, nil, c.Out, "hawser-backup", "verify", configFlag, id.String())
	_ = c.recordFindings(ctx, s, id) // the operator does the same within hours
	return err
}

// resolve finds the backup that a user has named. For a VolumeSnapshot it returns the content too, and no id if the
// backup has none yet.
func (c Client) resolve(ctx context.Context, name string) (backup.ID, *snapshots.Content, error) {
	notBackup := fmt.Errorf("%.140q is not a backup; kubectl hawser backup list shows their ids", name)
	if id, ok := backup.ParseID(name); ok {
		return id, nil, nil
	}
	if strings.Contains(name, ":") {
		return backup.ID{}, nil, notBackup
	}
	snapshot, err := snapshots.GetSnapshot(ctx, c.API, c.Namespace, strings.TrimPrefix(name, "volumesnapshot/"))
	if err != nil {
		return backup.ID{}, nil, err
	} else if snapshot.Status == nil || ptr.Deref(snapshot.Status.BoundVolumeSnapshotContentName, "") == "" {
		return backup.ID{}, nil, fmt.Errorf("the VolumeSnapshot %s holds no backup yet", name)
	}
	content, err := snapshots.GetContent(ctx, c.API, *snapshot.Status.BoundVolumeSnapshotContentName)
	classes, classesErr := snapshots.ListClasses(ctx, c.API)
	if err := errors.Join(err, classesErr); err != nil {
		return backup.ID{}, nil, err
	}
	id, ok := backup.ParseID(content.ID())
	if !content.BoundTo(snapshot) || content.Target(classes) == "" || !ok && content.ID() != "" {
		return id, nil, notBackup
	}
	return id, &content, nil
}

// recordFindings updates the contents of all of a volume's backups, since those backups share their data.
func (c Client) recordFindings(ctx context.Context, s driverpod.Server, id backup.ID) error {
	contents, err := snapshots.ListContents(ctx, c.API)
	var ids []string
	for _, content := range contents {
		other, _ := backup.ParseID(content.ID())
		if other.Target == id.Target && other.Repository == id.Repository && content.Ready() {
			ids = append(ids, content.ID())
		}
	}
	if len(ids) == 0 {
		return err
	}
	found, err := c.read(ctx, s, ids...)
	for _, content := range contents {
		if i := slices.IndexFunc(found, func(b backup.Backup) bool { return b.ID == content.ID() }); i >= 0 {
			err = errors.Join(err, content.SetFindings(ctx, c.API, found[i]))
		}
	}
	return err
}
