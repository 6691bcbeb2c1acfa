package main

import (
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/move"
)

func moveCommand() *cobra.Command {
	run := move.Command{Stdout: os.Stdout, Stderr: os.Stderr, Terminal: onTerminal()}
	cmd := &cobra.Command{
		Use:   "move CLAIM...",
		Short: "Move a claim's data to another class or node",
		Long: `Copy a claim's data from any driver's volume to a new one, and bind a claim of the same name to that.
Most of it is copied while the claim's pods run. The old volume is kept. Claims that are named together
change their volumes together.

By default nothing is changed, and the plan is printed. A move can be interrupted, and run again.`,
		Example: `  kubectl hawser move data-db-0 --to-class hawser-ceph         # print the plan
  kubectl hawser move data-db-0 --to-node node2 --apply        # move a local volume
  kubectl hawser move data wal --to-node node2 --evict --apply # move both, and restart their pod
  kubectl hawser move data-db-0 --abort                        # give up a move that is under way
  kubectl hawser move data-db-0 --back-to pvc-1234 --apply     # return to the old volume`,
		Args: cobra.MinimumNArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVar(&run.Class, "to-class", "", "the `class` of the new volume (default: the old one's)")
	flags.StringVar(&run.Node, "to-node", "", "the `node` on which to make the new volume")
	flags.StringVar(&run.Size, "size", "", "the `size` of the new volume (default: the old one's)")
	flags.StringVar(&run.Attributes, "attributes-class", "",
		"the VolumeAttributesClass `name` of the new volume, or none (default: the claim's)")
	flags.StringVar(&run.FromNode, "from-node", "", "the `node` that has the data of a hostPath volume")
	flags.StringVar(&run.BackTo, "back-to", "",
		"bind the claims to these comma-separated `volumes`, which were left for them, and copy nothing")
	flags.BoolVar(&run.Evict, "evict", false, "evict the claims' pods, and do not wait for a person to stop them")
	flags.BoolVar(&run.OverrideBudget, "override-budget", false, "with --evict, ignore PodDisruptionBudgets")
	flags.BoolVar(&run.AllowPlaintext, "allow-plaintext", false, "move an encrypted volume to a class that is not")
	flags.BoolVar(&run.AllowOwnerLoss, "allow-owner-loss", false, "move to an export that keeps no file's owner")
	flags.BoolVar(&run.Apply, "apply", false, "make the move, or go on with it")
	flags.BoolVar(&run.Abort, "abort", false, "give up the move that is under way")
	emptyDirFlag(cmd, &run.DeleteEmptyDirs)
	copyFlags(cmd, &run.Pods)
	for _, other := range []string{"to-class", "to-node", "size", "attributes-class", "from-node"} {
		cmd.MarkFlagsMutuallyExclusive("back-to", other)
	}
	runOnCluster(cmd, true, func(c cluster, args []string) error {
		run.API, run.Namespace, run.FollowUp = c.api, c.namespace, c.followUp()
		for _, arg := range args {
			run.Claims = append(run.Claims, strings.TrimPrefix(strings.TrimPrefix(arg, "pvc/"), "persistentvolumeclaim/"))
		}
		return run.Run(untilSignal(cmd))
	})
	return cmd
}

// emptyDirFlag adds the flag that kubectl drain has for the same purpose.
func emptyDirFlag(cmd *cobra.Command, allowed *bool) {
	cmd.Flags().BoolVar(allowed, "delete-emptydir-data", false, "evict pods that have emptyDir volumes, and lose that data")
}

// copyFlags adds the options of the pods that copy.
func copyFlags(cmd *cobra.Command, pods *move.Pods) {
	flags := cmd.Flags()
	flags.BoolVar(&pods.Checksum, "checksum", false, "compare every file's data in the final pass, whatever its times")
	flags.BoolVar(&pods.Privileged, "privileged", false, "copy in privileged pods, for SELinux and trusted.* attributes")
	flags.StringVar(&pods.Image, "image", "", "the `image` of the pods that copy (default: that of Hawser's pods)")
}
