// Command hawser-operator runs the controllers that act through Kubernetes. They keep the certificates, replace
// stranded controller pods, fail pods over, and run the backup schedules.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/certificates"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/claims"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/failover"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/informer"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/rollcall"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/schedule"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/scrape"
	"github.com/hawser-csi/hawser/cmd/hawser-operator/internal/stranded"
	"github.com/hawser-csi/hawser/internal/base/endpoint"
	"github.com/hawser-csi/hawser/internal/base/version"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// The chart names these ports, and mounts these files. Only tests change them.
var (
	mainAddress, backupsAddress = ":9827", ":9828"
	// configFile is a driver's config, which has the backup targets.
	configFile = "/etc/hawser/config/config.yaml"
	// certificateDir has the controller's certificate.
	certificateDir = "/etc/hawser/secrets/peers"
	// tokenFile has the token that shows the names of claims in the metrics.
	tokenFile = "/etc/hawser/metrics/token"
)

type options struct {
	namespace, schedulesFile string
	certificates, failover   bool
	after                    time.Duration
	maxLag                   time.Duration
	probePort                uint16
	retainingClasses         []string
	budgets                  string
}

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(25) // most of the heap is caches, which the default would let garbage double
	}
	var o options
	cmd := &cobra.Command{
		Use:           "hawser-operator",
		Short:         "Keep Hawser's certificates, move pods off lost nodes, and make and prune backups on schedules",
		Version:       version.String(),
		Args:          cobra.NoArgs,
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE:          func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.namespace, "namespace", "kube-system", "namespace of the driver's pods")
	flags.BoolVar(&o.certificates, "certificates", false, "make and renew the controller's and nodes' certificates")
	flags.BoolVar(&o.failover, "failover", false, "move pods off a lost node, where their stores can fence that node")
	flags.DurationVar(&o.after, "after", 5*time.Second, "how long Kubernetes must have shown a node as unreachable")
	flags.Uint16Var(&o.probePort, "probe-port", 0,
		"do not wait for Kubernetes if a node neither renews its lease nor answers on this `port`")
	flags.DurationVar(&o.maxLag, "max-standby-lag", 0, "promote the standbys that claims ask for, if they lag no more")
	flags.StringVar(&o.schedulesFile, "schedules", "", "manage backups, with the chart's backupSchedules in this `file`")
	flags.StringSliceVar(&o.retainingClasses, "retaining-class", nil,
		"a VolumeSnapshotClass that must say Retain before the pod is ready; may be repeated")
	flags.StringVar(&o.budgets, "verify", "", "read backups back, given each target's verify from the chart as `JSON`")
	var logging flag.FlagSet
	klog.InitFlags(&logging)
	flags.AddGoFlag(logging.Lookup("v"))
	cmd.AddCommand(&cobra.Command{Use: "roll-call NAMESPACE", Hidden: true, Args: cobra.ExactArgs(1), RunE: rollCall})
	cmd.CompletionOptions.DisableDefaultCmd = true

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	err := cmd.ExecuteContext(ctx)
	klog.Flush()
	if err != nil {
		fmt.Fprintln(os.Stderr, "hawser-operator:", err)
		os.Exit(1)
	}
}

func (o options) run(ctx context.Context) error {
	if o.after < 0 {
		return errors.New("--after cannot be negative")
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		return fmt.Errorf("this program runs only in a pod, which Hawser's chart deploys: %w", err)
	}
	client, err := connectDirectly(config)
	if err != nil {
		return err
	}
	pod, err := os.Hostname()
	if err != nil {
		return err
	}
	return o.serve(ctx, client, pod)
}

// serve runs the controllers and serves their metrics, until ctx ends or one of them fails.
func (o options) serve(ctx context.Context, client kube.Client, pod string) error {
	group, ctx := errgroup.WithContext(ctx)
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", scrape.Handler(prometheus.DefaultGatherer, tokenFile))
	group.Go(func() error { return endpoint.Serve(ctx, mainAddress, mux) })
	// These two need no Lease, so they never wait for one that a lost pod holds.
	go stranded.New(ctx, client, o.namespace, prometheus.DefaultRegisterer).Run(ctx)
	if o.certificates {
		go certificates.New(ctx, client, o.namespace, prometheus.DefaultRegisterer).Run(ctx)
	}
	nodes, volumes := informer.Nodes(ctx, client), informer.Volumes(ctx, client)
	prometheus.MustRegister(claims.NewCollector(nodes, volumes))
	if o.failover {
		options := failover.Options{
			After: o.after, ProbePort: int(o.probePort), Namespace: o.namespace,
			MaxLag: o.maxLag, Ask: driverpod.AskOverTLS(certificateDir),
		}
		controller := failover.New(ctx, client, nodes, options, prometheus.DefaultRegisterer)
		go controller.Observe(ctx)
		group.Go(func() error { return lead(ctx, client, o.namespace, failoverLease, pod, controller.Run, func() {}) })
	}
	if o.schedulesFile != "" {
		mux := http.NewServeMux()
		group.Go(func() error { return endpoint.Serve(ctx, backupsAddress, mux) })
		group.Go(func() error { return o.runBackups(ctx, client, nodes, volumes, pod, mux) })
	}
	return group.Wait()
}

// runBackups adds the handlers of the backups' port to mux, and runs the schedules while this pod leads them.
// If the schedules have a mistake, the pod stays unready and leaves them to other pods, and its other work goes on.
func (o options) runBackups(
	ctx context.Context, client kube.Client, nodes *informer.Cache[*corev1.Node],
	volumes *informer.Cache[*corev1.PersistentVolume], pod string, mux *http.ServeMux,
) error {
	schedules, err := readSchedules(o.schedulesFile)
	budgets, budgetsErr := schedule.ParseBudgets(o.budgets)
	registry := prometheus.NewRegistry() // not the default one, which the main port serves
	controller := schedule.New(ctx, client, nodes, volumes, schedule.Options{
		Schedules: schedules, RetainingClasses: o.retainingClasses, Inspect: schedule.InspectWith(configFile),
	}, registry)
	verifier := schedule.NewVerifier(controller, schedule.ReadWith(configFile), budgets, registry)
	mux.HandleFunc("GET /readyz", controller.ServeReadiness)
	mux.Handle("GET /metrics", scrape.Handler(registry, tokenFile))
	if err := errors.Join(err, budgetsErr); err != nil {
		klog.ErrorS(err, "This pod runs no schedules, and will not become ready")
		return nil
	}
	go controller.Protect(ctx)
	run := func(ctx context.Context) {
		go verifier.Run(ctx)
		controller.Run(ctx)
	}
	return lead(ctx, client, o.namespace, backupsLease, pod, run, controller.StandBy)
}

func readSchedules(file string) ([]schedule.Schedule, error) {
	text, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("--schedules: %w", err)
	}
	return schedule.Parse(text)
}

// rollCall is what `helm test` runs.
func rollCall(cmd *cobra.Command, args []string) error {
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	client, err := connectDirectly(config)
	if err != nil {
		return err
	}
	return rollcall.Run(cmd.Context(), cmd.OutOrStdout(), client, args[0], rollcall.Patience)
}

// connectDirectly ignores any proxy. The pod has the drivers' environment so that hawser-backup can reach the targets,
// and a proxy for the targets may have no route to the API server.
func connectDirectly(config *rest.Config) (kube.Client, error) {
	config.Proxy = http.ProxyURL(nil)
	return kube.NewClient(config)
}
