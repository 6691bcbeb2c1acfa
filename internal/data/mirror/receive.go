package mirror

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/data/tree"
)

const (
	connections = 8
	// workers outnumber connections, since a worker that copies a directory waits for its entries.
	workers = 32
)

// Options describe a pass.
type Options struct {
	// Path is the directory or device to fill, and From the sender's address.
	Path, From string
	TLS        *tls.Config
	// Receipts names the file in Path that holds the ledger. The source must have no file of that name.
	Receipts string
	// Final means that nothing writes to the source. The pass fails if something does, and leaves no receipts.
	Final bool
	// More leaves the sender serving, for another pass.
	More bool
	// Checksum compares the data of every file, whatever its times say.
	Checksum bool
	// Memory is shared by the passes of one process.
	Memory *Memory
	tree.Policy
}

// Receiver makes one pass.
type Receiver struct {
	Options
	done, total, copied atomic.Int64

	volume
	idle   chan *connection
	busy   chan struct{}
	ledger *ledger
	links  *hardLinks
	// fail ends the pass.
	fail context.CancelCauseFunc
	// full means that the volume has no room for receipts, or for anything that the source has dropped.
	full bool
}

// Progress may be called at any time.
func (r *Receiver) Progress() mover.Progress {
	return mover.Progress{Done: r.done.Load(), Total: r.total.Load(), Copied: r.copied.Load()}
}

// Run returns once the volume is durably what the source was. It can be run again after any failure.
func (r *Receiver) Run(ctx context.Context) (err error) {
	if r.volume, err = openVolume(r.Path, os.O_RDWR); err != nil {
		return err
	}
	defer r.Close()
	if r.Checksum {
		r.Memory = nil
	}
	if err = r.attempt(ctx); isFull(err) && !r.device {
		r.full = true
		r.Memory.forget()
		err = r.attempt(ctx)
	}
	if isFull(err) {
		return fmt.Errorf("the new volume is out of space or inodes; use --abort, and then a larger --size: %w", err)
	}
	return err
}

// explain names the entry that an error is about, and adds the cures that only a move has.
func explain(path string, err error) error {
	switch {
	case errors.Is(err, tree.ErrOwnerRefused):
		return fmt.Errorf("%w; on NFS use no_root_squash, or give --allow-owner-loss", err)
	case errors.Is(err, os.ErrPermission):
		err = fmt.Errorf("%w; choose another class, or try --privileged", err)
	}
	return tree.Explain(path, explainMount(err))
}

func isFull(err error) bool { return errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) }

func (r *Receiver) attempt(ctx context.Context) error {
	ctx, r.fail = context.WithCancelCause(ctx)
	defer r.fail(nil)
	r.links = &hardLinks{copies: map[tree.Inode]func() (string, error){}, sources: map[tree.Inode]tree.Inode{}}
	r.idle, r.busy = make(chan *connection, connections), make(chan struct{}, workers)
	for range connections {
		c, err := dial(ctx, r.From, r.TLS)
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = c.conn.Close() })
		r.idle <- c
	}
	if err := r.pass(ctx); err != nil {
		r.fail(err)
	}
	if err := context.Cause(ctx); err != nil || r.More {
		return err
	}
	_, err := r.ask(request{Verb: end})
	return err
}

func (r *Receiver) ask(question request) (reply, error) {
	c := <-r.idle
	defer func() { r.idle <- c }()
	return c.ask(question)
}

func (r *Receiver) pass(ctx context.Context) error {
	start, err := r.ask(request{Verb: begin})
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%w; if that pod is of another release, run the move again to replace it", err)
	} else if err != nil {
		return err
	}
	if err := r.checkFits(ctx, start.Device); err != nil {
		return err
	}
	if !r.device { // now, so that a refusal does not come after the data
		if err := r.SetOwner(r.File, start.Self.Entry); err != nil {
			return explain(".", err)
		}
	}
	if r.ledger, err = openLedger(r.volume, r.Options, start.StableBefore); err != nil {
		return err
	}
	defer r.ledger.close()
	if r.device {
		source := tree.Stat{Entry: tree.Entry{Size: start.Device.Size}, Allocated: start.Device.Size}
		if _, err := r.fill(ctx, r.File, "", source); err != nil {
			return err
		}
		return r.ledger.commit()
	}
	if r.full {
		if err := errors.Join(r.ledger.discard(), r.pruneTree(ctx, "."), r.flush()); err != nil {
			return err
		}
		r.done.Store(0)
	}
	root, err := r.fillDirectory(ctx, ".")
	if err == nil {
		err = r.ledger.commit()
	}
	if err == nil && r.Final {
		err = r.ledger.discard()
	}
	if err != nil {
		return err
	}
	// Where owners are lost, the volume's root may be somebody else's.
	if err := r.apply(r.File, root); err != nil && (!r.AllowOwnerLoss || !errors.Is(err, unix.EPERM)) {
		return explain(".", err)
	}
	return r.flush()
}

// checkFits refuses a source that will not fit, before anything is written.
func (r *Receiver) checkFits(ctx context.Context, device *geometry) error {
	switch {
	case r.device != (device != nil):
		return errors.New("one volume is a block device, and the other is not")
	case r.device:
		return r.checkDevice(*device)
	case r.Final: // a second walk would lengthen the pause
		return nil
	}
	var fs unix.Statfs_t
	source, askErr := r.ask(request{Verb: measure})
	used, scanErr := r.top.Scan(ctx, ".")
	if err := errors.Join(askErr, scanErr, unix.Fstatfs(int(r.Fd()), &fs)); err != nil {
		return err
	}
	// Root may use the blocks that ext4 keeps from other users, but not the few that ext4 keeps for itself.
	free := max(int64(fs.Bavail), int64(fs.Bfree)-min(int64(fs.Blocks)/50, 4096))
	return r.checkRoom(source.Bytes, used.Bytes+free*fs.Frsize)
}

func (r *Receiver) checkRoom(need, room int64) error {
	r.total.Store(need)
	if need > room {
		return fmt.Errorf("the old volume has %d bytes and the new one has room for %d; "+
			"use --abort, and then a larger --size", need, room)
	}
	return nil
}

// checkDevice also refuses a device on which the same bytes would not read the same. A filesystem may need sectors
// as small as those that it was made for, and a partition table needs sectors of the same size.
func (r *Receiver) checkDevice(source geometry) error {
	target, err := r.geometry()
	if err != nil {
		return err
	}
	if from, to := source.SectorSize, target.SectorSize; to > from || to != from && source.Partitioned {
		return fmt.Errorf("the old volume has sectors of %d bytes and the new one of %d; use --abort, and then a "+
			`class whose volumes have the same, such as a local one with sectorSize: "%[1]d"`, from, to)
	}
	return r.checkRoom(source.Size, target.Size)
}

// spawn runs work beside the caller if a worker is free, and otherwise before it returns.
func (r *Receiver) spawn(ctx context.Context, group *sync.WaitGroup, path string, work func() error) {
	run := func() {
		if ctx.Err() != nil {
			return
		}
		if err := work(); errors.Is(err, errGone) && r.Final {
			r.fail(explain(path, errChanging))
		} else if err != nil && !errors.Is(err, errGone) {
			r.fail(explain(path, err))
		}
	}
	select {
	case r.busy <- struct{}{}:
		group.Go(func() {
			defer func() { <-r.busy }()
			run()
		})
	default:
		run()
	}
}

var errChanging = errors.New("the file changed during the final pass; stop what writes to it outside the claim's pods")
