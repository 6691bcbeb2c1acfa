package backup

import (
	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
)

// GroupID names a group snapshot whose members are backups. Their IDs have the same Target and Name.
type GroupID struct{ Target, Name string }

func (id GroupID) String() string { return csiid.BackupGroup.Encode(id.Target, id.Name) }

// ParseGroupID undoes String.
func ParseGroupID(text string) (id GroupID, ok bool) {
	target, name, ok := csiid.BackupGroup.Parse(text)
	return GroupID{target, name}, ok && IsDigest(name)
}

// Members parses the snapshot ids of a request about the group. A target keeps no list of a group's members.
func (id GroupID) Members(snapshotIDs []string) ([]ID, error) {
	if len(snapshotIDs) == 0 || len(snapshotIDs) > MaxMembers {
		return nil, fault.Invalid.Errorf("the request must have the snapshot ids of the group's 1 to %d backups", MaxMembers)
	}
	members := make([]ID, len(snapshotIDs))
	for i, text := range snapshotIDs {
		var ok bool
		if members[i], ok = ParseID(text); !ok || members[i].Target != id.Target || members[i].Name != id.Name {
			return nil, fault.Invalid.Errorf("the snapshot ids given are not the group's")
		}
	}
	return members, nil
}
