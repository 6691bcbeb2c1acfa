package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/drain"
)

func drainCommand() *cobra.Command {
	run := drain.Command{Stdout: os.Stdout, Stderr: os.Stderr, Terminal: onTerminal()}
	cmd := &cobra.Command{
		Use:   "drain NODE",
		Short: "Move every local volume off a living node",
		Long: `Cordon a node, and move its local volumes to other nodes, a pod at a time. Each pod is evicted once most of
its data is copied, and the next waits until the replacement is ready. The old volumes are kept.

By default nothing is changed, and the plan is printed. A drain can be interrupted, and run again.`,
		Example: `  kubectl hawser drain node1          # print the plan
  kubectl hawser drain node1 --apply  # move the volumes, or go on
  kubectl hawser drain node1 --abort  # leave the rest where they are`,
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.BoolVar(&run.Apply, "apply", false, "drain the node, or go on")
	flags.BoolVar(&run.Abort, "abort", false, "give up the drain that is under way, and undo its cordon")
	flags.BoolVar(&run.OverrideBudget, "override-budget", false,
		"ignore PodDisruptionBudgets, and replicas that are down already")
	flags.StringVar(&run.ToNode, "to-node", "", "the `node` for every volume (default: one is chosen for each pod)")
	flags.StringVar(&run.Class, "to-class", "", "the `class` of every new volume (default: the old one's)")
	flags.BoolVar(&run.AllowPlaintext, "allow-plaintext", false, "move encrypted volumes to a class that is not")
	emptyDirFlag(cmd, &run.DeleteEmptyDirs)
	copyFlags(cmd, &run.Pods)
	cmd.MarkFlagsMutuallyExclusive("apply", "abort")
	runOnCluster(cmd, false, func(c cluster, args []string) error {
		run.API, run.Ask, run.Node = c.api, c.exec.Ask, args[0]
		return run.Run(untilSignal(cmd))
	})
	return cmd
}
