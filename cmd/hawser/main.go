// Command hawser is the CSI driver, and the tools to check a host and to look at its volumes.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/version"
)

const defaultStateDir = "/var/lib/hawser"

func main() {
	root := &cobra.Command{
		Use:               "hawser",
		Short:             "One CSI driver for iSCSI, Ceph RBD, NFS, ScaleIO, Portworx, Flocker and local disk",
		Version:           version.String(),
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	root.AddCommand(moverCommand(), filesCommand(), askCommand(), recoverCommand())
	root.AddCommand(serveCommand(), checkCommand(), volumesCommand(), &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run:   func(*cobra.Command, []string) { fmt.Println("hawser", version.String()) },
	})

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	err := root.ExecuteContext(ctx)
	klog.Flush()
	if err != nil {
		fmt.Fprintln(os.Stderr, "hawser:", bounded.Text(err.Error()))
		os.Exit(1)
	}
}
