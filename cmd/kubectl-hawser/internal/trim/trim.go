// Package trim has nodes trim their filesystems now, and reports what they discarded.
package trim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"text/tabwriter"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
	"github.com/hawser-csi/hawser/internal/kube/workload"
)

// serversAtOnce has, by driver, how many servers trim at once, each a volume at a time. A network store gets the
// discards of them all. Local disks share nothing, so that bound only spares the API server.
var serversAtOnce = map[string]int{wellknown.NetworkDriver: 8, wellknown.LocalDriver: 64}

// Request says what to trim. With neither a Node nor a Claim it is everything.
type Request struct {
	API       kube.Client
	Ask       release.Asker
	Installed release.Release

	Node, Namespace, Claim string
}

// Result is the trim of one volume.
type Result struct {
	adminapi.Trimmed
	Node string `json:"node"`
	// Claim is a namespace and a name.
	Claim string `json:"claim,omitempty"`
}

// Report is in the order of node and claim.
type Report []Result

// Run returns the results that it has, even with an error.
func (r Request) Run(ctx context.Context) (Report, error) {
	servers, question, err := r.choose(ctx)
	if err != nil {
		return nil, err
	}
	claims := map[string]string{}
	err = kube.Each(ctx, r.API.Volumes(), metav1.ListOptions{}, func(pv *corev1.PersistentVolume) error {
		if ref := pv.Spec.ClaimRef; ref != nil && pv.Spec.CSI != nil {
			claims[pv.Spec.CSI.VolumeHandle] = ref.Namespace + "/" + ref.Name
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	answers, failures := r.askAll(ctx, servers, question)
	report := Report{}
	for i, s := range servers {
		for _, trimmed := range answers[i] {
			report = append(report, Result{trimmed, s.Node(), claims[trimmed.Volume]})
		}
	}
	slices.SortFunc(report, func(a, b Result) int {
		return cmp.Or(cmp.Compare(a.Node, b.Node), cmp.Compare(a.Claim, b.Claim))
	})
	if err = errors.Join(failures...); err == nil && r.Claim != "" && len(report) == 0 {
		return nil, fmt.Errorf("the claim %s has nothing to trim: only a filesystem on a device is trimmed, while a pod "+
			"has it mounted for writing; a directory frees its space at once, and a raw volume's pod sends its own "+
			"discards", r.Claim)
	}
	return report, errors.Join(err, r.judge(report))
}

func (r Request) askAll(
	ctx context.Context, servers []driverpod.Server, question adminapi.TrimRequest,
) (answers [][]adminapi.Trimmed, failures []error) {
	answers, failures = make([][]adminapi.Trimmed, len(servers)), make([]error, len(servers))
	turns := map[string]chan struct{}{}
	for driver, limit := range serversAtOnce {
		turns[driver] = make(chan struct{}, limit)
	}
	var asking sync.WaitGroup
	for i, s := range servers {
		asking.Go(func() {
			turns[s.Driver] <- struct{}{}
			defer func() { <-turns[s.Driver] }()
			if err := r.Ask(ctx, s, adminapi.Trim, question, &answers[i]); err != nil {
				failures[i] = fmt.Errorf("%s: %w; kubectl hawser status may say why", s, err)
			}
		})
	}
	asking.Wait()
	return answers, failures
}

// judge takes a volume that cannot be trimmed for a failure only if that volume was asked for.
func (r Request) judge(report Report) error {
	missed := slices.DeleteFunc(slices.Clone(report), func(result Result) bool {
		return result.Outcome == adminapi.TrimDone || result.Outcome == adminapi.TrimUnsupported && r.Claim == ""
	})
	if len(missed) > 0 {
		return fmt.Errorf("%d of %d volumes were not trimmed", len(missed), len(report))
	}
	return nil
}

func (r Request) choose(ctx context.Context) (servers []driverpod.Server, question adminapi.TrimRequest, _ error) {
	servers = r.Installed.Servers(driverpod.Node)
	if r.Claim == "" {
		servers = slices.DeleteFunc(servers, func(s driverpod.Server) bool { return r.Node != "" && s.Node() != r.Node })
		if len(servers) == 0 && r.Node != "" {
			return nil, question, fmt.Errorf("no pod of Hawser's is on a node named %.253q; see kubectl get nodes", r.Node)
		}
		return servers, question, nil
	}
	claim, err := kube.Get(ctx, r.API.Claims(r.Namespace), r.Claim)
	if err != nil {
		return nil, question, err
	} else if claim.Spec.VolumeName == "" {
		return nil, question, fmt.Errorf("the claim %s has no volume yet", r.Claim)
	}
	volume, err := kube.Get(ctx, r.API.Volumes(), claim.Spec.VolumeName)
	if err != nil {
		return nil, question, err
	} else if volume.Spec.CSI == nil || !wellknown.IsDriver(volume.Spec.CSI.Driver) {
		return nil, question, fmt.Errorf("the volume of the claim %s is not one of Hawser's", r.Claim)
	}
	users, err := workload.Users(ctx, r.API, r.Namespace, r.Claim)
	return slices.DeleteFunc(servers, func(s driverpod.Server) bool {
		there := func(pod corev1.Pod) bool { return pod.Spec.NodeName == s.Node() && !kube.Finished(&pod) }
		return s.Driver != volume.Spec.CSI.Driver || !slices.ContainsFunc(users, there)
	}), adminapi.TrimRequest{Volumes: []string{volume.Spec.CSI.VolumeHandle}}, err
}

// Print writes a table and its sum.
func (r Report) Print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tCLAIM\tDISCARDED\tOUTCOME")
	var total int64
	for _, result := range r {
		outcome := string(result.Outcome)
		if total += result.Bytes; result.Reason != "" {
			outcome += ": " + result.Reason
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", result.Node, cmp.Or(result.Claim, result.Volume),
			bounded.Size(result.Bytes), outcome)
	}
	fmt.Fprintf(table, "\nDiscarded %s (%d bytes) of unused space.\n", bounded.Size(total), total)
	return table.Flush()
}
