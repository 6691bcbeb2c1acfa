// Command hawser-backup keeps Hawser's backups in kopia repositories. The driver runs it for each piece of work,
// so that kopia takes memory only then. People run it to list and verify backups.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/hawser-csi/hawser/cmd/hawser-backup/internal/repository"
	"github.com/hawser-csi/hawser/internal/base/version"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// pipeSize lets a whole chunk pass between this program and the driver without either waiting.
const pipeSize = 1 << 20

func main() {
	repository.LimitMemory()
	root := &cobra.Command{
		Use: "hawser-backup", Short: "List and verify Hawser's backups", Version: version.String(), SilenceUsage: true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(listCommand(), verifyCommand(), readBackCommand(), confirmCommand(), &cobra.Command{
		Use: "work REQUEST", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return work(cmd.Context(), args[0]) },
	})
	if root.Execute() != nil {
		os.Exit(1)
	}
}

// work answers the driver. A failure of the work is part of the answer.
func work(ctx context.Context, argument string) error {
	var request backup.Request
	if err := json.Unmarshal([]byte(argument), &request); err != nil {
		return err
	}
	for _, pipe := range []*os.File{os.Stdin, os.Stdout} {
		_, _ = unix.FcntlInt(pipe.Fd(), unix.F_SETPIPE_SZ, pipeSize) // the usual size works too
	}
	target, err := repository.NewTarget(request.Target, request.Dir)
	if request.Verb == backup.Restore {
		_ = transfer.Write(os.Stdout, func(to *transfer.Writer) error {
			if err != nil {
				return err
			}
			return target.Restore(ctx, request.ID, to)
		})
		return nil
	}
	var reply backup.Reply
	if err == nil && request.Verb == backup.List {
		reply, err = target.Survey(ctx)
	} else if err == nil {
		reply.Backups, err = answer(ctx, target, request)
	}
	if err != nil {
		reply.Failure = new(transfer.FailureOf(err))
	}
	return json.NewEncoder(os.Stdout).Encode(reply)
}

func answer(ctx context.Context, target *repository.Target, request backup.Request) ([]backup.Backup, error) {
	switch request.Verb {
	case backup.Prepare:
		return target.Prepare(ctx, request.ID)
	case backup.Find:
		found, err := target.Find(ctx, request.ID)
		return []backup.Backup{found}, err
	case backup.Store:
		return nil, target.Store(ctx, request, os.Stdin)
	case backup.Delete:
		return nil, target.Delete(ctx, request.ID)
	case backup.Reach:
		return nil, target.Reach(ctx)
	case backup.Maintain:
		return nil, target.Maintain(ctx)
	}
	return nil, fmt.Errorf("hawser-backup cannot %q; install the same release as that of hawser", request.Verb)
}
