package main

import (
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/backups"
)

func backupGetCommand() *cobra.Command {
	var request backups.GetRequest
	cmd := &cobra.Command{
		Use:   "get (ID | VOLUMESNAPSHOT | pvc/CLAIM) [PATH] [--to DESTINATION]",
		Short: "List a backup's files, or fetch a file or a directory",
		Long: `List PATH in a backup, or with --to fetch it. pvc/CLAIM stands for that claim's newest backup.
Each run restores the whole backup to a temporary claim in the backup's namespace, and removes that afterwards.
Nothing on this machine is overwritten.`,
		Example: `  kubectl hawser backup get -n shop pvc/uploads --recursive        # list every file
  kubectl hawser backup get -n shop pvc/uploads 2026/logo.png --to .
  kubectl hawser backup get -n shop disk-nightly-20260101-0300 --to disk.img   # a raw block volume`,
		Args: cobra.RangeArgs(1, 2),
	}
	flags := cmd.Flags()
	flags.StringVar(&request.To, "to", "", "fetch to this new `path`, or into this directory")
	flags.BoolVarP(&request.Recursive, "recursive", "R", false, "list subdirectories too")
	flags.BoolVar(&request.Inherit, "inherit", false, "allow a backup of an earlier namespace of the same name")
	flags.StringVar(&request.Class, "class", "", "the `StorageClass` of the temporary claim (default: the volume's own)")
	flags.StringVar(&request.Image, "image", "", "the `image` of the pod that reads (default: that of Hawser's pods)")
	runWithClient(cmd, true, func(client backups.Client, args []string) error {
		signal.Ignore(syscall.SIGPIPE) // so that a listing through head still cleans up
		if request.Backup, request.Progress = args[0], cmd.ErrOrStderr(); len(args) > 1 {
			request.Path = args[1]
		}
		return client.Get(untilSignal(cmd), request)
	})
	return cmd
}
