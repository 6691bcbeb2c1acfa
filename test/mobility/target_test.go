package mobility

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/harness/machine"
	"github.com/hawser-csi/hawser/test/s3"
)

// proxied is a server whose targets s3 and mistyped are one prefix behind a proxy, with two passphrases.
type proxied struct {
	node
	prefix  string
	meddler *atomic.Pointer[s3.Meddler]
}

func startProxied(t *testing.T, server s3.Server) proxied {
	p := proxied{prefix: harness.NewName("prefix"), meddler: new(atomic.Pointer[s3.Meddler])}
	pass := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: server.Address})
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if meddle := p.meddler.Load(); meddle == nil || !(*meddle)(w, r) {
			pass.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(proxy.Close)
	target := func(passphrase string) string {
		secret := s3Secret()
		secret["passphrase"] = passphrase
		config := s3Target(t, proxy.Listener.Addr().String(), s3.Bucket, secret)
		return strings.Replace(config, "prefix: prod", "prefix: "+p.prefix, 1)
	}
	p.node = startNode(t, "n", fmt.Sprintf("backups: {s3: %s, mistyped: %s}", target(passphrase), target("canary, no")))
	return p
}

// meddle lasts until its result is called.
func (p proxied) meddle(m s3.Meddler) (stop func()) {
	p.meddler.Store(&m)
	return func() { p.meddler.Store(nil) }
}

func refuse(w http.ResponseWriter, r *http.Request, status int, code string) bool {
	return s3.Refuse(w, r, status, code, "refused")
}

func TestAFaultyS3Server(t *testing.T) {
	t.Parallel()
	server := s3.Start(t)
	for name, test := range map[string]func(*testing.T, proxied){
		"LosesTheCatalog":              func(t *testing.T, p proxied) { losesTheCatalog(t, p, server) },
		"FailsWhileAPassphraseIsTried": failsWhileAPassphraseIsTried,
		"SwallowsAListing":             swallowsAListing,
		"MisplacesAPackOnce":           misplacesAPackOnce,
		"IsBusyOnce":                   isBusyOnce,
		"IsFull":                       refusesWrites(http.StatusInsufficientStorage, "XMinioStorageFull", "is full"),
		"ForbidsWrites":                refusesWrites(http.StatusForbidden, "AccessDenied", "policy"),
		"AllowsOnlyReads":              allowsOnlyReads,
		"HasAnotherTime":               hasAnotherTime,
		"IsOverItsQuota":               isOverItsQuota,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel() // most of their time is that of the client's retries
			test(t, startProxied(t, server))
		})
	}
	t.Run("IsBehindAProxyAndAnSTS", func(t *testing.T) {
		t.Parallel()
		throughAProxy(t, server)
	})
}

func losesTheCatalog(t *testing.T, p proxied, server s3.Server) {
	id := backUp(t, p.Volume(t, harness.Claim{}), "s3")
	for entry := range server.ListObjects(t.Context(), s3.Bucket, minio.ListObjectsOptions{Prefix: p.prefix + "/catalog/"}) {
		harness.Must(t, server.RemoveObject(t.Context(), s3.Bucket, entry.Key, minio.RemoveObjectOptions{}))
	}
	if out, err := p.hawserBackup(t, "list", "--target", "s3"); !strings.Contains(out, id) || err != nil {
		t.Errorf("the list is\n%s\nerror %v", out, err)
	}
}

func failsWhileAPassphraseIsTried(t *testing.T, p proxied) {
	first, _ := backup.ParseID(backUp(t, p.Volume(t, harness.Claim{}), "s3"))
	stop := p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return strings.Contains(r.URL.String(), first.Repository) && refuse(w, r, http.StatusServiceUnavailable, "SlowDown")
	})
	_, err := p.Volume(t, harness.Claim{}).BackUp(t.Context(), "", "mistyped")
	stop()
	if err == nil {
		t.Error("a backup was made under a passphrase that could not be checked")
	}
	if _, err := p.hawserBackup(t, "list", "--target", "s3"); err != nil {
		t.Errorf("the right passphrase no longer opens everything: %v", err)
	}
}

func swallowsAListing(t *testing.T, p proxied) {
	id := backUp(t, p.Volume(t, harness.Claim{}), "s3")
	var swallowed atomic.Bool
	defer p.meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		if !r.URL.Query().Has("prefix") || swallowed.Swap(true) {
			return false
		}
		<-r.Context().Done()
		return true
	})()
	p.Volume(t, harness.Claim{FromSnapshot: id})
	if !swallowed.Load() {
		t.Error("the restore made no listing")
	}
}

// The pack is the one with the manifests, which a writer would give up for good.
func misplacesAPackOnce(t *testing.T, p proxied) {
	id := backUp(t, p.Volume(t, harness.Claim{}), "s3")
	other, _ := backup.ParseID(id)
	other.Name = strings.Repeat("a", 24)
	var misplaced atomic.Bool
	defer p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return path.Base(r.URL.Path)[0] == 'q' && !misplaced.Swap(true) && refuse(w, r, http.StatusNotFound, "NoSuchKey")
	})()
	harness.Must(t, p.DeleteSnapshot(t.Context(), other.String()))
	if damage := p.damageOf(t, id)[id]; damage != "" || !misplaced.Load() {
		t.Errorf("the damage is %q; misplaced: %v", damage, misplaced.Load())
	}
}

