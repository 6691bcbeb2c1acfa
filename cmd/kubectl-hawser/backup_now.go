package main

import (
	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/backups"
)

func backupNowCommand() *cobra.Command {
	var request backups.NowRequest
	cmd := &cobra.Command{
		Use:   "now CLAIM | KIND/NAME",
		Short: "Back up a claim or a workload, and wait until the backups are ready",
		Long: `Back up a claim with its pod's other claims, or all the claims of a workload. The claims of one pod are
backed up at one instant. No schedule prunes these backups: they stay until backup delete names them.`,
		Example: `  kubectl hawser backup now -n shop data-db-0
  kubectl hawser backup now -n shop statefulset/db --target offsite`,
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().StringVar(&request.Target, "target", "", "the `name` of the target, if the chart has several")
	cmd.Flags().BoolVar(&request.Alone, "alone", false, "back up only this claim, without its pod's others")
	runWithClient(cmd, true, func(client backups.Client, args []string) error {
		request.What, request.Progress = args[0], cmd.ErrOrStderr()
		return client.Now(untilSignal(cmd), request)
	})
	return cmd
}
