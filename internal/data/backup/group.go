package backup

import (
	"crypto/sha256"
	"encoding/base32"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/base/fault"
)

// GroupID names a group snapshot whose members are backups.
type GroupID struct{ Target, Name string }

func (id GroupID) String() string { return csiid.BackupGroup.Encode(id.Target, id.Name) }

// ParseGroupID undoes String.
func ParseGroupID(text string) (id GroupID, ok bool) {
	target, name, ok := csiid.BackupGroup.Parse(text)
	return GroupID{target, name}, ok && IsDigest(name)
}

// Member returns the id of a volume's backup in the group. No two members have the same Name, since that alone tells
// their snapshots apart in a store.
func (id GroupID) Member(store, repository string) ID {
	sum := sha256.Sum256([]byte(id.Name + repository))
	return ID{id.Target, store, repository, strings.ToLower(base32.StdEncoding.EncodeToString(sum[:15]))}
}

// Members parses the snapshot ids of a request about the group. A target keeps no list of a group's members.
func (id GroupID) Members(snapshotIDs []string) ([]ID, error) {
	if len(snapshotIDs) == 0 || len(snapshotIDs) > MaxMembers {
		return nil, fault.Invalid.Errorf("the request must have the snapshot ids of the group's 1 to %d backups", MaxMembers)
	}
	members := make([]ID, len(snapshotIDs))
	for i, text := range snapshotIDs {
		member, ok := ParseID(text)
		if members[i] = member; !ok || member != id.Member(member.Store, member.Repository) {
			return nil, fault.Invalid.Errorf("the snapshot ids given are not the group's")
		}
	}
	return members, nil
}
