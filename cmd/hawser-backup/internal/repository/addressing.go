package repository

import (
	"bufio"
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/kopia/kopia/repo/blob"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

var lookups = map[backup.Addressing]minio.BucketLookupType{
	backup.AutoAddressing:    minio.BucketLookupAuto,
	backup.PathAddressing:    minio.BucketLookupPath,
	backup.VirtualAddressing: minio.BucketLookupDNS,
}

// otherAddressing follows a listing, and reports whether its failure goes away under the other addressing.
// Servers have no common code for that, and many blame the keys.
func (b bucket) otherAddressing(ctx context.Context, failure error) (other backup.Addressing, works bool) {
	t, endpoint := b.target, b.client.EndpointURL()
	if !mayBeAddressing(failure) || net.ParseIP(endpoint.Hostname()) != nil {
		return "", false
	}
	other, transport := backup.VirtualAddressing, http.RoundTripper(toEndpoint{t.server.transport, t.Bucket})
	if t.Addressing == backup.VirtualAddressing ||
		t.Addressing != backup.PathAddressing && s3utils.IsVirtualHostSupported(*endpoint, t.Bucket) {
		other, transport = backup.PathAddressing, t.server.transport
	}
	var err error
	b.client, err = t.newClient(other, transport)
	return other, err == nil && b.list(ctx, probe, func(blob.Metadata) {}) == nil
}

func mayBeAddressing(err error) bool {
	unknownName, _ := errors.AsType[*net.DNSError](err)
	_, notInCertificate := errors.AsType[x509.HostnameError](err)
	status := refusalOf(err).StatusCode
	return unknownName != nil && unknownName.IsNotFound || notInCertificate || errors.Is(err, errBucketIgnored) ||
		status >= http.StatusMultipleChoices && status <= http.StatusMethodNotAllowed
}

// toEndpoint names the bucket only in the header Host, so that trying it contacts no host but the endpoint.
type toEndpoint struct {
	http.RoundTripper
	bucket string
}

func (e toEndpoint) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Host, request.URL.Host = request.URL.Host, strings.TrimPrefix(request.URL.Host, e.bucket+".")
	return e.RoundTripper.RoundTrip(request)
}

var errBucketIgnored = errors.New("the server ignores the bucket in the host name")

// withinBucket fails a listing whose answer is something else, such as a proxy's page or the server's list of buckets.
// The client would read any of these as an empty bucket.
type withinBucket struct{ http.RoundTripper }

func (w withinBucket) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := w.RoundTripper.RoundTrip(request)
	if err != nil || response.StatusCode != http.StatusOK || !request.URL.Query().Has("list-type") {
		return response, err
	}
	body := bufio.NewReader(response.Body)
	switch start, _ := body.Peek(body.Size()); {
	case bytes.Contains(start, []byte("<ListAllMyBucketsResult")):
		return nil, errors.Join(errBucketIgnored, response.Body.Close())
	case !bytes.Contains(start, []byte("<List")):
		return nil, errors.Join(errors.New("the answer to a listing is not one of S3"), response.Body.Close())
	}
	response.Body = struct {
		io.Reader
		io.Closer
	}{body, response.Body}
	return response, nil
}
