package pathstore

import (
	"context"
	"io"
	"os"
	"slices"
	"sync"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/data/changes"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// followInUse returns nil if no source is in use, or if any cannot be followed.
func (s openStore) followInUse(ctx context.Context, transfers []transfer) *catchUp {
	var sources []source
	for _, t := range transfers {
		sources = append(sources, t.source)
	}
	c, err := s.follow(sources...)
	if err != nil {
		klog.FromContext(ctx).Error(err, "Writes cannot be tracked, so the volume is frozen for the whole copy")
	} else if slices.ContainsFunc(c.images, func(image *imageCopy) bool { return image.log.Attached() }) {
		return c
	}
	c.close()
	return nil
}

// precopy copies images that are in use to files of the store.
func (s openStore) precopy(
	ctx context.Context, handle string, writers backends.Writers, transfers []transfer, c *catchUp,
) error {
	if err := c.rehearse(ctx); err != nil {
		return err
	}
	before, err := s.scan(ctx, transfers)
	if err != nil {
		return err
	}
	if err := s.admitCopy(ctx, handle, transfers, before.Bytes, false); err != nil {
		return err
	}
	watch := s.roomWatch(ctx, handle, before.Bytes)
	for i, image := range c.images {
		to, err := s.top.Open(transfers[i].to, os.O_RDWR|os.O_CREATE|os.O_EXCL)
		if err != nil {
			return err
		}
		defer to.Close() // a copy is synced by its name
		if err := to.Truncate(image.Size); err != nil {
			return err
		}
		bulk, rounds := sparseCopy(to, &changes.WriteBehind{File: to}, watch), sparseCopy(to, to, watch)
		if err := changes.Patch(ctx, image.from, bulk, image.whole()...); err != nil {
			return err
		}
		image.refresh = func(ctx context.Context) error { return image.patch(ctx, rounds) }
	}
	transfers[0].instant, err = c.cut(ctx, writers)
	for i := range transfers {
		if err == nil && kindOf(handle) != volumeKind {
			transfers[i].copyDigest, err = s.digestOf(ctx, transfers[i].to)
		}
	}
	return err
}

// sparseCopy writes a file through out, for any number of goroutines. It asks watch before it fills a hole.
func sparseCopy(file *os.File, out io.WriterAt, watch func(bytes int64) error) changes.Sparse {
	var mu sync.Mutex
	return changes.Sparse{File: file, Write: func(offset int64, data []byte) error {
		mu.Lock()
		defer mu.Unlock()
		end := offset + int64(len(data))
		last := (end - 1) / changes.BlockSize * changes.BlockSize
		if changes.SkipHole(file, offset, end) > offset || last > offset && changes.SkipHole(file, last, end) > last {
			return watched(out, watch)(offset, data)
		}
		return changes.Into(out)(offset, data)
	}}
}
