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
		member := ID{id.Target, "disk", digest.Draw(t, "volume"), rapid.OneOf(rapid.Just(id.Name), digest).Draw(t, "its name")}
		if _, err := id.Members([]string{member.String()}); (err == nil) != (member.Name == id.Name) {
			t.Fatalf("%s as a member of %s: %v", member, id, err)
		}
		_, isGroup := ParseGroupID(member.String())
		if _, isBackup := ParseID(id.String()); isGroup || isBackup {
			t.Fatalf("%s and %s are not told apart", id, member)
		}
	})
}
