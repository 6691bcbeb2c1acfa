package repository

import (
	"context"
	"encoding/pem"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/minio/minio-go/v7"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/s3"
)

// fronted is a target in SeaweedFS, behind a front that acts as another service's documents say that it does.
type fronted struct {
	rig
	*s3.Front
	seaweed s3.Server
	config  backup.Target
	// noWildcard has DNS lack the name of the bucket's own host.
	noWildcard bool
}

// reopen reads the config and the Secret, as each run of the program does.
func (f *fronted) reopen() {
	target, err := NewTarget(f.config, f.t.TempDir())
	must(f.t, err)
	f.Target, target.server.transport.Proxy = target, nil
	target.server.transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		if f.noWildcard && strings.HasPrefix(address, s3.Bucket+".") {
			return nil, &net.DNSError{Err: "no such host", Name: address, IsNotFound: true}
		}
		return new(net.Dialer).DialContext(ctx, network, f.Listener.Addr().String())
	}
}

func (f *fronted) write(secret map[string]string) {
	for key, value := range secret {
		draft := filepath.Join(f.config.SecretDir, "."+key)
		must(f.t, os.WriteFile(draft, []byte(value+"\n"), 0o600))
		must(f.t, os.Rename(draft, filepath.Join(f.config.SecretDir, key)))
	}
}

// works takes a backup through its life.
func (f *fronted) works() {
	f.t.Helper()
	f.reopen()
	f.backUp('a', chunks(1))
	f.backUp('b', chunks(1, 2))
	must(f.t, f.Delete(f.t.Context(), idOf('a')))
	must(f.t, f.Maintain(f.t.Context()))
	f.wantListed("b")
	f.want(idOf('b'), chunks(1, 2))
}

func (f *fronted) wantError(err error, kind fault.Kind, words string) {
	f.t.Helper()
	if fault.Of(err) != kind || !strings.Contains(err.Error(), words) ||
		strings.Contains(err.Error(), "canary") || strings.Contains(err.Error(), "damaged") {
		f.t.Errorf("got %v (%s), want %q (%s)", err, fault.Of(err), words, kind)
	}
}

func (f *fronted) refuses(kind fault.Kind, words string) {
	f.t.Helper()
	f.reopen()
	f.wantError(f.prepare(), kind, words)
}

func isListing(r *http.Request) bool { return r.URL.Query().Has("list-type") }

func TestBuckets(t *testing.T) {
	t.Parallel()
	seaweed := s3.Start(t)
	cases := map[string]func(*testing.T, *fronted){
		"WantsTheBucketInTheHost":     wantsTheBucketInTheHost,
		"WantsTheBucketInThePath":     wantsTheBucketInThePath,
		"PagesItsListings":            pagesItsListings,
		"LosesALaterPage":             losesALaterPage,
		"HasItsOwnAuthority":          hasItsOwnAuthority,
		"HasReadOnlyKeys":             hasReadOnlyKeys,
		"IgnoresRanges":               ignoresRanges,
		"KeepsVersions":               keepsVersions,
		"AWSHidesMissingObjects":      hidesMissingObjects,
		"AWSHasTheBucketInARegion":    hasTheBucketInARegion,
		"AWSHasArchivedPacks":         refusesPacks(http.MethodGet, "InvalidObjectState", "", fault.Precondition, "archived"),
		"AWSWantsAChecksumUnderALock": wantsAChecksum,
		"B2HasNoDownloadsLeft":        refusesPacks(http.MethodGet, "AccessDenied", "transaction (Class B) cap exceeded", fault.Precondition, "raise it"),
		"B2HasNoStorageLeft":          refusesPacks(http.MethodPut, "AccessDenied", "storage cap exceeded", fault.NoSpace, "is full"),
		"B2FailsUploadsNowAndThen":    isBusyAtFirst(http.StatusInternalServerError, "InternalError"),
		"R2LimitsWritesToAnObject":    isBusyAtFirst(http.StatusTooManyRequests, "TooManyRequests"),
		"R2HasABucketLock":            refusesPacks(http.MethodPut, "ObjectLockedByBucketPolicy", "", fault.Precondition, "bucket lock"),
		"R2RefusesKeysAsUnauthorized": refusesKeysAsUnauthorized,
		"CephIsOverItsQuota":          refusesPacks(http.MethodPut, "QuotaExceeded", "", fault.NoSpace, "is full"),
		"CephLimitsTheRate":           isBusyAtFirst(http.StatusServiceUnavailable, "SlowDown"),
	}
	maps.Copy(cases, loginCases)
	for name, test := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := &fronted{rig: rig{t: t}, Front: seaweed.Front(t), seaweed: seaweed, config: backup.Target{
				Name: "t", Host: s3.Host, PlainHTTP: true, Bucket: s3.Bucket, Prefix: name + "/",
				SecretDir: harness.SecretDir(t, map[string]string{
					passphraseKey: "secret", accessKey: s3.AccessKey, secretKey: s3.SecretKey,
				}),
			}}
			test(t, f)
		})
	}
}

