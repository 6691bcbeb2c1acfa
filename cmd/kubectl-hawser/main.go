// Command kubectl-hawser is Hawser's kubectl plugin.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as in kubectl, for kubeconfigs that name this provider
	"k8s.io/client-go/tools/clientcmd"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/migrate"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube"
)

func main() {
	kube.PageSize = 5000
	root := &cobra.Command{
		Use:               "kubectl-hawser",
		Short:             "Work with the Hawser CSI driver",
		Annotations:       map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl hawser"},
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		SilenceUsage:      true,
		SilenceErrors:     true,
	}
	root.AddCommand(migrateCommand(), moveCommand(), drainCommand(), backupCommand(), statusCommand(), orphansCommand())
	root.AddCommand(restoreCommand(), recoverCommand(), trimCommand(), versionCommand())
	if err := root.Execute(); err != nil {
		root.PrintErrln(root.ErrPrefix(), bounded.Text(err.Error()))
		os.Exit(1)
	}
}

func migrateCommand() *cobra.Command {
	run := migrate.Command{Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr}
	cmd := &cobra.Command{
		Use:   "migrate [pv/NAME | storageclass/NAME]...",
		Short: "Convert in-tree PersistentVolumes and StorageClasses to Hawser's",
		Long: `Convert PersistentVolumes and StorageClasses of the in-tree iscsi, rbd, nfs, local, scaleIO,
portworxVolume and flocker plugins to Hawser's. They point at the same storage, and no data moves.

By default nothing is changed: the new objects go to standard output, and a report and the
stores that they need to standard error.`,
		Example: `  kubectl hawser migrate --values-file stores.yaml    # see what converts, and write the stores
  kubectl hawser migrate -f old.yaml > new.yaml       # convert a file, with no cluster
  kubectl hawser migrate --apply pv/db                # swap one volume under its claim
  kubectl hawser migrate --rollback hawser-migration  # undo every swap that was saved there`,
		RunE: func(cmd *cobra.Command, names []string) error {
			run.Names = names
			return run.Run(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&run.Files, "filename", "f", nil,
		"read this YAML or JSON `file`, of at most 32 MiB, and not the cluster; - is standard input")
	flags.StringVar(&run.ValuesFile, "values-file", "", "write the stores to this `file`, as Helm values")
	flags.BoolVar(&run.Apply, "apply", false,
		"swap the objects in the cluster, and finish any swaps that were interrupted")
	flags.StringVar(&run.SaveDir, "save-dir", "hawser-migration",
		"the `directory` in which --apply saves each object first")
	flags.StringArrayVar(&run.Rollback, "rollback", nil,
		"put back the in-tree objects from this saved file or directory `path`")
	flags.DurationVar(&run.Timeout, "timeout", 5*time.Minute, "how long the swap of one object may take")
	for _, other := range []string{"filename", "values-file", "save-dir"} {
		cmd.MarkFlagsMutuallyExclusive("rollback", other)
	}
	// Volumes and classes are in no namespace. To accept that flag and then swap them all would mislead.
	run.Kubeconfig = connectionFlags(cmd, false).ClientConfig
	return cmd
}

func connectionFlags(cmd *cobra.Command, namespaced bool) clientcmd.ClientConfig {
	rules, overrides := clientcmd.NewDefaultClientConfigLoadingRules(), &clientcmd.ConfigOverrides{}
	cmd.Flags().StringVar(&rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "",
		"Path to the kubeconfig file to use")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	if !namespaced {
		names.ContextOverrideFlags.Namespace.LongName = ""
	}
	clientcmd.BindOverrideFlags(overrides, cmd.Flags(), names)
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
}

// cluster is what the connection flags choose.
type cluster struct {
	api       kube.Client
	exec      release.Executor
	namespace string
}

// runOnCluster gives a command the connection flags, and has it run work on the cluster that they choose.
func runOnCluster(cmd *cobra.Command, namespaced bool, work func(c cluster, args []string) error) {
	connection := connectionFlags(cmd, namespaced)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		config, err := connection.ClientConfig()
		if err != nil {
			return err
		}
		namespace, _, err := connection.Namespace()
		if err != nil {
			return err
		}
		api, err := kube.NewClient(config)
		if err != nil {
			return err
		}
		return work(cluster{api, release.Exec(config, api), namespace}, args)
	}
}

// untilSignal returns a context that the first signal ends. A second signal ends the process at once.
func untilSignal(cmd *cobra.Command) context.Context {
	signals := []os.Signal{syscall.SIGTERM, os.Interrupt}
	if !signal.Ignored(syscall.SIGHUP) { // or a drain under nohup would end with its terminal
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(cmd.Context(), signals...)
	context.AfterFunc(ctx, stop)
	return ctx
}

// onTerminal reports whether progress can redraw its line.
func onTerminal() bool { return term.IsTerminal(int(os.Stderr.Fd())) }
