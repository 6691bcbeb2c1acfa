package repository

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// server is the one client of an S3 target, whose connections and credentials all of its repositories share.
type server struct {
	*minio.Core
	transport *http.Transport
	keys      *credentials.Credentials
}

// connect makes no request.
func (t *Target) connect() (err error) {
	if t.server.transport, err = minio.DefaultTransport(true); err != nil {
		return err
	}
	transport := t.server.transport
	transport.ResponseHeaderTimeout = 0 // retrying.call decides how long a server may be silent
	transport.MaxIdleConnsPerHost = 64  // a listing reads many repositories at once
	transport.TLSClientConfig = &tls.Config{MinVersion: tls.VersionTLS12, InsecureSkipVerify: t.SkipVerify}
	if authority := t.secrets["ca.crt"]; authority != "" && !t.SkipVerify {
		transport.TLSClientConfig.RootCAs = x509.NewCertPool()
		if !transport.TLSClientConfig.RootCAs.AppendCertsFromPEM([]byte(authority)) {
			return fault.Precondition.Errorf("ca.crt in the Secret holds no certificate; give one as PEM")
		}
	}
	if t.server.keys, err = t.login(transport); err == nil {
		t.server.Core, err = t.newClient(t.Addressing, transport)
	}
	return err
}

func (t *Target) newClient(addressing backup.Addressing, transport http.RoundTripper) (*minio.Core, error) {
	client, err := minio.NewCore(t.Host, &minio.Options{
		Creds: t.server.keys, Secure: !t.PlainHTTP, Region: t.Region, MaxRetries: 1, // bucket.persist retries
		BucketLookup: lookups[addressing], Transport: withinBucket{transport},
	})
	if err != nil {
		return nil, fault.Precondition.Errorf("the endpoint cannot be used: %w", err)
	}
	return client, nil
}

// bucket is a blob.Storage in S3. kopia's own has no choice of addressing, cannot renew its credentials,
// and looks for others in the environment and at a metadata address.
type bucket struct {
	blob.DefaultProviderImplementation
	target *Target
	client *minio.Core
	prefix string
}

func (b bucket) ConnectionInfo() blob.ConnectionInfo { return blob.ConnectionInfo{} }
func (b bucket) DisplayName() string                 { return b.prefix }

// How long persist waits in all. Work begins with a listing, so a server that is down is reported soon.
const objectPatience, listingPatience = 11 * time.Second, time.Second / 2

// persist repeats a request while the server is busy or out of reach. It also repeats a refused request once
// with fresh credentials, since servers disagree on how to say that those have expired, and a HEAD cannot say it.
func (b bucket) persist(ctx context.Context, patience time.Duration, request func() error) error {
	renewed := false
	for wait := 100 * time.Millisecond; ; wait += wait / 2 {
		err := b.target.explain(request())
		if !renewed && mayHaveExpired(err) {
			b.target.server.keys.Expire()
			renewed, err = true, b.target.explain(request())
		}
		if patience -= wait; fault.Of(err) != fault.Unavailable || patience < 0 || b.target.hasty ||
			!poll.Sleep(ctx, wait) {
			return err
		}
	}
}

// read is persist for a request that needs the object to exist.
func (b bucket) read(ctx context.Context, id blob.ID, request func() error) error {
	err := b.persist(ctx, objectPatience, func() error {
		err := request()
		switch refusal := refusalOf(err); {
		case refusal.StatusCode == http.StatusNotFound && refusal.Code != minio.NoSuchBucket:
			return blob.ErrBlobNotFound
		case refusal.StatusCode == http.StatusRequestedRangeNotSatisfiable:
			return blob.ErrInvalidRange
		}
		return err
	})
	if refusalOf(err).Code != minio.AccessDenied {
		return err
	}
	// AWS hides that an object is missing from keys that may not list the whole bucket.
	listed := false
	if b.list(ctx, id, func(found blob.Metadata) { listed = listed || found.BlobID == id }) == nil && !listed {
		return blob.ErrBlobNotFound
	}
	return err
}

