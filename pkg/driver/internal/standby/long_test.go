//go:build long

package standby_test

import (
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestASetIsOneInstantAfterManyKills(t *testing.T) {
	t.Run("ext4", func(t *testing.T) { testKills(t, disks{fsType: "ext4", mib: 64}, 5) })
	t.Run("xfs", func(t *testing.T) { testKills(t, disks{fsType: "xfs", mib: 300}, 5) })
}

func TestBackupsAndPassesOfOneVolumeRunSideBySide(t *testing.T) {
	for _, fsType := range []string{"ext4", "xfs"} {
		t.Run(fsType, func(t *testing.T) {
			harness.BackupBinary(t)
			target, secret := harness.Dir(t)+"/nas", harness.SecretDir(t, map[string]string{"passphrase": "a long passphrase"})
			harness.Must(t, os.Mkdir(target, 0o700))
			p := start(t, disks{fsType: fsType, mib: 600, config: fmt.Sprintf("backups: {nas: {path: %s, secretDir: %s}}", target, secret)})
			pod := p.raw(8, 0)
			writer := harness.StartSequence(t, pod.Path, 8*harness.MiB)
			p.keep(often, pod.Volume)
			for range 3 {
				count := writer.Count()
				taken, err := pod.Volume.BackUp(t.Context(), "", "nas")
				harness.Must(t, err)
				restored := p.Volume(t, harness.Claim{Block: true, Size: 8 * harness.MiB, FromSnapshot: taken.GetSnapshotId()})
				writer.WantOneInstant(t, p.imageOf(restored), count)
				count = writer.Count()
				p.awaitFresh(pod.Volume)
				p.seal(pod.Volume)
				writer.WantOneInstant(t, p.dataOf(pod.Volume.ID), count)
				p.unseal(pod.Volume)
			}
		})
	}
}

// Each transaction of pgbench adds one amount to an account, a teller, a branch and the history.
const balances = `select count(distinct total) from (select sum(abalance) from pgbench_accounts
	union all select sum(tbalance) from pgbench_tellers union all select sum(bbalance) from pgbench_branches
	union all select sum(delta) from pgbench_history) totals (total)`

func TestPostgresStartsFromItsStandbyWithAllThatIsOlderThanTheLag(t *testing.T) {
	p := start(t, disks{})
	pod := p.Volume(t, harness.Claim{Size: 512 * harness.MiB}).Mount(t, p.a)
	v, live := pod.Volume, startPostgres(t, pod)
	live("pgbench", "--initialize")
	p.keep(200*time.Millisecond, v)
	load := postgresIn(t, live("psql", "-XAtc", "show unix_socket_directories"), "pgbench", "--client=2", "--no-vacuum", "--time=86400")
	harness.Must(t, load.Start())
	t.Cleanup(func() { _, _ = load.Process.Kill(), load.Wait() })
	commits := func(run func(string, ...string) string) int {
		count, err := strconv.Atoi(run("psql", "-XAtc", "select count(*) from pgbench_history"))
		harness.Must(t, err)
		return count
	}
	for round := range 8 {
		t.Run(fmt.Sprint(round+1), func(t *testing.T) {
			live("psql", "-c", "checkpoint")
			acknowledged := commits(live)
			p.awaitFresh(v)
			p.Nodes[round%2].Restart(t)
			claim := p.restoring(v)
			claim.Parameters = inOther // a copy, so that the standby goes on
			restored := startPostgres(t, p.Volume(t, claim).Mount(t, p.b))
			if totals, found := restored("psql", "-XAtc", balances), commits(restored); totals != "1" || found < acknowledged {
				t.Errorf("the balances have %s different totals, and %d of %d commits are there", totals, found, acknowledged)
			}
		})
	}
}

func TestAWriterThatIsNeverStillIsHeldForItsInstant(t *testing.T) { writeWithoutRest(t, true) }
