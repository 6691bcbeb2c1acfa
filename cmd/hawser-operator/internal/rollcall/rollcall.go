// Package rollcall is the chart's test. It asks each server whether its stores, its backup targets and the chart's
// classes work, and each controller whether it reaches its nodes.
//
// `kubectl hawser status` says more, but needs permission to exec into the pods. This reads only their HTTP endpoints.
package rollcall

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// Patience is how long the channel may take to come up after an install. Pods are ready before they have their
// certificates, which kubelet brings at a pod's next sync, up to 90 s later. Helm waits 5 minutes for a test.
const Patience = 2 * time.Minute

var drivers = []string{wellknown.LocalDriver, wellknown.NetworkDriver}

// Run waits for the channel for at most patience. It then prints a line for each store of each pod,
// and fails if a pod, a store, a class or the channel does not work.
func Run(ctx context.Context, out io.Writer, api kube.Client, namespace string, patience time.Duration) error {
	pods, err := awaitChannel(ctx, api, namespace, patience)
	if err != nil {
		return err
	}
	answers, failures := askAll(ctx, slices.Concat(
		driverpod.Servers(pods, driverpod.Controller, drivers...), driverpod.Servers(pods, driverpod.Node, drivers...)))
	r := &report{out: out, failed: len(pods) == 0}
	problems := driverpod.CheckChannel(pods, answers)
	missing, err := driverpod.CheckSecrets(ctx, api, namespace, pods)
	if err != nil {
		return err
	}
	for _, problem := range slices.Concat(problems, missing) {
		r.fail("%s", problem)
	}
	for i := range pods {
		if err := failures[&pods[i]]; err != nil && !driverpod.ExplainsPod(problems, &pods[i]) {
			r.fail("%s: %v", driverpod.Server{Pod: &pods[i]}, err)
		}
	}
	var seen []adminapi.Status
	for _, answer := range answers {
		r.noteAnswer(answer)
		if driverpod.Node.Has(answer.Pod) {
			seen = append(seen, answer.Status)
		}
	}
	r.checkTargets(ctx, answers)
	for _, store := range adminapi.UnmatchedStores(seen) {
		r.fail("store %s: %s", store, adminapi.UnmatchedAdvice)
	}
	if r.failed {
		return fmt.Errorf("not all is well in Hawser's %d pods; kubectl hawser status says more", len(pods))
	}
	return nil
}

// awaitChannel returns the pods once the channel works, or has a fault that time cannot cure, or patience is over.
// It asks only the controllers, so that waiting costs the nodes nothing.
func awaitChannel(
	ctx context.Context, api kube.Client, namespace string, patience time.Duration,
) ([]corev1.Pod, error) {
	selected := metav1.ListOptions{LabelSelector: wellknown.DriverPodsSelector}
	lasting := func(p driverpod.Problem) bool { return p.Reason == driverpod.CertificateMissing }
	for start := time.Now(); ; {
		pods, err := kube.List[corev1.Pod](ctx, api.Pods(namespace), selected)
		if err != nil {
			return nil, err
		}
		answers, failures := askAll(ctx, driverpod.Running(pods, driverpod.Controller, drivers...))
		problems := driverpod.CheckChannel(pods, answers)
		if len(problems)+len(failures) == 0 || slices.ContainsFunc(problems, lasting) || time.Since(start) >= patience {
			return pods, nil
		}
		if !poll.Sleep(ctx, patience/60) {
			return nil, ctx.Err()
		}
	}
}

type report struct {
	out    io.Writer
	failed bool
}

func (r *report) fail(format string, args ...any) {
	r.failed = true
	fmt.Fprintf(r.out, "FAIL  "+format+"\n", args...)
}

func (r *report) noteAnswer(answer driverpod.Answer) {
	where := answer.Server
	for _, store := range answer.Stores {
		switch {
		case store.Problem != "":
			r.fail("%s: store %s: %s", where, store.Name, store.Problem)
		case store.Full(): // which is no reason to roll an upgrade back
			fmt.Fprintf(r.out, "full  %s: store %s: %s; %s\n", where, store.Name,
				adminapi.FullAdvice, adminapi.FullCure)
		case store.Asked:
			fmt.Fprintf(r.out, "ok    %s: store %s\n", where, store.Name)
		}
	}
	for _, class := range slices.Sorted(maps.Keys(answer.Classes)) {
		if mistake := answer.Classes[class]; mistake != "" {
			r.fail("%s: class %s: %s", where, class, mistake)
		}
	}
}

// checkTargets asks all servers at once, since each may wait for a silent target.
func (r *report) checkTargets(ctx context.Context, answers []driverpod.Answer) {
	seen, errs := make([][]adminapi.Target, len(answers)), make([]error, len(answers))
	workqueue.ParallelizeUntil(context.Background(), len(answers), len(answers), func(i int) {
		errs[i] = ask(ctx, answers[i].Server, adminapi.TargetsPath, &seen[i])
	})
	for i, answer := range answers {
		if errs[i] != nil {
			r.fail("%s: %v", answer.Server, errs[i])
		}
		for _, target := range seen[i] {
			if target.Problem != "" {
				r.fail("%s: target %s: %s\n  cure: %s", answer.Server, target.Name, target.Problem, adminapi.TargetCure)
			} else {
				fmt.Fprintf(r.out, "ok    %s: target %s\n", answer.Server, target.Name)
			}
		}
	}
}

// askAll returns the answers, and an error for each pod with a server that gave none.
func askAll(ctx context.Context, servers []driverpod.Server) (answers []driverpod.Answer, _ map[*corev1.Pod]error) {
	statuses, errs := make([]adminapi.Status, len(servers)), make([]error, len(servers))
	workqueue.ParallelizeUntil(context.Background(), 32, len(servers), func(i int) { // which skips no server
		errs[i] = ask(ctx, servers[i], adminapi.StatusPath, &statuses[i])
	})
	failures := map[*corev1.Pod]error{}
	for i, server := range servers {
		if errs[i] != nil {
			failures[server.Pod] = errs[i]
		} else {
			answers = append(answers, driverpod.Answer{Server: server, Status: statuses[i]})
		}
	}
	return answers, failures
}

func ask(ctx context.Context, s driverpod.Server, path string, answer any) error {
	if s.Pod.Status.Phase != corev1.PodRunning {
		return fmt.Errorf("the pod is %s; kubectl describe pod says why", s.Pod.Status.Phase)
	}
	if err := get(ctx, "http://"+s.HTTPAddress()+path, answer); err != nil {
		return fmt.Errorf("its container %s does not answer; see its log: %w", s.Container.Name, err)
	}
	return nil
}

func get(ctx context.Context, url string, answer any) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	request.Close = true // or each round of waiting would leave a connection open
	reply, err := (&http.Client{Transport: &http.Transport{}, Timeout: 20 * time.Second}).Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return errors.New(reply.Status)
	}
	return json.NewDecoder(io.LimitReader(reply.Body, 4<<20)).Decode(answer)
}
