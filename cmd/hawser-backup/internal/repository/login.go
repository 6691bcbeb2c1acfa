package repository

import (
	"cmp"
	"encoding/xml"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

const accessKey, secretKey, sessionToken = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"

// exchangeLimit is less than firstTimeout, so that a silent STS endpoint is not taken for a silent S3 server.
const exchangeLimit = 10 * time.Second

// login returns the target's one source of credentials: its web identity, or else its Secret.
func (t *Target) login(transport http.RoundTripper) (*credentials.Credentials, error) {
	if t.WebIdentity.Endpoint != "" {
		client := &http.Client{
			Transport: transport, Timeout: exchangeLimit,
			// The token goes to no endpoint but the one that the config names.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		}
		fetch := func() (credentials.Value, error) { return exchange(client, t.WebIdentity) }
		return credentials.New(&renewing{fetch: fetch}), nil
	}
	keys, err := keysIn(t.secrets)
	// The Secret is read for each request, since an upload can outlast a session token.
	return credentials.New(&renewing{fetch: func() (credentials.Value, error) {
		secrets, unreadable := secretdir.Read(t.SecretDir)
		if latest, err := keysIn(secrets); err == nil && unreadable == nil { // or else kubelet is replacing it
			keys = latest
		}
		return keys, nil
	}}), err
}

func keysIn(secrets map[string]string) (credentials.Value, error) {
	value := func(key string) string { return strings.TrimSpace(secrets[key]) }
	return credentials.Value{
		AccessKeyID: value(accessKey), SecretAccessKey: value(secretKey), SessionToken: value(sessionToken),
		SignerType: credentials.SignatureV4,
	}, cmp.Or(needKey(secrets, accessKey), needKey(secrets, secretKey))
}

// renewing fetches credentials again when half of their remaining time has passed. While that fails, it goes on
// with those that it has, until they expire.
type renewing struct {
	fetch   func() (credentials.Value, error)
	keys    credentials.Value
	renewAt time.Time
}

func (r *renewing) IsExpired() bool { return !time.Now().Before(r.renewAt) }

func (r *renewing) Retrieve() (credentials.Value, error) { return r.RetrieveWithCredContext(nil) }

func (r *renewing) RetrieveWithCredContext(*credentials.CredContext) (credentials.Value, error) {
	if keys, err := r.fetch(); err == nil {
		r.keys = keys
	} else if !time.Now().Before(r.keys.Expiration) {
		return keys, err
	}
	r.renewAt = time.Now().Add(time.Until(r.keys.Expiration) / 2)
	return r.keys, nil
}

// stsAnswer names no XML namespace, unlike the S3 client's type, because Ceph may send none.
type stsAnswer struct {
	Keys struct {
		AccessKeyID                   string `xml:"AccessKeyId"`
		SecretAccessKey, SessionToken string
		Expiration                    time.Time
	} `xml:"AssumeRoleWithWebIdentityResult>Credentials"`
	// AWS wraps an error in an ErrorResponse, and Ceph does not.
	stsError
	Wrapped stsError `xml:"Error"`
}

type stsError struct{ Code, Message string }

// exchange calls AssumeRoleWithWebIdentity. It reads the token each time, since kubelet replaces that too.
func exchange(client *http.Client, identity backup.WebIdentity) (none credentials.Value, _ error) {
	file, err := bounded.ReadFile(identity.TokenFile, 1)
	if err != nil {
		return none, fault.Precondition.Errorf("webIdentity.tokenFile cannot be read; project a token there: %w", err)
	}
	token := strings.TrimSpace(string(file))
	if token == "" {
		return none, fault.Precondition.Errorf("%s is empty; project a token there", identity.TokenFile)
	}
	form := url.Values{"Action": {"AssumeRoleWithWebIdentity"}, "Version": {"2011-06-15"}, "WebIdentityToken": {token}}
	if identity.Role != "" {
		form["RoleArn"], form["RoleSessionName"] = []string{identity.Role}, []string{"hawser"}
	}
	response, err := client.PostForm(identity.Endpoint, form)
	if err != nil {
		return none, fault.Unavailable.Errorf("webIdentity.endpoint: %w", err)
	}
	defer response.Body.Close()
	body, err := bounded.Read(response.Body, 1)
	if err != nil {
		return none, fault.Unavailable.Errorf("reading the answer of %s: %w", identity.Endpoint, err)
	}
	var answer stsAnswer
	if keys := &answer.Keys; xml.Unmarshal(body, &answer) == nil && keys.AccessKeyID != "" {
		return credentials.Value{
			AccessKeyID: keys.AccessKeyID, SecretAccessKey: keys.SecretAccessKey, SessionToken: keys.SessionToken,
			Expiration: keys.Expiration, SignerType: credentials.SignatureV4,
		}, nil
	}
	refusal := cmp.Or(answer.Wrapped, answer.stsError)
	said := strings.Join(strings.Fields(response.Status+" "+refusal.Code+" "+refusal.Message), " ")
	said = bounded.Text(strings.ReplaceAll(said, token, "(the token)"))
	if response.StatusCode >= http.StatusInternalServerError || response.StatusCode == http.StatusTooManyRequests ||
		refusal.Code == "Throttling" || refusal.Code == "IDPCommunicationError" { // AWS gives these two as 400
		return none, fault.Unavailable.Errorf("%s gave no credentials: %s", identity.Endpoint, said)
	}
	return none, fault.Denied.Errorf("%s gave no credentials for the token; check that it is an STS endpoint, and "+
		"that the role trusts the token's issuer, audience and service account: %s", identity.Endpoint, said)
}
