package repository

import (
	"context"
	"crypto/md5"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// checkWritable fails if the target would refuse a backup's writes. It leaves nothing there.
func (t *Target) checkWritable(ctx context.Context) (err error) {
	switch {
	case t.ReadOnly:
		return nil
	case t.Path != "":
		err = t.mayWritePath()
	default:
		err = t.mayWriteBucket(ctx)
	}
	if fault.Of(err) == fault.Denied {
		return fmt.Errorf("no backup can be written; if this cluster only restores, give the target readOnly: true: %w", err)
	}
	return err
}

func (t *Target) mayWritePath() error {
	err := unix.Access(filepath.Join(t.Path, volumesDir), unix.W_OK)
	if errors.Is(err, os.ErrNotExist) {
		err = unix.Access(t.Path, unix.W_OK)
	}
	if errors.Is(err, unix.EROFS) || errors.Is(err, os.ErrPermission) {
		return fault.Denied.Errorf("%s must be mounted and exported so that root can write: %w", t.Path, err)
	}
	return t.explain(err)
}

// mayWriteBucket uploads an object with a wrong checksum. A server checks the keys' permission first, and then discards
// the object. An object that was stored and deleted would leave a version at each check, which Object Lock would keep.
func (t *Target) mayWriteBucket(ctx context.Context) error {
	const data = "probe"
	b, other := bucket{target: t, client: t.server.Core, prefix: t.Prefix + volumesDir + "/"}, md5.Sum(nil)
	err := b.persist(ctx, objectPatience, func() error {
		_, err := b.client.PutObject(ctx, t.Bucket, b.prefix+probe, strings.NewReader(data), int64(len(data)),
			base64.StdEncoding.EncodeToString(other[:]), "", minio.PutObjectOptions{DisableContentSha256: true})
		return err
	})
	if err == nil { // the server has ignored the checksum
		return b.DeleteBlob(ctx, probe)
	} else if fault.Of(err) == fault.Unavailable && refusalOf(err).StatusCode != 0 {
		// Servers differ in how they refuse a wrong checksum, and may limit the rate when all nodes check at once.
		return nil
	}
	return err
}
