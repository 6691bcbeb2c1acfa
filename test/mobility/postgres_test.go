//go:build long

package mobility

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
)

// postgres is a server that runs as nobody, and listens only on a socket. It sees its volumes beneath dir.
type postgres struct {
	t   *testing.T
	dir string
}

const nobody = 65534

// mountPostgres binds the volumes at paths that nobody can reach. The link pg_wal is relative, so it holds at any such path.
func mountPostgres(t *testing.T, n node, data, wal *harness.Volume) postgres {
	dir, err := os.MkdirTemp("", "postgres")
	harness.Must(t, err)
	t.Cleanup(func() { shell(t, `cd "$1"; umount data wal; rmdir data wal; rm -r "$1"`, dir) })
	shell(t, `cd "$1"; mkdir data wal; mount --bind "$2" data; mount --bind "$3" wal; chown 65534 . data wal`,
		dir, data.Mount(t, n.Node).Path, wal.Mount(t, n.Node).Path)
	return postgres{t, dir}
}

func (p postgres) command(program string, args ...string) *exec.Cmd {
	found, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program)
	if len(found) == 0 {
		p.t.Fatalf("there is no %s; install Debian's postgresql", program)
	}
	cmd := exec.Command(found[0], args...)
	cmd.Dir, cmd.Env = p.dir, []string{"PGHOST=" + p.dir, "PGDATA=" + p.dir + "/data/pg", "PGDATABASE=postgres"}
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	return cmd
}

func (p postgres) run(program string, args ...string) string {
	p.t.Helper()
	out, err := p.command(program, args...).CombinedOutput()
	if err != nil {
		p.t.Fatalf("%s: %v\n%s", program, err, out)
	}
	return strings.TrimSpace(string(out))
}

// start returns once the server has recovered. If it cannot, the error has its log.
func (p postgres) start() error {
	shell(p.t, `rm -f "$1/data/pg/postmaster.pid"`, p.dir) // it may name the live server, which another machine would not have
	options := "-h '' -k " + p.dir + " -c shared_buffers=16MB -c min_wal_size=4MB"
	if err := p.command("pg_ctl", "start", "--timeout=600", "--log=log", "--options="+options).Run(); err != nil {
		return fmt.Errorf("%w\n%s", err, shell(p.t, `cat "$1/log"`, p.dir))
	}
	p.t.Cleanup(func() { p.run("pg_ctl", "stop", "--mode=immediate") })
	return nil
}

func (p postgres) query(sql string) string {
	p.t.Helper()
	return p.run("psql", "-XAtc", sql)
}

func (p postgres) commits() int {
	p.t.Helper()
	count, err := strconv.Atoi(p.query("select count(*) from pgbench_history"))
	harness.Must(p.t, err)
	return count
}

// awaitCheckpoints waits until that many more are complete, with commits between them.
func (p postgres) awaitCheckpoints(count int) {
	for range count {
		const last = "select redo_lsn from pg_control_checkpoint()"
		commits, checkpoint := p.commits(), p.query(last)
		harness.Eventually(p.t, func() error {
			if p.commits() == commits || p.query(last) == checkpoint {
				return fmt.Errorf("the database is still at %d commits or at the checkpoint %s", commits, checkpoint)
			}
			return nil
		})
	}
}

// startBank starts a database on two volumes, under pgbench and with a checkpoint every second.
func startBank(t *testing.T, n node, data, wal *harness.Volume) postgres {
	p := mountPostgres(t, n, data, wal)
	p.run("initdb", "--waldir="+p.dir+"/wal/pg", "--wal-segsize=1", "--data-checksums", "--no-sync")
	shell(t, `ln -sfn ../../wal/pg "$1/data/pg/pg_wal"; sync -f "$1/data" "$1/wal"`, p.dir)
	harness.Must(t, p.start())
	p.run("pgbench", "--initialize")
	harness.Must(t, os.WriteFile(p.dir+"/checkpoint.sql", []byte("checkpoint;\n\\sleep 1 s\n"), 0o644))
	for _, load := range [][]string{{"--client=2", "--rate=100"}, {"--file=checkpoint.sql"}} {
		cmd := p.command("pgbench", append(load, "--no-vacuum", "--time=86400")...)
		harness.Must(t, cmd.Start())
		t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	}
	return p
}

// Each transaction of pgbench adds one amount to an account, a teller, a branch and the history.
const balances = `select count(distinct total) from (select sum(abalance) from pgbench_accounts
	union all select sum(tbalance) from pgbench_tellers union all select sum(bbalance) from pgbench_branches
	union all select sum(delta) from pgbench_history) totals (total)`

func TestPostgresStartsFromEachSetOfItsDataAndItsLog(t *testing.T) {
	const size = 128 * harness.MiB
	config, _ := directoryTarget(t)
	n := startNode(t, "n", config)
	data, wal := n.Volume(t, harness.Claim{Size: size}), n.Volume(t, harness.Claim{Size: size, Parameters: inOther})
	live := startBank(t, n, data, wal)
	restore := func(t *testing.T, dataID, walID string) postgres {
		return mountPostgres(t, n, n.Volume(t, harness.Claim{FromSnapshot: dataID, Size: size}),
			n.Volume(t, harness.Claim{FromSnapshot: walID, Size: size}))
	}

	t.Run("NotFromBackupsTakenApart", func(t *testing.T) {
		walID := backUp(t, wal, "nas")
		live.awaitCheckpoints(2)
		err := restore(t, backUp(t, data, "nas"), walID).start()
		if err == nil || !strings.Contains(err.Error(), "could not locate a valid checkpoint record") {
			t.Errorf("got %v, so this load would not show a set that is not one instant", err)
		}
	})
	for round := range 30 {
		t.Run(fmt.Sprint(round+1), func(t *testing.T) {
			committed := live.commits()
			taken, err := harness.BackUpSet(t.Context(), "nas", backup.Membership{Node: "n"}, data, wal)
			harness.Must(t, err)
			dataID, walID := taken[0].GetSnapshotId(), taken[1].GetSnapshotId()
			if why := backup.WhyNotWhole(harness.ListBackups(t, n.Node, dataID, walID)); why != "" {
				t.Errorf("the set is mixed: %s", why)
			}
			restored := restore(t, dataID, walID)
			harness.Must(t, restored.start())
			found := restored.commits()
			if totals := restored.query(balances); totals != "1" || found < committed {
				t.Errorf("the balances have %s different totals, and %d of %d commits are there", totals, found, committed)
			}
			t.Logf("%d commits", found)
		})
		live.awaitCheckpoints(1) // the load has outlived the backup
	}
}
