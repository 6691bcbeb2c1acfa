package local

import (
	"context"
	"io"

	"github.com/hawser-csi/hawser/pkg/backends"
)

// changeStep is what changes are rounded out to, so that a backup seldom needs the old data around them.
const changeStep = 1 << 20

func (s store) ExportsChanges(ctx context.Context, volume string) bool {
	return s.SharesBlocks(ctx, volume)
}

func (s store) Export(ctx context.Context, req backends.ExportRequest) error {
	if req.Base == "" {
		return s.Store.Export(ctx, req)
	}
	image, shape, err := s.OpenImage(ctx, req.Handle)
	if err != nil {
		return err
	}
	defer image.Close()
	to, err := req.Begin(backends.Shape{SectorSize: shape.SectorSize})
	if err != nil {
		return err
	}
	var sent int64
	buffer := make([]byte, changeStep)
	return s.findChanges(ctx, backends.ChangesRequest{Ref: req.Ref, Base: req.Base}, func(offset, length int64) error {
		start := max(sent, offset-offset%changeStep)
		sent = min(shape.Size, (offset+length+changeStep-1)/changeStep*changeStep)
		_, err := io.CopyBuffer(io.NewOffsetWriter(to, start), io.NewSectionReader(image, start, sent-start), buffer)
		return err
	})
}
