// Package repository keeps backups in a target, in kopia repositories that each hold one volume.
//
//	volumes/<repository>/              a repository, which stock kopia can open; see place for its name
//	catalog/<repository>               says that it exists
//	catalog/<repository>-<maintainer>  a bid to maintain it
//	keys/<generation>.<random>         a change of the passphrase
//
// It writes kopia's snapshots itself. kopia's uploader obeys files that a pod wrote, trusts sizes and times,
// leaves out what it has no place for, and applies a retention policy at each checkpoint.
package repository

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kopia/kopia/repo/blob"
	"github.com/kopia/kopia/repo/blob/s3"
	"github.com/minio/minio-go/v7"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/secretdir"
	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Target is a backup.Target with its secrets.
type Target struct {
	backup.Target
	dir     string
	secrets map[string]string

	now func() time.Time
	// diskNow stands in for the clock of a path's filesystem in tests, and is otherwise nil.
	diskNow func() time.Time
	// checkpointEvery is how much of an upload must be repeated after a kill.
	checkpointEvery time.Duration
}

const (
	passphraseKey, previousKey = "passphrase", "previousPassphrase"
	accessKey, secretKey       = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
)

// NewTarget reads the target's Secret. dir is for this program's own files.
func NewTarget(target backup.Target, dir string) (*Target, error) {
	secrets, err := secretdir.Read(target.SecretDir)
	if err != nil {
		return nil, fault.Precondition.Errorf("the secretDir cannot be read; mount the Secret there: %w", err)
	}
	needed := []string{passphraseKey}
	if target.Path == "" { // without keys, the SDK would look for credentials elsewhere
		needed = append(needed, accessKey, secretKey)
	}
	for _, key := range needed {
		if strings.TrimSpace(secrets[key]) == "" {
			return nil, fault.Denied.Errorf("the Secret has no %s; add that key", key)
		}
	}
	return &Target{Target: target, dir: dir, secrets: secrets, now: time.Now, checkpointEvery: 10 * time.Minute}, nil
}

func init() { minio.MaxRetry = 1 } // kopia retries, and so does retrying.call

// storage returns the blobs under a directory of the target.
func (t *Target) storage(ctx context.Context, dir string) (*retrying, error) {
	e := &retrying{target: t, failed: func(error) {}}
	return e, e.call(ctx, 0, func(ctx context.Context, _ func()) (err error) {
		if t.Path != "" {
			e.Storage, err = openDirectory(t.Path, dir, t.diskNow)
			return err
		}
		e.Storage, err = s3.New(ctx, &s3.Options{
			Endpoint: t.Host, BucketName: t.Bucket, Prefix: t.Prefix + dir + "/", Region: t.Region,
			DoNotUseTLS: t.PlainHTTP, DoNotVerifyTLS: t.SkipVerify, RootCA: []byte(t.secrets["ca.crt"]),
			AccessKeyID:     strings.TrimSpace(t.secrets[accessKey]),
			SecretAccessKey: strings.TrimSpace(t.secrets[secretKey]),
		}, false)
		return err
	})
}

// The codes by which S3 servers say why they refuse. Ceph's quota gives 403, and MinIO's 400.
var (
	overQuota = []string{"QuotaExceeded", "XMinioAdminBucketQuotaExceeded"}
	wrongKeys = []string{"InvalidAccessKeyId", "SignatureDoesNotMatch"}
)

// explain gives a kind to every failure but those which say that a blob is missing or damaged.
func (t *Target) explain(err error) error {
	refusal, _ := errors.AsType[minio.ErrorResponse](err)
	switch {
	case err == nil, fault.Of(err) != "",
		errors.Is(err, blob.ErrBlobNotFound), errors.Is(err, blob.ErrInvalidRange), errors.Is(err, errUnreadable):
		return err
	case refusal.Code == minio.NoSuchBucket:
		return fault.Precondition.Errorf("%s has no bucket %q; create it", t.Host, t.Bucket)
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT),
		refusal.StatusCode == http.StatusInsufficientStorage, slices.Contains(overQuota, refusal.Code):
		return fault.NoSpace.Errorf("%s is full; make room there: %w", t.Where(), err)
	case refusal.Code == "RequestTimeTooSkewed":
		return fault.Precondition.Errorf("this server's clock and that of %s differ too much; set both right: %w",
			t.Where(), err)
	case errors.Is(err, blob.ErrInvalidCredentials), slices.Contains(wrongKeys, refusal.Code):
		return fault.Denied.Errorf("%s refused the keys; check %s and %s: %w", t.Where(), accessKey, secretKey, err)
	case refusal.StatusCode == http.StatusForbidden:
		return fault.Denied.Errorf("%s denied access; check that the policy of the bucket and of the keys lets them "+
			"list, read, write and delete there: %w", t.Where(), err)
	}
	return fault.Unavailable.Errorf("%s: %w", t.Where(), err)
}
