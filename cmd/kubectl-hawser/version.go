package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/version"
)

// versionLimit keeps a cluster that does not answer from holding the command up.
const versionLimit = 20 * time.Second

func versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Show the plugin's version and the cluster's", Args: cobra.NoArgs}
	clientOnly := cmd.Flags().Bool("client", false, "show only the plugin's, and ask no cluster")
	runOnCluster(cmd, false, func(c cluster, _ []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), versionLimit)
		defer cancel()
		installed, err := release.Find(ctx, c.api)
		if err != nil {
			return err
		}
		for _, build := range installed.Builds(ctx, c.exec) {
			fmt.Fprintln(cmd.OutOrStdout(), build)
		}
		return nil
	})
	askCluster := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if fmt.Fprintln(cmd.OutOrStdout(), "plugin:", version.String()); *clientOnly {
			return nil
		} else if err := askCluster(cmd, args); err != nil {
			return fmt.Errorf("the cluster's version is unknown: %w", err)
		}
		return nil
	}
	return cmd
}
