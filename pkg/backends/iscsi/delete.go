package iscsi

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// probeInitiator is an initiator name that no node has. Delete briefly exports a volume to it; see api.probe.
const probeInitiator = "iqn.2026-01.io.hawser:delete"

// Delete relies on targetd to refuse a volume that is exported.
func (s targetdStore) Delete(ctx context.Context, ref backends.Ref) error {
	a, ours := s.api(ref.Secrets), strings.HasPrefix(ref.Handle, volumePrefix)
	switch _, err := a.volume(ctx, ref.Handle); {
	case ours && errors.Is(err, fault.NotFound):
		return cmp.Or(s.exporting.Do(ctx, func() error { return a.checkGone(ctx, ref.Handle) }), err)
	case err != nil:
		return err
	case !ours && !strings.HasPrefix(ref.Handle, s.ScratchPrefix()):
		return fault.Precondition.Errorf("the volume was not made by Hawser; " +
			"give its PersistentVolume the reclaim policy Retain, and delete it on the server")
	}
	exported := a.destroy(ctx, ref.Handle)
	if !errors.Is(exported, fault.InUse) || !strings.Contains(exported.Error(), "while exported") {
		return exported
	}
	// An interrupted export leaves a LUN that targetd does not list. Ending any export of the volume removes that LUN.
	return s.exporting.Do(ctx, func() error {
		exports, err := a.exports(ctx)
		if err != nil || slices.ContainsFunc(exports, func(e export) bool { return a.toNode(e, ref.Handle) }) {
			return errors.Join(exported, err)
		}
		if err := a.probe(ctx, exports, ref.Handle); err != nil {
			return err
		}
		return a.destroy(ctx, ref.Handle)
	})
}

// checkGone confirms that an unlisted volume does not exist. targetd does not list a volume that has a classic LVM
// snapshot, and only an attempt to export the volume finds it.
func (a api) checkGone(ctx context.Context, name string) error {
	if pool, err := a.poolInfo(ctx); err != nil || !pool.isLVM() {
		return err
	}
	exports, _ := a.exports(ctx) // only to choose a number
	err := a.probe(ctx, exports, name)
	r, refused := errors.AsType[refusal](err)
	switch {
	case err == nil, refused && strings.HasPrefix(r.Message, "RTSLib") && !errors.Is(err, fault.Precondition):
		return fault.Precondition.Errorf("targetd cannot delete the volume while it has a classic LVM snapshot; " +
			"remove that with lvremove")
	case refused && r.Code == codeUnexpected: // LVM did not find it
		return nil
	}
	return err
}

// probe exports the volume, and ends that export. It also ends an export that an interrupted probe has left.
func (a api) probe(ctx context.Context, exports []export, name string) error {
	own := slices.DeleteFunc(slices.Clone(exports), func(e export) bool { return !e.isFor(probeInitiator) })
	for i := range own {
		own[i].UUID = own[i].Name
	}
	number, err := chooseLUN(own, name, probeInitiator, false)
	if err == nil {
		err = a.createExport(ctx, name, probeInitiator, number)
	}
	if err != nil {
		return err
	}
	return fault.NotFound.Ignore(a.destroyExport(ctx, name, probeInitiator))
}
