package repository

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strings"
	"syscall"

	"github.com/kopia/kopia/repo/blob"
	"github.com/minio/minio-go/v7"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// The codes by which S3 servers say why they refuse. They give the same cause different statuses.
var (
	overQuota   = []string{"QuotaExceeded", "XMinioAdminBucketQuotaExceeded"}
	wrongKeys   = []string{"InvalidAccessKeyId", "SignatureDoesNotMatch", "Unauthorized"}
	wrongToken  = []string{"ExpiredToken", "InvalidToken", "TokenRefreshRequired"}
	wrongRegion = []string{"PermanentRedirect", "AuthorizationHeaderMalformed", "InvalidRegion", "InvalidRegionName"}
)

func refusalOf(err error) minio.ErrorResponse {
	refusal, _ := errors.AsType[minio.ErrorResponse](err)
	return refusal
}

func mayHaveExpired(err error) bool {
	statuses := []int{http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden}
	return slices.Contains(statuses, refusalOf(err).StatusCode) && fault.Of(err) != fault.NoSpace
}

// explain gives a kind to every failure but those which say that a blob is missing or damaged.
func (t *Target) explain(err error) error {
	refusal := refusalOf(err)
	switch {
	case err == nil, fault.Of(err) != "",
		errors.Is(err, blob.ErrBlobNotFound), errors.Is(err, blob.ErrInvalidRange), errors.Is(err, errUnreadable):
		return err
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT),
		refusal.StatusCode == http.StatusInsufficientStorage, slices.Contains(overQuota, refusal.Code),
		strings.Contains(refusal.Message, "storage cap exceeded"): // Backblaze B2 has no code for its caps
		return fault.NoSpace.Errorf("%s is full; make room there: %w", t.Where(), err)
	}
	return cmp.Or(t.explainSetting(refusal, err), t.explainDenial(refusal, err),
		fault.Unavailable.Errorf("%s: %w", t.Where(), err))
}

func (t *Target) explainSetting(refusal minio.ErrorResponse, err error) error {
	switch {
	case refusal.Code == minio.NoSuchBucket:
		return fault.Precondition.Errorf("%s has no bucket %q; create it: %w", t.Host, t.Bucket, err)
	case refusal.Code == "RequestTimeTooSkewed":
		return fault.Precondition.Errorf("this server's clock and that of %s differ too much; set both right: %w",
			t.Where(), err)
	case slices.Contains(wrongRegion, refusal.Code):
		return fault.Precondition.Errorf("%s is in %s; give the target that region and its endpoint: %w",
			t.Where(), cmp.Or(refusal.Region, "another region"), err)
	case refusal.Code == "InvalidObjectState":
		return fault.Precondition.Errorf("%s has archived an object; restore it, and remove the rule that moves "+
			"objects to that storage class: %w", t.Where(), err)
	case refusal.Code == "ObjectLockedByBucketPolicy":
		return fault.Precondition.Errorf("%s does not let objects be replaced or deleted; remove its bucket lock: %w",
			t.Where(), err)
	case strings.Contains(refusal.Message, "cap exceeded"):
		return fault.Precondition.Errorf("the account of %s has reached a cap; raise it: %w", t.Where(), err)
	}
	return nil
}

func (t *Target) explainDenial(refusal minio.ErrorResponse, err error) error {
	badKeys, badToken := slices.Contains(wrongKeys, refusal.Code), slices.Contains(wrongToken, refusal.Code)
	switch {
	case (badKeys || badToken) && t.WebIdentity.Endpoint != "":
		return fault.Denied.Errorf("%s refused the keys from %s; check that this STS endpoint is the bucket's, "+
			"and that it still answers: %w", t.Where(), t.WebIdentity.Endpoint, err)
	case badToken:
		return fault.Denied.Errorf("%s refused the session token; put a fresh %s in the Secret, with its keys: %w",
			t.Where(), sessionToken, err)
	case badKeys:
		return fault.Denied.Errorf("%s refused the keys; check %s, %s and any %s: %w",
			t.Where(), accessKey, secretKey, sessionToken, err)
	case refusal.StatusCode == http.StatusForbidden:
		return fault.Denied.Errorf("%s denied access; check that the keys have not expired, and that their policy and "+
			"the bucket's let them list, read, write and delete there: %w", t.Where(), err)
	}
	return nil
}
