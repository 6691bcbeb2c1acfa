package s3

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7/pkg/signer"
)

// The names under which a Front answers, which no DNS has, and what its STS wants.
const (
	Host    = "s3.test"
	STSHost = "sts.test"
	Role    = "arn:aws:iam::123456789012:role/hawser"
)

// A Meddler answers a request in the server's place, or returns false.
type Meddler func(http.ResponseWriter, *http.Request) bool

// Refuse answers with an S3 error, and returns true.
func Refuse(w http.ResponseWriter, r *http.Request, status int, code, message string) bool {
	_, _ = io.Copy(io.Discard, r.Body)
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, "<Error><Code>%s</Code><Message>%s</Message></Error>", code, message)
	return true
}

// Front stands before a Server, as a web server and as an HTTP proxy. It adds what the large services have:
// a bucket in the host name, temporary keys, and an STS. It checks keys by their id and token, and signs anew.
type Front struct {
	*httptest.Server
	// Pass sends a request on to the Server.
	Pass http.Handler
	// Lifetime is what the STS says of its keys. Exchanges counts them.
	Lifetime  time.Duration
	Exchanges atomic.Int64

	t        testing.TB
	meddler  atomic.Pointer[Meddler]
	identity atomic.Value
	// sessions has the token of each temporary key that has not expired.
	sessions sync.Map
}

// Front starts a Front that lasts until the test ends.
func (s Server) Front(t testing.TB) *Front {
	f := &Front{t: t, Lifetime: time.Hour, Pass: &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		if r.In.Host == Bucket+"."+Host {
			r.Out.URL.Path = "/" + Bucket + r.In.URL.Path
		}
		r.Out.URL.Scheme, r.Out.URL.Host, r.Out.Host = "http", s.Address, s.Address
		r.Out.Header.Del("X-Amz-Security-Token")
		r.Out = signer.SignV4(*r.Out, AccessKey, SecretKey, "", "us-east-1")
	}}}
	f.Server = httptest.NewServer(f)
	t.Cleanup(f.Close)
	return f
}

// Meddle puts a Meddler before all else.
func (f *Front) Meddle(m Meddler) { f.meddler.Store(&m) }

// Trust has the STS take this token, and no other.
func (f *Front) Trust(token string) { f.identity.Store(token) }

// Issue returns temporary keys as a Secret holds them.
func (f *Front) Issue() map[string]string {
	id, token := "ASIA"+rand.Text(), "canary-"+rand.Text()
	f.sessions.Store(id, token)
	return map[string]string{"AWS_ACCESS_KEY_ID": id, "AWS_SECRET_ACCESS_KEY": "canary-key", "AWS_SESSION_TOKEN": token}
}

// Expire ends all temporary keys.
func (f *Front) Expire() { f.sessions.Clear() }

func (f *Front) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if meddle := f.meddler.Load(); meddle != nil && (*meddle)(w, r) {
		return
	}
	_, credential, _ := strings.Cut(r.Header.Get("Authorization"), "Credential=")
	id, _, _ := strings.Cut(credential, "/")
	token, alive := f.sessions.Load(id)
	switch sent := r.Header.Get("X-Amz-Security-Token"); {
	case r.Host == STSHost:
		f.exchange(w, r)
	case r.Host != Host && r.Host != Bucket+"."+Host:
		f.t.Errorf("a request went to %s", r.Host)
		w.WriteHeader(http.StatusBadGateway)
	case id == AccessKey && sent == "", alive && sent == token:
		f.Pass.ServeHTTP(w, r)
	case sent != "":
		Refuse(w, r, http.StatusBadRequest, "ExpiredToken", "The provided token has expired.")
	default:
		Refuse(w, r, http.StatusForbidden, "InvalidAccessKeyId", "No such key.")
	}
}

func (f *Front) exchange(w http.ResponseWriter, r *http.Request) {
	const namespace = `xmlns="https://sts.amazonaws.com/doc/2011-06-15/"`
	token := r.PostFormValue("WebIdentityToken")
	if token != f.identity.Load() || r.PostFormValue("RoleArn") != Role || r.PostFormValue("RoleSessionName") == "" ||
		r.PostFormValue("Action") != "AssumeRoleWithWebIdentity" {
		w.WriteHeader(http.StatusBadRequest)
		_, _ = fmt.Fprintf(w, `<ErrorResponse %s><Error><Code>InvalidIdentityToken</Code><Message>%s is unknown</Message>
			</Error></ErrorResponse>`, namespace, token)
		return
	}
	f.Exchanges.Add(1)
	keys := f.Issue()
	_, _ = fmt.Fprintf(w, `<AssumeRoleWithWebIdentityResponse %s><AssumeRoleWithWebIdentityResult><Credentials>
		<AccessKeyId>%s</AccessKeyId><SecretAccessKey>%s</SecretAccessKey><SessionToken>%s</SessionToken>
		<Expiration>%s</Expiration></Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>`,
		namespace, keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"], keys["AWS_SESSION_TOKEN"],
		time.Now().Add(f.Lifetime).UTC().Format(time.RFC3339))
}