func (b bucket) GetBlob(ctx context.Context, id blob.ID, offset, length int64, to blob.OutputBuffer) error {
	var options minio.GetObjectOptions
	if length == 0 { // HTTP has no empty range
		to.Reset()
		_, err := b.GetMetadata(ctx, id)
		return err
	} else if length > 0 && options.SetRange(offset, offset+length-1) != nil {
		return blob.ErrInvalidRange
	}
	return b.read(ctx, id, func() error {
		to.Reset()
		body, _, header, err := b.client.GetObject(ctx, b.target.Bucket, b.prefix+string(id), options)
		if err != nil {
			return err
		}
		defer body.Close()
		if _, err := io.Copy(to, body); err != nil {
			return err
		} else if length > 0 && header.Get("Content-Range") == "" && (offset > 0 || int64(to.Length()) > length) {
			return fault.Precondition.Errorf("%s sent all of an object in place of a part; "+
				"have any proxy pass the header Range on", b.target.Where())
		}
		return blob.EnsureLengthExactly(to.Length(), length)
	})
}

func (b bucket) GetMetadata(ctx context.Context, id blob.ID) (found blob.Metadata, err error) {
	err = b.read(ctx, id, func() error {
		info, err := b.client.StatObject(ctx, b.target.Bucket, b.prefix+string(id), minio.StatObjectOptions{})
		found = blob.Metadata{BlobID: id, Length: info.Size, Timestamp: info.LastModified}
		return err
	})
	return found, err
}

// PutBlob sends one plain request, which every server takes. The signature covers its Content-MD5,
// which a bucket with Object Lock demands.
func (b bucket) PutBlob(ctx context.Context, id blob.ID, data blob.Bytes, _ blob.PutOptions) error {
	return b.persist(ctx, objectPatience, func() error {
		_, err := b.client.Client.PutObject(ctx, b.target.Bucket, b.prefix+string(id), data.Reader(),
			int64(data.Length()), minio.PutObjectOptions{
				ContentType:      "application/x-kopia",
				DisableMultipart: true, SendContentMd5: true, DisableContentSha256: true,
			})
		return err
	})
}

func (b bucket) DeleteBlob(ctx context.Context, id blob.ID) error {
	return b.persist(ctx, objectPatience, func() error {
		err := b.client.RemoveObject(ctx, b.target.Bucket, b.prefix+string(id), minio.RemoveObjectOptions{})
		if refusal := refusalOf(err); refusal.StatusCode == http.StatusOK || refusal.Code == minio.NoSuchKey {
			return nil // the client expects 204
		}
		return err
	})
}

// ListBlobs visits each blob once, though a try may start again and a server may repeat a directory on its next page.
func (b bucket) ListBlobs(ctx context.Context, prefix blob.ID, visit func(blob.Metadata) error) (failure error) {
	seen := map[blob.ID]bool{}
	list := func() error {
		return b.list(ctx, prefix, func(found blob.Metadata) {
			if !seen[found.BlobID] && failure == nil {
				seen[found.BlobID], failure = true, visit(found)
			}
		})
	}
	err := b.persist(ctx, listingPatience, list)
	if other, works := b.otherAddressing(ctx, err); works {
		if err = list(); err != nil { // or else the server has just recovered
			return fault.Precondition.Errorf("%s answers only to the other way of naming a bucket; "+
				"give the target addressing: %s: %w", b.target.Where(), other, err)
		}
	}
	return errors.Join(err, failure)
}

func (b bucket) list(ctx context.Context, prefix blob.ID, visit func(blob.Metadata)) error {
	options := minio.ListObjectsOptions{Prefix: b.prefix + string(prefix)}
	for object := range b.client.ListObjectsIter(ctx, b.target.Bucket, options) {
		if object.Err != nil {
			return object.Err
		} else if id := strings.TrimPrefix(object.Key, b.prefix); id != "" { // a console makes an object for a folder
			visit(blob.Metadata{BlobID: blob.ID(id), Length: object.Size, Timestamp: object.LastModified})
		}
	}
	return ctx.Err() // the client ends a cancelled listing as if it were whole
}
