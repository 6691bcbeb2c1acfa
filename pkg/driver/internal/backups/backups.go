// Package backups runs hawser-backup, a few at a time.
package backups

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/flight"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
	"github.com/hawser-csi/hawser/pkg/driver/config"
	"github.com/hawser-csi/hawser/pkg/driver/internal/catalog"
	"github.com/hawser-csi/hawser/pkg/driver/internal/operation"
)

const (
	program = "hawser-backup"
	// quickLimit is for requests that move no data, of which quickAtOnce run together for each target.
	// It leaves time to read the directories of a large volume. The child gives up a silent server by itself.
	quickLimit  = 30 * time.Minute
	quickAtOnce = 2
)

// Targets are the backup targets of one config.
type Targets struct {
	byName   map[string]backup.Target
	dir      string
	quick    map[string]flight.Slots
	listings map[string]*listings
}

// New checks the targets' keys. The child keeps its own files in dir.
func New(file config.Config, dir string) (*Targets, error) {
	targets, err := file.BackupTargets()
	quick, listed := map[string]flight.Slots{}, map[string]*listings{}
	for name := range targets {
		quick[name] = flight.NewSlots(quickAtOnce, fmt.Sprintf("the backup target %q", name))
		listed[name] = &listings{}
	}
	return &Targets{targets, dir, quick, listed}, err
}

// Names returns the targets' names, sorted.
func (t *Targets) Names() []string { return slices.Sorted(maps.Keys(t.byName)) }

// Check fails unless the target is configured.
func (t *Targets) Check(name string) error {
	if _, ok := t.byName[name]; !ok {
		return fault.Precondition.Errorf("the backup target %q is not configured (configured targets: %s)",
			name, cmp.Or(strings.Join(t.Names(), ", "), "none"))
	}
	return nil
}

// Program returns the path of the child, which lies beside this executable.
func Program() (string, error) {
	self, err := os.Executable()
	path := filepath.Join(filepath.Dir(self), program)
	if _, missing := os.Stat(path); err != nil || missing != nil {
		return "", fault.Precondition.Errorf("backups need %s beside hawser; install both: %w",
			program, cmp.Or(err, missing))
	}
	return path, nil
}

func (t *Targets) run(ctx context.Context, request backup.Request, cmd command.Command) (out []byte, err error) {
	if err := t.Check(request.ID.Target); err != nil {
		return nil, err
	}
	request.Target, request.Dir = t.byName[request.ID.Target], t.dir
	_, _ = catalog.ReadSecret(ctx, request.Target.SecretDir) // only to redact it; the child reports errors
	argument, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	if cmd.Name, err = Program(); err != nil {
		return nil, err
	}
	cmd.Args = []string{"work", string(argument)}
	if out, err = cmd.Run(ctx); err != nil && fault.Of(err) == "" {
		err = fault.Unavailable.Errorf("%w", err)
	}
	return out, err
}

func (t *Targets) ask(ctx context.Context, request backup.Request, cmd command.Command) ([]backup.Backup, error) {
	reply, err := t.replyTo(ctx, request, cmd)
	if err != nil {
		return nil, err
	}
	return reply.Backups, nil
}

func (t *Targets) replyTo(ctx context.Context, request backup.Request, cmd command.Command) (backup.Reply, error) {
	var reply backup.Reply
	out, err := t.run(ctx, request, cmd)
	if err != nil {
		return reply, err
	} else if err := json.Unmarshal(out, &reply); err != nil {
		return reply, fmt.Errorf("reading the reply of %s: %w", program, err)
	} else if reply.Failure != nil {
		return reply, fmt.Errorf("backup target %q: %w", request.ID.Target, reply.Failure.Err())
	}
	return reply, nil
}

func (t *Targets) askQuickly(ctx context.Context, verb backup.Verb, id backup.ID) (found []backup.Backup, err error) {
	if err := t.Check(id.Target); err != nil {
		return nil, err
	}
	err = t.quick[id.Target].Do(ctx, func() (err error) {
		found, err = t.ask(ctx, backup.Request{Verb: verb, ID: id}, command.Command{Limit: quickLimit})
		return err
	})
	return found, err
}

// Prepare readies the target for a backup, and returns the target's backups of the same volume.
func (t *Targets) Prepare(ctx context.Context, id backup.ID) ([]backup.Backup, error) {
	return t.askQuickly(ctx, backup.Prepare, id)
}

// Find returns a backup whose upload has ended.
func (t *Targets) Find(ctx context.Context, id backup.ID) (backup.Backup, error) {
	found, err := t.askQuickly(ctx, backup.Find, id)
	if err != nil {
		return backup.Backup{}, err
	}
	return found[0], nil
}

// Delete removes a backup, if it exists.
func (t *Targets) Delete(ctx context.Context, id backup.ID) error {
	_, err := t.askQuickly(ctx, backup.Delete, id)
	return fault.NotFound.Ignore(err)
}

// Store makes a backup of what send writes, which is changes if there is a base.
func (t *Targets) Store(
	ctx context.Context, id backup.ID, described backup.Backup, base string,
	send func(context.Context, *transfer.Writer) error,
) error {
	input, output, err := os.Pipe()
	if err != nil {
		return err
	}
	sending, stop := context.WithCancel(ctx)
	var sent sync.WaitGroup
	sent.Go(func() {
		defer output.Close()
		// A failure reaches the child in the stream, and comes back in its reply.
		_ = transfer.Write(output, func(to *transfer.Writer) error { return send(sending, to) })
	})
	request := backup.Request{Verb: backup.Store, ID: id, Backup: described, Base: base}
	_, err = t.ask(ctx, request, command.Command{Input: input, Limit: operation.LongLimit})
	stop()
	err = errors.Join(err, input.Close())
	sent.Wait()
	return err
}

// Restore returns a backup's contents as a stream of package transfer.
func (t *Targets) Restore(ctx context.Context, id backup.ID) io.ReadCloser {
	input, output, err := os.Pipe()
	return childStream{input, transfer.Pipe(ctx, func(ctx context.Context, _ io.Writer) error {
		if err != nil {
			return err
		}
		defer output.Close()
		_, err := t.run(ctx, backup.Request{Verb: backup.Restore, ID: id},
			command.Command{Output: output, Limit: operation.LongLimit})
		if err != nil {
			_ = input.Close() // a child that is stuck in the kernel would keep the reader waiting
		}
		return err
	})}
}

// childStream reads a child's output straight from its pipe, and ends with the result of its run.
type childStream struct {
	pipe *os.File
	run  io.ReadCloser
}

func (c childStream) Read(data []byte) (int, error) {
	if n, err := c.pipe.Read(data); err == nil {
		return n, nil
	}
	return c.run.Read(data)
}

func (c childStream) Close() error {
	defer c.pipe.Close()
	return c.run.Close()
}

// Maintain frees the space of deleted backups.
func (t *Targets) Maintain(ctx context.Context, target string) error {
	_, err := t.ask(ctx, backup.Request{
		Verb: backup.Maintain, ID: backup.ID{Target: target},
	}, command.Command{Limit: operation.LongLimit})
	return err
}