// isBusyOnce refuses the first request of each method, and the first write of a session.
func isBusyOnce(t *testing.T, p proxied) {
	var get, put, session atomic.Bool
	defer p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		seen := map[string]*atomic.Bool{http.MethodGet: &get, http.MethodPut: &put}[r.Method]
		if seen == &put && writesASession(r) {
			seen = &session
		}
		return seen != nil && !seen.Swap(true) && refuse(w, r, http.StatusServiceUnavailable, "SlowDown")
	})()
	backUp(t, p.Volume(t, harness.Claim{}), "s3")
	if !session.Load() {
		t.Error("the backup wrote no session")
	}
}

func writesASession(r *http.Request) bool {
	return r.Method == http.MethodPut && path.Base(r.URL.Path)[0] == 's'
}

func refusesWrites(status int, code, words string) func(*testing.T, proxied) {
	return func(t *testing.T, p proxied) {
		stop := p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
			return writesASession(r) && refuse(w, r, status, code)
		})
		v := p.Volume(t, harness.Claim{})
		_, err := v.BackUp(t.Context(), "refused", "s3")
		stop()
		if err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "damaged") {
			t.Errorf("got %v", err)
		}
		_, err = v.BackUp(t.Context(), "refused", "s3")
		harness.Must(t, err)
	}
}

func allowsOnlyReads(t *testing.T, p proxied) {
	id := backUp(t, p.Volume(t, harness.Claim{}), "s3")
	defer p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method != http.MethodGet && r.Method != http.MethodHead && refuse(w, r, http.StatusForbidden, "AccessDenied")
	})()
	p.Volume(t, harness.Claim{FromSnapshot: id})
	for _, verb := range []string{"list", "verify"} {
		_, err := p.hawserBackup(t, verb, id)
		harness.Must(t, err)
	}
}

func hasAnotherTime(t *testing.T, p proxied) {
	defer p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return refuse(w, r, http.StatusForbidden, "RequestTimeTooSkewed")
	})()
	_, err := p.Volume(t, harness.Claim{}).BackUp(t.Context(), "", "s3")
	harness.WantCode(t, err, codes.FailedPrecondition, "clock")
}

// isOverItsQuota takes not even an empty object, and has a little room once something has been deleted.
func isOverItsQuota(t *testing.T, p proxied) {
	v := p.Volume(t, harness.Claim{})
	deleted, kept := backUp(t, v, "s3"), backUp(t, v, "s3")
	var room atomic.Bool
	defer p.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		room.CompareAndSwap(false, r.Method == http.MethodDelete)
		return r.Method == http.MethodPut && !room.Load() && refuse(w, r, http.StatusForbidden, "QuotaExceeded")
	})()
	harness.Must(t, p.DeleteSnapshot(t.Context(), deleted))
	if damage := p.damageOf(t, deleted, kept); damage[deleted] == "" || damage[kept] != "" {
		t.Errorf("got %q", damage)
	}
}

func TestBackupsAreDeletedFromAFullDisk(t *testing.T) {
	t.Parallel()
	config, nas := directoryTarget(t)
	harness.Must(t, unix.Mount("nas", nas, "tmpfs", 0, "size=16M"))
	t.Cleanup(func() { harness.Must(t, machine.Local.Unmount(nas)) })
	n := startNode(t, "n", config)
	image, _ := n.large(t, 2)
	ids := []string{backUp(t, image, "nas"), backUp(t, image, "nas"), backUp(t, image, "nas")}
	for _, id := range ids[:2] {
		shell(t, `cat /dev/zero >>"$1/filler" || :`, nas)
		harness.Must(t, n.DeleteSnapshot(t.Context(), id))
	}
	if left := n.list(t); len(left) != 1 || left[0].ID != ids[2] || left[0].Damage != "" {
		t.Errorf("the target lists %+v", left)
	}
	harness.Must(t, os.Remove(nas+"/filler"))
	backUp(t, image, "nas")
	if notes := shell(t, `find "$1" -name 'hawser.deleted-*'`, nas); len(n.list(t)) != 2 || notes != "" {
		t.Errorf("with room again, the target lists %+v, and has the notes %q", n.list(t), notes)
	}
}

func TestADeadTargetDelaysNoOther(t *testing.T) {
	t.Parallel()
	silent, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Must(t, err)
	config, _ := directoryTarget(t)
	config = strings.TrimSuffix(config, "}") + ", dead: " + s3Target(t, silent.Addr().String(), s3.Bucket, s3Secret()) + "}"
	n := startNode(t, "n", config)
	defer silent.Close()
	for range 2 {
		request := n.Volume(t, harness.Claim{}).SnapshotRequest(harness.NewName("stuck"), "dead")
		go func() { _, _ = n.Controller.CreateSnapshot(context.WithoutCancel(t.Context()), request) }()
		conn, err := silent.Accept()
		harness.Must(t, err)
		defer conn.Close()
	}
	backUp(t, n.Volume(t, harness.Claim{}), "nas")
	if waiting := children(t, backup.Prepare); len(waiting) != 2 {
		t.Errorf("the backup was ready only when the dead target's calls were down to %v", waiting)
	}
}
