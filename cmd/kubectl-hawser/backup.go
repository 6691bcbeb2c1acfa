package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/backups"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
)

func backupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "backup",
		Short: "Make, list, read, import, verify and delete backups",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() }, // or a mistyped verb would succeed
	}
	cmd.AddCommand(backupNowCommand(), backupGetCommand())
	cmd.AddCommand(backupListCommand(), backupImportCommand(), backupVerifyCommand(), backupDeleteCommand())
	cmd.AddCommand(backupConfirmCommand())
	return cmd
}

// runWithClient is runOnCluster for work that needs the installed release.
func runWithClient(cmd *cobra.Command, namespaced bool, work func(backups.Client, []string) error) {
	runOnCluster(cmd, namespaced, func(c cluster, args []string) (err error) {
		client := backups.Client{API: c.api, Exec: c.exec, Namespace: c.namespace, Out: cmd.OutOrStdout()}
		if client.Installed, err = release.Find(cmd.Context(), c.api); err != nil {
			return err
		}
		return work(client, args)
	})
}

func filterFlags(cmd *cobra.Command) *backups.Filter {
	var filter backups.Filter
	flags := cmd.Flags()
	flags.StringVar(&filter.Target, "target", "", "read only the target of this `name`")
	flags.StringVarP(&filter.Namespace, "namespace", "n", "", "only backups that were made in this `namespace`")
	flags.StringVar(&filter.Claim, "claim", "", "only backups of the claim of this `name`")
	flags.BoolVar(&filter.Latest, "latest", false,
		"only each claim's newest whole set, with all its members, or else its newest backup that is not damaged")
	flags.BoolVar(&filter.Mixed, "mixed", false, "take each claim by itself, even if the backups are of different instants")
	return &filter
}

func backupListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "list", Short: "Show what the targets hold, whichever cluster made it", Args: cobra.NoArgs,
	}
	filter, output := filterFlags(cmd), outputFlag(cmd)
	runWithClient(cmd, false, func(client backups.Client, _ []string) error {
		client.Out = cmd.ErrOrStderr() // so that what --latest skips stays out of the list
		list, err := client.List(cmd.Context(), "", *filter)
		if list == nil {
			return err
		}
		return errors.Join(output.write(cmd.OutOrStdout(), list), err)
	})
	return cmd
}

func backupImportCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "import --for-class CLASS [ID]...",
		Short: "Make VolumeSnapshots of backups, to restore claims from",
		Long: `Make a VolumeSnapshot of each backup that is named, or else of all that the flags choose.
Deleting these VolumeSnapshots never deletes the backups. It is safe to import a backup twice.
Claims that were backed up as a set are imported from one instant, unless you give --mixed.`,
		Example: `  kubectl hawser backup import --for-class hawser-local --latest
  kubectl hawser backup import --for-class hawser-ceph -n shop --claim data-db-0 --to-namespace drill`,
	}
	filter := filterFlags(cmd)
	class := cmd.Flags().String("for-class", "", "the `StorageClass` that the restored claims will have")
	namespace := cmd.Flags().String("to-namespace", "", "make them in this `namespace` (default: each backup's own)")
	cobra.CheckErr(cmd.MarkFlagRequired("for-class"))
	runWithClient(cmd, false, func(client backups.Client, ids []string) error {
		filter.IDs = ids
		return client.Import(cmd.Context(), *filter, *class, *namespace)
	})
	return cmd
}

func backupVerifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify ID | VOLUMESNAPSHOT",
		Short: "Read all of a backup back, and fail if any of it is damaged",
		Args:  cobra.ExactArgs(1),
	}
	runWithClient(cmd, true, func(client backups.Client, args []string) error {
		return client.Verify(cmd.Context(), args[0])
	})
	return cmd
}

func backupDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "delete (ID | VOLUMESNAPSHOT)...",
		Short: "Delete backups from their targets, for good",
		Long: `Delete each backup that is named from its target, with its VolumeSnapshot and its content if it has them.
Deleting only a VolumeSnapshot, or its namespace, leaves the backup in the target.`,
		Args: cobra.MinimumNArgs(1),
	}
	breakSet := cmd.Flags().Bool("break-set", false, "delete even a part of a set that is one instant")
	runWithClient(cmd, true, func(client backups.Client, args []string) error {
		return client.Delete(cmd.Context(), args, *breakSet)
	})
	return cmd
}
