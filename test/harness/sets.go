package harness

import (
	"cmp"
	"context"
	"encoding/json"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// MemberRequest asks for a backup as the snapshotter does for a VolumeSnapshot that is named as a member of a set.
func (v *Volume) MemberRequest(target, namespace string, set backup.Membership) *csi.CreateSnapshotRequest {
	name := v.Name + set.Suffix()
	request := v.SnapshotRequest(namespace+"/"+name, target)
	request.Parameters["csi.storage.k8s.io/volumesnapshot/namespace"] = namespace
	request.Parameters["csi.storage.k8s.io/volumesnapshot/name"] = name
	return request
}

// BackUpSet backs up volumes, which may be of several Drivers, as a set in the namespace default.
// Unless the Membership says otherwise, the set has a new name and no other members.
func BackUpSet(ctx context.Context, target string, set backup.Membership, volumes ...*Volume) ([]*csi.Snapshot, error) {
	set.Name, set.Members = cmp.Or(set.Name, NewName("set")), cmp.Or(set.Members, len(volumes))
	taken := make([]*csi.Snapshot, len(volumes))
	return taken, flight.Each(volumes, func(i int, v *Volume) (err error) {
		taken[i], err = v.Take(ctx, v.MemberRequest(target, "default", set))
		return err
	})
}

// ListBackups returns what `hawser-backup list` says of these backups, or of all in the targets of a server on this
// machine.
func ListBackups(t testing.TB, s *Server, ids ...string) (all []backup.Backup) {
	t.Helper()
	out, err := s.Machine.Run(append([]string{BackupBinary(t), "--config", s.ConfigFile, "list", "-o", "json"}, ids...)...)
	Must(t, err)
	Must(t, json.Unmarshal([]byte(out), &all))
	return all
}