func wantsTheBucketInTheHost(_ *testing.T, f *fronted) {
	f.noWildcard = true // the advice takes no request to another host
	for code, status := range map[string]int{
		"SecondLevelDomainForbidden": http.StatusForbidden, "SignatureDoesNotMatch": http.StatusForbidden,
		"InvalidHostHeader": http.StatusBadRequest, "NoSuchBucket": http.StatusNotFound,
	} {
		f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
			return r.Host == s3.Host && s3.Refuse(w, r, status, code, "")
		})
		f.refuses(fault.Precondition, "addressing: virtual")
	}
	f.config.Addressing, f.noWildcard = backup.VirtualAddressing, false
	f.works()
}

// Ceph without rgw_dns_name reads a listing at the bucket's host as a request to list the buckets.
func wantsTheBucketInThePath(_ *testing.T, f *fronted) {
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		ignored := r.Host != s3.Host
		if r.Host = s3.Host; ignored {
			f.Pass.ServeHTTP(w, r)
		}
		return ignored
	})
	f.config.Addressing = backup.VirtualAddressing
	for _, f.noWildcard = range []bool{false, true} {
		for _, f.config.Region = range []string{"", "default"} {
			f.refuses(fault.Precondition, "addressing: path")
		}
	}
	f.config.Addressing = backup.PathAddressing
	f.works()
}

// paged gives two entries on a page, after a first page that has none, as a page of delete markers does.
func (f *fronted) paged(w http.ResponseWriter, r *http.Request) bool {
	query := r.URL.Query()
	switch token := query.Get("continuation-token"); {
	case !isListing(r):
		return false
	case token == "":
		_, _ = fmt.Fprint(w, `<ListBucketResult><IsTruncated>true</IsTruncated>
			<NextContinuationToken>a+b/c=</NextContinuationToken></ListBucketResult>`)
		return true
	case token == "a+b/c=":
		query.Del("continuation-token")
	}
	query.Set("max-keys", "2")
	r.URL.RawQuery = query.Encode()
	return false
}

func pagesItsListings(t *testing.T, f *fronted) {
	f.Meddle(f.paged)
	f.works()
	for _, letter := range "mnop" {
		id := idOf(letter)
		id.Repository = id.Name
		_, err := f.Prepare(t.Context(), id)
		must(t, err)
		must(t, f.store(id, "", small, chunks().send))
	}
	for entry := range f.seaweed.ListObjects(t.Context(), s3.Bucket, minio.ListObjectsOptions{Prefix: f.Prefix + "catalog/"}) {
		must(t, f.seaweed.RemoveObject(t.Context(), s3.Bucket, entry.Key, minio.RemoveObjectOptions{}))
	}
	if all, err := f.List(t.Context()); len(all) != 5 || err != nil { // by the pages of directories alone
		t.Errorf("the target lists %+v, error %v", all, err)
	}
}

func losesALaterPage(t *testing.T, f *fronted) {
	f.reopen()
	f.backUp('a', chunks(1))
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return f.paged(w, r) || r.URL.Query().Has("continuation-token") &&
			s3.Refuse(w, r, http.StatusServiceUnavailable, "SlowDown", "Slow down.")
	})
	_, err := f.Find(t.Context(), idOf('a'))
	f.wantError(err, fault.Unavailable, "Slow down")
}

func hasItsOwnAuthority(t *testing.T, f *fronted) {
	f.Server = httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Host = s3.Host
		f.ServeHTTP(w, r)
	}))
	t.Cleanup(f.Close)
	f.config.Host, f.config.PlainHTTP = f.Listener.Addr().String(), false
	f.refuses(fault.Unavailable, "certificate")
	f.config.SkipVerify = true
	f.reopen()
	must(t, f.prepare())
	f.config.SkipVerify = false
	f.write(map[string]string{"ca.crt": "canary"})
	_, err := NewTarget(f.config, "")
	f.wantError(err, fault.Precondition, "PEM")
	f.write(map[string]string{"ca.crt": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: f.Certificate().Raw}))})
	f.works()
}

func ignoresRanges(t *testing.T, f *fronted) {
	f.reopen()
	f.backUp('a', chunks(1))
	f.Meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		r.Header.Del("Range")
		return false
	})
	storage, err := f.storage(t.Context(), dirOf(volume))
	must(t, err)
	f.wantError(storage.GetBlob(t.Context(), formatBlob, 5, 10, &buffer{}), fault.Precondition, "Range")
}

