package main

import (
	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/internal/data/extract"
)

// filesCommand runs in the pod that `kubectl hawser backup get` starts, since the image has no shell, ls or tar.
func filesCommand() *cobra.Command {
	var recursive bool
	list := &cobra.Command{
		Use: "list VOLUME PATH", Short: "List a directory", Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return extract.List(cmd.OutOrStdout(), args[0], args[1], recursive)
		},
	}
	list.Flags().BoolVar(&recursive, "recursive", false, "list its subdirectories too")
	cmd := &cobra.Command{Use: "files", Hidden: true, Short: "Read a restored backup for the kubectl plugin"}
	cmd.AddCommand(list, &cobra.Command{
		Use: "send VOLUME PATH", Short: "Write a file or a directory to standard output", Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			return extract.Send(cmd.OutOrStdout(), args[0], args[1])
		},
	}, &cobra.Command{
		Use: "send-device DEVICE", Short: "Write a device to standard output", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return extract.SendDevice(cmd.OutOrStdout(), args[0]) },
	}, &cobra.Command{
		Use: "idle", Short: "Keep the pod running", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) { <-cmd.Context().Done() },
	})
	return cmd
}
