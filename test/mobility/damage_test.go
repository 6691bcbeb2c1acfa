package mobility

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

// damageOf asks after these backups alone, as the schedules do.
func (n node) damageOf(t *testing.T, ids ...string) map[string]string {
	t.Helper()
	out, err := n.hawserBackup(t, append([]string{"list", "-o", "json"}, ids...)...)
	harness.Must(t, err)
	var found []backup.Backup
	harness.Must(t, json.Unmarshal([]byte(out), &found))
	damage := map[string]string{}
	for _, b := range found {
		damage[b.ID] = b.Damage
	}
	if len(damage) != len(ids) {
		t.Fatalf("asked after %q, and got %+v", ids, found)
	}
	return damage
}

func TestABackupFromAHurtBaseIsWhole(t *testing.T) {
	t.Parallel()
	config, path := directoryTarget(t)
	mountXFS(t)
	n := startNode(t, "n", config)
	image, sum := n.large(t, 8)
	last := backUp(t, image, "nas")
	for _, damage := range []string{
		`printf rot | dd of="$(echo p*.f)" bs=1M seek=5 conv=notrunc`, `truncate -s 3M p*.f`, `rm p*.f kopia.*`,
	} {
		shell(t, `cd "$1"/volumes/*; `+damage, path)
		if strings.Contains(damage, "rot") {
			if _, err := n.hawserBackup(t, "verify", last); err == nil {
				t.Fatal("verify has missed the rot")
			}
		}
		if table, err := n.hawserBackup(t, "list"); n.damageOf(t, last)[last] == "" || !strings.Contains(table, "damaged") {
			t.Errorf("after %s, the list is\n%s\nerror %v", damage, table, err)
		}
		last = backUp(t, image, "nas")
		restored := n.Volume(t, harness.Claim{FromSnapshot: last, Block: true, Size: image.Capacity}).Mount(t, n.Node)
		if shell(t, `cksum <"$1"`, restored.Path) != sum {
			t.Errorf("after %s, the next backup differs", damage)
		}
	}
}

func TestListTellsOfEachIDOrFails(t *testing.T) {
	t.Parallel()
	config, path := directoryTarget(t)
	n := startNode(t, "n", config)
	whole := backUp(t, n.Volume(t, harness.Claim{}), "nas")
	noBackup, _ := backup.ParseID(whole)
	noVolume := noBackup
	noBackup.Name, noVolume.Repository = strings.Repeat("a", 24), strings.Repeat("a", 24)

	const files = `find "$1" -printf '%p %s %T@\n' | sort`
	before := shell(t, files, path)
	damage := n.damageOf(t, whole, noBackup.String(), noVolume.String())
	if damage[whole] != "" || damage[noBackup.String()] == "" || damage[noVolume.String()] == "" {
		t.Errorf("got %q", damage)
	}
	if shell(t, files, path) != before {
		t.Error("list has changed the target")
	}

	shell(t, `mv "$1" "$1.unmounted"; mkdir "$1"`, path)
	for id, words := range map[string]string{
		whole: "mount its disk", strings.Replace(whole, "nas", "gone", 1): "no backup target", "b1:": "not a backup's id",
	} {
		if _, err := n.hawserBackup(t, "list", id); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("list %s gave %v", id, err)
		}
	}
	shell(t, `rmdir "$1"; mv "$1.unmounted" "$1"`, path)
}
