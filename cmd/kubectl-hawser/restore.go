package main

import (
	"context"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/restore"
)

func restoreCommand() *cobra.Command {
	var run restore.Restore
	cmd := &cobra.Command{
		Use:   "restore (CLAIM | KIND/NAME)",
		Short: "Bring an application's claims back from a backup or a snapshot",
		Long: `Fill new volumes from a backup or a snapshot while the pods run, then stop the pods together and make their
claims again on those volumes. The claims of one pod get one instant. The old volumes are kept.

By default nothing is changed, and the plan is printed. A restore can be interrupted, and run again.`,
		Example: `  kubectl hawser restore statefulset/db                               # print the plan
  kubectl hawser restore statefulset/db --at 14:05 --apply            # go back to before a mistake
  kubectl hawser restore statefulset/db --to-namespace drill --apply  # leave the application alone`,
		Args: cobra.ExactArgs(1),
	}
	flags := cmd.Flags()
	flags.StringVar(&run.At, "at", "",
		"the latest `time`, such as 14:05, \"yesterday 23:00 UTC\" or \"90m ago\"; your own zone by default")
	flags.StringVar(&run.From, "from", "", "use only the backup `target` of this name, or only \"snapshots\"")
	flags.StringVar(&run.Class, "to-class", "", "the `class` of the new volumes (default: the old ones')")
	flags.StringVar(&run.ToNamespace, "to-namespace", "", "restore into claims of the same names in this `namespace`")
	flags.StringSliceVar(&run.Keep, "keep", nil, "leave this `claim` as it is; may be repeated")
	flags.BoolVar(&run.Inherit, "inherit", false,
		"take the backups of an earlier claim of the name, as after its namespace or cluster was lost")
	flags.BoolVar(&run.OverrideBudget, "override-budget", false, "stop the pods whatever their PodDisruptionBudgets allow")
	runRestoring(cmd, true, &run.Options, func(ctx context.Context, namespace, argument string) error {
		run.Namespace, run.What = namespace, argument
		return run.Run(ctx)
	})
	return cmd
}

func recoverCommand() *cobra.Command {
	var run restore.Recover
	cmd := &cobra.Command{
		Use:   "recover NODE",
		Short: "Bring back the pods whose local volumes were on a lost node",
		Long: `Give each pod that had local volumes on a lost node new ones from its newest backups, and force it off that
node. What was written after those backups stays on the node, whose volumes are kept.

By default nothing is changed, and the plan is printed. A recovery can be interrupted, and run again.`,
		Example: `  kubectl hawser recover node2          # print each backup's age, and the claims that have none
  kubectl hawser recover node2 --apply`,
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().StringSliceVar(&run.Empty, "empty", nil, "give this `namespace/claim` an empty volume; may be repeated")
	cmd.Flags().StringSliceVar(&run.Keep, "keep", nil,
		"leave this `namespace/claim`, which was not on the node, as it is; may be repeated")
	runRestoring(cmd, false, &run.Options, func(ctx context.Context, _, node string) error {
		run.Node = strings.TrimPrefix(node, "node/")
		return run.Run(ctx)
	})
	return cmd
}

// runRestoring is runOnCluster for the commands that share restore.Options.
func runRestoring(
	cmd *cobra.Command, namespaced bool, options *restore.Options,
	work func(ctx context.Context, namespace, argument string) error,
) {
	flags := cmd.Flags()
	flags.BoolVar(&options.Mixed, "mixed", false, "if there is no backup of one instant, take each claim's newest")
	flags.BoolVar(&options.Apply, "apply", false, "do it, or go on with it")
	flags.BoolVar(&options.Abort, "abort", false, "give up what is under way, and keep the old volumes")
	emptyDirFlag(cmd, &options.DeleteEmptyDirs)
	cmd.MarkFlagsMutuallyExclusive("apply", "abort")
	runOnCluster(cmd, namespaced, func(c cluster, args []string) error {
		options.API, options.Ask = c.api, c.exec.Ask
		options.Progress = (&restore.Progress{API: c.api, Ask: c.exec.Ask}).Of
		options.Stdout, options.Stderr, options.Terminal = os.Stdout, os.Stderr, onTerminal()
		options.Backups, options.FollowUp = c.listBackups, c.followUp()
		return work(untilSignal(cmd), c.namespace, args[0])
	})
}
