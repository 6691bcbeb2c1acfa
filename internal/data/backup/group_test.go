package backup

import (
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/test/property"
)

func TestAGroupIDRoundTripsAndAdmitsOnlyItsMembers(t *testing.T) {
	digest := rapid.StringMatching(`[a-z2-7]{24}`)
	property.Check(t, func(t *rapid.T) {
		id := GroupID{rapid.StringMatching(`[a-z0-9]{1,32}`).Draw(t, "target"), digest.Draw(t, "name")}
		if parsed, ok := ParseGroupID(id.String()); !ok || parsed != id {
			t.Fatalf("%s parses as %+v", id, parsed)
		}
		volume, other := digest.Draw(t, "volume"), digest.Draw(t, "another volume")
		if volume != other && id.Member("disk", volume).Name == id.Member("disk", other).Name {
			t.Fatalf("the members for %s and %s have one name", volume, other)
		}
		owner := GroupID{id.Target, rapid.OneOf(rapid.Just(id.Name), digest).Draw(t, "its group")}
		member := owner.Member("disk", volume)
		if _, err := id.Members([]string{member.String()}); (err == nil) != (owner == id) {
			t.Fatalf("%s as a member of %s: %v", member, id, err)
		}
		_, isGroup := ParseGroupID(member.String())
		if _, isBackup := ParseID(id.String()); isGroup || isBackup {
			t.Fatalf("%s and %s are not told apart", id, member)
		}
	})
}
