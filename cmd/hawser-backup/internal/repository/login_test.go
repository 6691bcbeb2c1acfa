package repository

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/test/s3"
)

var loginCases = map[string]func(*testing.T, *fronted){
	"ASessionTokenIsReplacedDuringAnUpload": replacesASessionToken,
	"AWebIdentityIsRenewedDuringAnUpload":   renewsAWebIdentity,
	"TheSTSRefuses":                         stsRefuses,
	"CephHasItsOwnSTS":                      cephSTS,
}

// duringAnUpload calls change once a backup has sent a pack, and before it sends its index.
func (f *fronted) duringAnUpload(change func()) {
	var changed atomic.Bool
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPut || path.Base(r.URL.Path)[0] != 'p' || changed.Swap(true) {
			return false
		}
		change()
		f.Pass.ServeHTTP(w, r)
		return true
	})
	f.backUp('a', chunks(1))
	f.want(idOf('a'), chunks(1))
	if !changed.Load() {
		f.t.Error("the backup sent no pack")
	}
}

func replacesASessionToken(_ *testing.T, f *fronted) {
	f.write(f.Issue())
	f.reopen()
	f.duringAnUpload(func() {
		f.Expire()
		f.write(f.Issue())
	})
	f.Expire()
	f.refuses(fault.Denied, "put a fresh AWS_SESSION_TOKEN")
}

func (f *fronted) project(token string) {
	f.config.WebIdentity = backup.WebIdentity{
		Endpoint: "http://" + s3.STSHost, Role: s3.Role, TokenFile: filepath.Join(f.config.SecretDir, "token"),
	}
	f.write(map[string]string{"token": token})
	f.Trust(token)
}

func renewsAWebIdentity(t *testing.T, f *fronted) {
	must(t, os.Remove(filepath.Join(f.config.SecretDir, accessKey)))
	f.project("canary-first")
	f.reopen()
	f.duringAnUpload(func() {
		f.project("canary-second")
		f.Expire()
	})
	if exchanges := f.Exchanges.Load(); exchanges < 2 || exchanges > 4 {
		t.Errorf("the token was exchanged %d times", exchanges)
	}
}

// The Secret's keys would work, and must not be tried.
func stsRefuses(t *testing.T, f *fronted) {
	f.project("canary-token")
	f.Trust("another")
	f.refuses(fault.Denied, "InvalidIdentityToken")
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Host == s3.STSHost {
			http.Redirect(w, r, "http://elsewhere.test", http.StatusTemporaryRedirect)
		}
		return r.Host == s3.STSHost
	})
	f.refuses(fault.Denied, "307")
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return s3.Refuse(w, r, http.StatusBadRequest, "IDPCommunicationError", "")
	})
	f.refuses(fault.Unavailable, "IDPCommunicationError")
	must(t, os.Remove(f.config.WebIdentity.TokenFile))
	f.refuses(fault.Precondition, "tokenFile")
}

// Ceph's STS may name no XML namespace, and its S3 may give no more than AccessDenied for keys that have expired.
func cephSTS(_ *testing.T, f *fronted) {
	f.project("canary-token")
	var issued atomic.Int64
	f.Meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Host != s3.STSHost {
			return issued.Load() < 2 && s3.Refuse(w, r, http.StatusForbidden, "AccessDenied", "")
		}
		issued.Add(1)
		keys := f.Issue()
		_, _ = fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>
			<AccessKeyId>%s</AccessKeyId><Expiration>%s</Expiration><SecretAccessKey>s</SecretAccessKey>
			<SessionToken>%s</SessionToken></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
			keys[accessKey], time.Now().Add(time.Hour).Format(time.RFC3339Nano), keys[sessionToken])
		return true
	})
	f.works()
}

func TestKeysAreRenewedEarlyAndUsedWhileTheSTSIsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fetches, outage := 0, error(nil)
		keys := credentials.New(&renewing{fetch: func() (credentials.Value, error) {
			fetches++
			return credentials.Value{Expiration: time.Now().Add(time.Hour)}, outage
		}})
		// left uses the keys each second, and returns the time that they had left at the end.
		left := func(seconds int) (time.Duration, error) {
			for range seconds {
				time.Sleep(time.Second)
				_, _ = keys.GetWithContext(nil)
			}
			value, err := keys.GetWithContext(nil)
			return time.Until(value.Expiration), err
		}
		if got, err := left(24 * 3600); got < 30*time.Minute || err != nil || fetches != 48 {
			t.Errorf("after a day and %d fetches the keys have %v left, error %v", fetches, got, err)
		}
		outage = errors.New("down")
		if got, err := left(29 * 60); got <= 0 || err != nil || fetches > 60 {
			t.Errorf("in an outage, after %d fetches, the keys have %v left, error %v", fetches, got, err)
		}
		if _, err := left(2 * 60); !errors.Is(err, outage) {
			t.Errorf("keys that have expired gave %v", err)
		}
	})
}
