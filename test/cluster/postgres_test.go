//go:build cluster

package cluster

import (
	"bufio"
	"cmp"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"
)

// postgresScript runs Postgres under pgbench. Beside that it commits a numbered row ten times a second, and tells the
// test of each once the commit has returned. That needs no API server, so it goes on while the node is cut off.
const postgresScript = `trap 'killall -INT postgres; wait $server; exit' TERM
if [ ! -e /data/made ]; then rm -rf /data/pg /wal/pg; initdb -N -D /data/pg -X /wal/pg; sync; fi
postgres -D /data/pg -k /tmp -h '' -c max_wal_size=64MB -c min_wal_size=32MB & server=$!
until pg_isready -q; do kill -0 $server; sleep 0.1; done
if [ ! -e /data/made ]; then
	pgbench -iq; psql -c 'create table ledger (n int primary key, tag uuid)'; touch /data/made; sync /data/made /data
fi
pgbench -n -T 86400 -R 50 >/dev/null 2>&1 &
while sleep 0.1; do
	echo "insert into ledger select coalesce(max(n), 0) + 1, gen_random_uuid() from ledger returning '$POD', n, tag;"
done | psql -qAt -F ' ' | nc %s %s &
touch /tmp/ready; wait $server`

const postgresReplicas = `
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  replicas: %d
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 10
      securityContext: {fsGroup: 70, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: main
          image: localhost/postgres:dev
          command: [sh, -ec, %q]
          env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
          readinessProbe: {exec: {command: [ls, /tmp/ready]}, periodSeconds: 1, timeoutSeconds: 10}
          volumeMounts: [{name: data, mountPath: /data}, {name: wal, mountPath: /wal}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: %s, accessModes: [ReadWriteOnce], resources: {requests: {storage: %s}}}
    - metadata: {name: wal}
      spec: {storageClassName: %[3]s, accessModes: [ReadWriteOnce], resources: {requests: {storage: 256Mi}}}
`

// postgres is the StatefulSet "db". Each replica is a database of its own, on the claims data-db-N and wal-db-N.
type postgres struct {
	ns       namespace
	replicas int
	// class is hawser-local if empty. size is that of the claim data, and 256Mi if empty.
	class, size string

	address string
	mu      sync.Mutex
	heard   map[string][]ledgerRow // by pod
}

// ledgerRow is a row whose commit was acknowledged. Its tag tells it from a row of that number after a restore.
type ledgerRow struct {
	number int
	tag    string
	at     time.Time
}

func startPostgresSet(ns namespace, replicas int) *postgres {
	ns.t.Helper()
	return (&postgres{ns: ns, replicas: replicas}).start()
}

// start returns once every replica commits.
func (db *postgres) start() *postgres {
	t := db.ns.t
	t.Helper()
	check(t, loadPostgres())
	// Keep-alives would end the connection of a node that hangs.
	listener, err := (&net.ListenConfig{KeepAlive: -1}).Listen(t.Context(), "tcp", "10.0.0.254:0")
	check(t, err)
	db.address, db.heard = listener.Addr().String(), map[string][]ledgerRow{}
	t.Cleanup(func() {
		check(t, listener.Close())
		if t.Failed() {
			t.Log(try("", "kubectl", "logs", "--namespace", db.ns.name, "--selector=app=db", "--prefix", "--tail=20"))
		}
	})
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go db.hear(conn)
		}
	}()
	db.ns.apply("%s", db.manifest())
	db.awaitReady()
	return db
}

func (db *postgres) manifest() string {
	host, port, _ := strings.Cut(db.address, ":")
	return fmt.Sprintf(postgresReplicas, db.replicas, fmt.Sprintf(postgresScript, host, port),
		cmp.Or(db.class, "hawser-local"), cmp.Or(db.size, "256Mi"))
}

func (db *postgres) hear(conn net.Conn) {
	defer conn.Close()
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		pod, row := "", ledgerRow{at: time.Now()}
		if _, err := fmt.Sscan(lines.Text(), &pod, &row.number, &row.tag); err == nil {
			db.mu.Lock()
			db.heard[pod] = append(db.heard[pod], row)
			db.mu.Unlock()
		}
	}
}

func (db *postgres) pod(replica int) string { return fmt.Sprint("db-", replica) }

func (db *postgres) node(replica int) string {
	return db.ns.get("pod/"+db.pod(replica), ".spec.nodeName")
}

func (db *postgres) sql(replica int, query string) string {
	db.ns.t.Helper()
	return db.ns.kubectl("exec", db.pod(replica), "--", "psql", "-Atc", query)
}

// awaitReady waits until every replica is ready, and commits.
func (db *postgres) awaitReady() {
	db.ns.t.Helper()
	for replica := range db.replicas {
		db.awaitWrites(replica)
	}
	db.ns.await("statefulset/db", ".status.readyReplicas", fmt.Sprint(db.replicas))
}

// acknowledged gives a replica's rows in the order in which the test heard of them, from all of its pods.
func (db *postgres) acknowledged(replica int) []ledgerRow {
	db.mu.Lock()
	defer db.mu.Unlock()
	return slices.Clone(db.heard[db.pod(replica)])
}

// awaitWrites gives the first row that a replica acknowledges from now on.
func (db *postgres) awaitWrites(replica int) ledgerRow {
	db.ns.t.Helper()
	known := len(db.acknowledged(replica))
	eventually(db.ns.t, func() error {
		if len(db.acknowledged(replica)) == known {
			return fmt.Errorf("%s commits nothing", db.pod(replica))
		}
		return nil
	})
	return db.acknowledged(replica)[known]
}

// longestPause gives the longest time between two acknowledgements, of which the second came after since.
func (db *postgres) longestPause(replica int, since time.Time) (longest time.Duration) {
	rows := db.acknowledged(replica)
	for i := 1; i < len(rows); i++ {
		if rows[i].at.After(since) {
			longest = max(longest, rows[i].at.Sub(rows[i-1].at))
		}
	}
	return longest
}

// expectRows checks that a replica has the last row that it acknowledged before a time and all the rows before that,
// and that pgbench's balances agree with its history.
func (db *postgres) expectRows(replica int, before time.Time) {
	t := db.ns.t
	t.Helper()
	rows := slices.DeleteFunc(db.acknowledged(replica), func(row ledgerRow) bool { return !row.at.Before(before) })
	if len(rows) == 0 {
		t.Fatalf("%s acknowledged no row before %v", db.pod(replica), before)
	}
	last := rows[len(rows)-1]
	expect(t, "the acknowledged rows of "+db.pod(replica)+", and the last one's tag", db.sql(replica, fmt.Sprintf(
		"select count(*), (select tag from ledger where n = %d) from ledger where n <= %[1]d", last.number)),
		fmt.Sprint(last.number, "|", last.tag))
	for _, table := range []string{"accounts", "tellers", "branches"} {
		expect(t, "the wrong balances in "+table, db.sql(replica, fmt.Sprintf(`select count(*) from pgbench_%s
			left join (select %sid, sum(delta) as total from pgbench_history group by 1) h using (%[2]sid)
			where %[2]sbalance <> coalesce(total, 0)`, table, table[:1])), "0")
	}
}

// backUp backs up every replica, and gives a time before which all that was acknowledged is in the backups.
func (db *postgres) backUp() time.Time {
	db.ns.t.Helper()
	before := time.Now()
	db.ns.t.Log(db.ns.kubectlHawser("backup", "now", "--target=nas", "statefulset/db"))
	return before
}
