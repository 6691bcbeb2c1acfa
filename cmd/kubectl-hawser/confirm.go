package main

import (
	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/backups"
)

func backupConfirmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "confirm TARGET",
		Short: "Declare a target to be the right one, so that restoreFrom can start new claims empty",
		Long: `Record in a target that it is the right one. Run this once, in the first cluster that uses the target.
Until then, a claim whose class has restoreFrom waits if it has no backup there, since the bucket or prefix may be mistyped.
A cluster that is being rebuilt never needs this: if its claims wait for it, it is looking in the wrong place.`,
		Args: cobra.ExactArgs(1),
	}
	runWithClient(cmd, false, func(client backups.Client, args []string) error {
		return client.Confirm(cmd.Context(), args[0])
	})
	return cmd
}