// The rule that the docs call safe removes noncurrent versions and delete markers.
func keepsVersions(t *testing.T, f *fronted) {
	f.config.Bucket = "versioned"
	must(t, f.seaweed.MakeBucket(t.Context(), f.config.Bucket, minio.MakeBucketOptions{}))
	must(t, f.seaweed.EnableVersioning(t.Context(), f.config.Bucket))
	f.works()
	removed := 0
	for object := range f.seaweed.ListObjects(t.Context(), f.Bucket, minio.ListObjectsOptions{WithVersions: true, Recursive: true}) {
		if must(t, object.Err); !object.IsLatest {
			must(t, f.seaweed.RemoveObject(t.Context(), f.Bucket, object.Key, minio.RemoveObjectOptions{VersionID: object.VersionID}))
			removed++
		}
	}
	if removed == 0 {
		t.Error("the bucket kept no version")
	}
	f.wantListed("b")
	f.want(idOf('b'), chunks(1, 2))
}

// The keys may list only their prefix, and may not ask for the bucket's region.
func hidesMissingObjects(t *testing.T, f *fronted) {
	var hidden atomic.Int64
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if isListing(r) || r.Method != http.MethodGet && r.Method != http.MethodHead {
			return false
		} else if key := strings.TrimPrefix(r.URL.Path, "/"+s3.Bucket+"/"); key != "" {
			if _, err := f.seaweed.StatObject(r.Context(), s3.Bucket, key, minio.StatObjectOptions{}); err == nil {
				return false
			}
			hidden.Add(1)
		}
		return s3.Refuse(w, r, http.StatusForbidden, "AccessDenied", "Access Denied")
	})
	f.works()
	if hidden.Load() == 0 {
		t.Error("nothing missing was asked for")
	}
	refusesPacks(http.MethodGet, "AccessDenied", "", fault.Denied, "policy")(t, f) // and what exists is not missing
}

func hasTheBucketInARegion(_ *testing.T, f *fronted) {
	for code, status := range map[string]int{
		"PermanentRedirect": http.StatusMovedPermanently, "AuthorizationHeaderMalformed": http.StatusBadRequest,
	} {
		f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
			w.Header().Set("x-amz-bucket-region", "eu-north-1")
			return !strings.Contains(r.Header.Get("Authorization"), "/eu-north-1/") && s3.Refuse(w, r, status, code, "")
		})
		f.config.Region = "us-west-2"
		f.refuses(fault.Precondition, "is in eu-north-1")
	}
	f.config.Region = "eu-north-1"
	f.works()
}

// The other services lack some of the newer checksums, and the chunked encoding that carries them.
func wantsAChecksum(_ *testing.T, f *fronted) {
	newer := regexp.MustCompile(`(?i)x-amz-(sdk-)?checksum|x-amz-trailer|streaming-`)
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return (r.Method == http.MethodPut && r.Header.Get("Content-MD5") == "" || newer.MatchString(fmt.Sprint(r.Header))) &&
			s3.Refuse(w, r, http.StatusForbidden, "InvalidRequest", "")
	})
	f.works()
}

// refusesPacks answers with status 403. That must neither pass for damage nor leave any.
func refusesPacks(method, code, message string, kind fault.Kind, words string) func(*testing.T, *fronted) {
	return func(_ *testing.T, f *fronted) {
		f.reopen()
		f.backUp('c', chunks(3))
		f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
			return r.Method == method && path.Base(r.URL.Path)[0] == 'q' && s3.Refuse(w, r, http.StatusForbidden, code, message)
		})
		f.wantError(f.store(idOf('d'), "", small, chunks(4).send), kind, words)
		f.Meddle(func(http.ResponseWriter, *http.Request) bool { return false })
		f.want(idOf('c'), chunks(3))
	}
}

// isBusyAtFirst refuses the first write of each object, and four of the first pack's.
func isBusyAtFirst(status int, code string) func(*testing.T, *fronted) {
	return func(_ *testing.T, f *fronted) {
		var tried sync.Map
		var packs atomic.Int64
		f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
			_, again := tried.LoadOrStore(r.Method+r.URL.Path, true)
			return r.Method == http.MethodPut && (path.Base(r.URL.Path)[0] == 'p' && packs.Add(1) <= 4 || !again) &&
				s3.Refuse(w, r, status, code, "")
		})
		f.reopen()
		f.backUp('a', chunks(1))
		f.want(idOf('a'), chunks(1))
	}
}

func refusesKeysAsUnauthorized(_ *testing.T, f *fronted) {
	f.config.Region = "auto"
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return s3.Refuse(w, r, http.StatusUnauthorized, "Unauthorized", "")
	})
	f.refuses(fault.Denied, "refused the keys")
}
