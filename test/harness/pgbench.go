package harness

import (
	"path/filepath"
	"regexp"
	"strconv"
	"testing"

	"github.com/hawser-csi/hawser/test/harness/machine"
)

var pgbenchRate = regexp.MustCompile(`tps = ([0-9.]+)`)

// ComparePgbench runs pgbench on two copies of one database, in a volume and in a directory of the same machine.
// Postgres has its default settings, so each commit waits for a sync.
func ComparePgbench(b *testing.B, m *machine.Machine, scale, rounds int, volume, host string) {
	// The user nobody cannot enter the test's directory, so the databases are bound to a directory that it can enter.
	top := Shell(b, m, `cd "$(mktemp -d)"; mkdir volume host; mount --bind "$1" volume; mount --bind "$2" host
		chown 65534 . volume host; pwd`, volume, host)
	b.Cleanup(func() { Shell(b, m, `cd "$1"; umount volume host; rmdir volume host; rm -r "$1"`, top) })
	run := func(side, script string) string {
		return Shell(b, m, `cd "$1"; bin=$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)
			setpriv --reuid 65534 --regid 65534 --clear-groups env -i TZ=UTC PATH="$bin:$PATH" \
				PGHOST="$1" PGDATA="$1/pg" PGDATABASE=postgres sh -ec "$2"`, filepath.Join(top, side), script)
	}
	const start = `pg_ctl start --timeout=600 --log=log --options="-h '' -k $PGHOST"`
	run("host", `initdb --no-sync; `+start+`; pgbench --initialize --quiet --scale=`+strconv.Itoa(scale)+`
		pg_ctl stop --timeout=600; mv pg seed`)
	rate := func(side string) func() float64 {
		run(side, `cp -a --sparse=never --reflink=never ../host/seed pg; sync -f .; `+start)
		b.Cleanup(func() { run(side, "pg_ctl stop --mode=immediate") })
		sample := func() float64 {
			out := run(side, "pgbench --client=4 --no-vacuum --time=2")
			tps, err := strconv.ParseFloat(pgbenchRate.FindStringSubmatch(out)[1], 64)
			Must(b, err)
			return tps
		}
		sample() // fills the caches
		return sample
	}
	Compare(b, rounds, "tps", rate("volume"), rate("host"))
}
