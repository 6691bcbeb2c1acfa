package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/trim"
)

func trimCommand() *cobra.Command {
	var request trim.Request
	cmd := &cobra.Command{
		Use:   "trim [CLAIM]",
		Short: "Give the space of deleted files back to the stores now",
		Example: `  kubectl hawser trim                      # every mounted filesystem
  kubectl hawser trim --node node1         # those of one node
  kubectl hawser trim -n shop data-db-0    # that of one claim`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().StringVar(&request.Node, "node", "", "trim only on the node of this `name`")
	output := outputFlag(cmd)
	runOnCluster(cmd, true, func(c cluster, args []string) (err error) {
		if len(args) > 0 {
			request.Claim = strings.TrimPrefix(strings.TrimPrefix(args[0], "pvc/"), "persistentvolumeclaim/")
		}
		switch given := cmd.Flags().Changed; {
		case given("node") && (len(args) > 0 || request.Node == ""):
			return errors.New("give either a claim or --node with a node's name")
		case request.Claim == "" && (len(args) > 0 || given("namespace")): // to trim everything would mislead
			return errors.New("name a claim, or leave out --namespace to trim in every namespace")
		}
		request.API, request.Ask, request.Namespace = c.api, c.exec.Ask, c.namespace
		if request.Installed, err = release.Find(cmd.Context(), c.api); err != nil {
			return err
		}
		report, err := request.Run(cmd.Context())
		if report == nil {
			return err
		}
		return errors.Join(output.write(cmd.OutOrStdout(), report), err)
	})
	return cmd
}
