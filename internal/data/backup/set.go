package backup

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"time"
)

// MaxMembers is the most backups in one set.
const MaxMembers = 16

// Set is what a backup records of the set that it was taken with.
type Set struct {
	// ID is the same in all members: NAMESPACE/NAME, or the id of a group snapshot.
	ID      string `json:"id"`
	Members int    `json:"members"`
	// Instant is a moment at which every member was paused, and whose state this backup is proven to hold.
	// If there is none, Mixed says why. Other members may be mixed although this one is not: see WhyMixed.
	// `kubectl hawser backup list` sets Mixed in every member of a set that is not whole.
	Instant time.Time `json:"instant,omitzero"`
	Mixed   string    `json:"mixed,omitempty"`
}

// WhyMixed says why these backups are not a whole set of one instant, and returns nothing if they are.
// It does not look for damage.
func WhyMixed(members []Backup) string {
	volumes := map[string]bool{}
	for _, b := range members {
		switch name := cmp.Or(b.Claim, b.Volume); {
		case b.Set == nil:
			return name + " was backed up alone"
		case b.Set.Instant.IsZero():
			return name + ": " + b.Set.Mixed
		case b.Set.ID != members[0].Set.ID || !b.Set.Instant.Equal(members[0].Set.Instant):
			return name + " was taken at another instant"
		}
		volumes[b.Volume] = true
	}
	if len(members) == 0 {
		return "it has no backups"
	} else if want := members[0].Set.Members; len(volumes) != want {
		return fmt.Sprintf("it has backups of %d of its %d volumes", len(volumes), want)
	}
	return ""
}

// Membership makes VolumeSnapshots of one namespace and one target a set. It ends the name of each, since the name is
// all that the snapshotter passes on to a driver.
type Membership struct {
	// Name tells the set from the others of its namespace. It has 1 to 63 lower-case letters, digits and dashes.
	Name    string
	Members int
	// Node is the node of the members that are local volumes, as their affinity names it. It is empty if none is.
	Node string
}

// Suffix returns the end of the members' names.
func (m Membership) Suffix() string {
	suffix := fmt.Sprintf(".set-of-%d.%s", m.Members, m.Name)
	if m.Node != "" {
		suffix += "." + m.Node
	}
	return suffix
}

var membershipInName = regexp.MustCompile(`^.*\.set-of-([1-9][0-9]{0,3})\.([a-z0-9-]{1,63})(?:\.([a-z0-9.-]+))?$`)

// ParseMembership reads the Suffix of a VolumeSnapshot's name.
func ParseMembership(snapshotName string) (m Membership, ok bool) {
	match := membershipInName.FindStringSubmatch(snapshotName)
	if match == nil {
		return m, false
	}
	members, _ := strconv.Atoi(match[1])
	return Membership{Name: match[2], Members: members, Node: match[3]}, true
}
