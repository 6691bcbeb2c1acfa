package relay

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"time"

	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/base/statefile"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const recordVersion = 1

// record is a scratch volume that this node has begun to connect, in a file named after its handle.
// It is the adapter's backends.Note.
type record struct {
	Version int             `json:"version"`
	Store   string          `json:"store"`
	Note    json.RawMessage `json:"note"`

	file string
}

func (r *record) Save(value any) (err error) {
	if r.Note, err = json.Marshal(value); err != nil {
		return err
	}
	return statefile.Save(r.file, r)
}

func (r *record) Load(value any) error {
	if r.Note == nil {
		return nil
	}
	return json.Unmarshal(r.Note, value)
}

func (w *Worker) file(handle string) string { return filepath.Join(w.dir, handle) }

// disconnect undoes what the scratch volume's record notes, if it has one. It goes on when the controller leaves.
func (w *Worker) disconnect(ctx context.Context, handle string) error {
	spec := operation.Spec{
		Name: "DisconnectScratch", Subject: handle, Limit: operation.ShortLimit, Background: true, Detached: true,
	}
	err := w.runner.Run(ctx, spec, func(ctx context.Context) error {
		r := &record{file: w.file(handle)}
		if err := statefile.Load(r.file, recordVersion, r); errors.Is(err, os.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		store := w.catalog.Named(r.Store)
		if store == nil {
			return fault.Precondition.Errorf("its store %q is not configured; put it back in the config", r.Store)
		}
		secrets := func() (backends.Secrets, error) { return store.Secrets(ctx, nil) }
		err := store.Adapter.Disconnect(ctx, backends.Link{Handle: handle, Note: r, Secrets: secrets})
		if fault.NotFound.Ignore(err) != nil {
			return fault.Unavailable.Errorf("%w", err) // a fault.Busy would mean that a copy uses it
		}
		return statefile.Remove(r.file)
	})
	if err != nil {
		select {
		case w.failed <- struct{}{}:
		default:
		}
	}
	return err
}

// KeepClean disconnects the scratch volumes that the last server left, and those whose disconnection has failed.
// It needs no controller.
func (w *Worker) KeepClean(ctx context.Context) {
	for pause := time.Second; ; pause = min(2*pause, sweepEvery) {
		files, err := statefile.List(w.dir)
		for _, file := range files {
			err = errors.Join(err, fault.Busy.Ignore(w.release(ctx, filepath.Base(file))))
		}
		if err == nil {
			pause = time.Second
		} else if ctx.Err() == nil {
			klog.ErrorS(err, "Could not disconnect a scratch volume yet")
		}
		select {
		case <-ctx.Done():
		case <-w.failed:
		}
		if !poll.Sleep(ctx, pause) {
			return
		}
	}
}
