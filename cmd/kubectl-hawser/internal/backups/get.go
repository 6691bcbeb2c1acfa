package backups

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/extract"
)

// GetRequest asks for a backup's files.
type GetRequest struct {
	// Backup is an id, a VolumeSnapshot, or pvc/NAME for that claim's newest backup.
	Backup string
	// Path is within the volume. It is fetched if To is set, and otherwise listed.
	Path, To  string
	Recursive bool
	// Inherit allows a backup of an earlier namespace of the name, which may have been another tenant's.
	Inherit bool
	// Class is that of the temporary claim, and Image that of its pod. Both have defaults.
	Class, Image string
	Progress     io.Writer
}

// Get lists or fetches files. It restores the backup to a temporary claim, which a pod in the backup's namespace reads.
func (c Client) Get(ctx context.Context, request GetRequest) error {
	if err := c.get(ctx, request); err != nil { // it may quote the pod, a file's name or an event
		return errors.New(extract.Printable(err.Error()))
	}
	return nil
}

func (c Client) get(ctx context.Context, request GetRequest) (err error) {
	request.Path = extract.Clean(request.Path)
	if request.To != "" {
		request.To = filepath.Clean(request.To)
		if info, err := os.Stat(request.To); err == nil && info.IsDir() && request.Path != "." {
			request.To = filepath.Join(request.To, path.Base(request.Path))
		}
		if err := extract.CheckFree(request.To); err != nil {
			return fmt.Errorf("--to: %w", err)
		}
	}
	r := &reader{Client: c, GetRequest: request, log: progressLog{out: request.Progress}}
	if r.backup, r.Namespace, err = r.findBackup(ctx, request.Backup); err != nil {
		return err
	} else if err := r.plan(ctx); err != nil {
		return err
	} else if r.raw && (r.To == "" || r.Path != ".") {
		return fmt.Errorf("the backup is of a raw block volume of %s, which has no files that Hawser knows of; "+
			"to fetch all of it as a disk image, give --to FILE and no path", sizeOf(r.backup))
	}
	defer r.cleanUp(ctx)
	ctx, endLease := context.WithCancel(ctx)
	defer endLease()
	if err = r.start(ctx); err == nil && r.To == "" {
		err = r.stream(ctx, func(in io.Reader) error { return extract.CopyListing(r.Out, in) },
			"list", fmt.Sprint("--recursive=", r.Recursive), "--", volumePath, r.Path)
	} else if err == nil {
		err = r.fetch(ctx)
	}
	if err != nil && ctx.Err() != nil {
		return errors.New("interrupted; nothing was fetched")
	}
	return err
}

// findBackup also returns the only namespace in which the backup may be mounted: the one in which it was made, or
// one into which an administrator has imported it.
func (r *reader) findBackup(ctx context.Context, name string) (b backup.Backup, namespace string, err error) {
	c := r.Client
	if kind, claim, _ := strings.Cut(name, "/"); claim != "" && (kind == "pvc" || kind == "persistentvolumeclaim") {
		all, err := c.List(ctx, "", Filter{Namespace: c.Namespace, Claim: claim})
		all = slices.DeleteFunc(all, func(b backup.Backup) bool { return b.Damage != "" || b.Claim != claim })
		if err != nil || len(all) == 0 { // a target that cannot be read may have a newer one
			return b, "", cmp.Or(err, fmt.Errorf("the claim %s/%.253s has no whole backup; "+
				"kubectl hawser backup list shows what there is", c.Namespace, claim))
		}
		return slices.MaxFunc(all, func(a, b backup.Backup) int { return a.Created.Compare(b.Created) }), c.Namespace, nil
	}
	id, content, err := c.resolve(ctx, name)
	if err != nil {
		return b, "", fmt.Errorf("%w; give a backup's id, its VolumeSnapshot, or pvc/NAME for a claim's newest", err)
	} else if content != nil && !content.Ready() {
		return b, "", fmt.Errorf("the VolumeSnapshot %s is not ready yet", name)
	}
	s, err := c.server("", id.Target)
	if err != nil {
		return b, "", err
	}
	listed, err := c.read(ctx, s, id.String())
	if err != nil || len(listed) == 0 || listed[0].Volume == "" {
		return b, "", cmp.Or(err, errors.New("there is no such backup; kubectl hawser backup list shows the ids"))
	}
	backup.NameClaims(listed, nil)
	if b = listed[0]; content != nil {
		r.Inherit = true // the namespace can restore its own VolumeSnapshot anyway
		return b, c.Namespace, nil
	} else if b.Origin() == "" {
		return b, "", errors.New("the backup does not say which namespace it came from; " +
			"import it with --to-namespace, and name that VolumeSnapshot")
	}
	return b, b.Origin(), nil
}

func (r *reader) fetch(ctx context.Context) error {
	var bytes int64
	shown := time.Now()
	receiver := &extract.Receiver{
		Skipped: func(why string) { r.log.say("files", "Left out %s", why) },
		OnData: func(more int64) {
			if bytes += more; time.Since(shown) >= progressEvery {
				shown = time.Now()
				r.log.say("files", "Fetched %s so far", bounded.Size(bytes))
			}
		},
	}
	args := []string{"send", "--", volumePath, r.Path}
	if r.raw {
		args = []string{"send-device", volumePath}
	}
	if err := r.stream(ctx, func(in io.Reader) error { return receiver.Receive(in, r.To) }, args...); err != nil {
		return fmt.Errorf("nothing was fetched: %w", err)
	}
	_, err := fmt.Fprintf(r.Out, "Fetched %s (files: %d) to %s\n",
		bounded.Size(bytes), receiver.Files, extract.Printable(r.To))
	return err
}

// stream runs `hawser files` in the pod, and gives its output to take. The output ends in the command's error, if any.
func (r *reader) stream(ctx context.Context, take func(io.Reader) error, args ...string) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	in, out := io.Pipe()
	defer in.Close()
	go func() {
		out.CloseWithError(r.Exec(ctx, r.pod, nil, out, append([]string{"hawser", "files"}, args...)...))
	}()
	return take(in)
}
