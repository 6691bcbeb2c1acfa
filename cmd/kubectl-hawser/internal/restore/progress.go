package restore

import (
	"context"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

const progressEvery = 5 * time.Second

// Progress asks the controllers how far the new volumes are filled. A claim's events say so too, but Kubernetes drops
// most of those after the first few minutes.
type Progress struct {
	API kube.Client
	Ask release.Asker

	mu    sync.Mutex
	asked time.Time
	work  []adminapi.Work
}

// Of returns nothing unless a controller reports that the draft is being filled.
func (p *Progress) Of(ctx context.Context, draft *corev1.PersistentVolumeClaim) string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Since(p.asked) >= progressEvery {
		p.work, p.asked = p.ask(ctx), time.Now()
	}
	for _, work := range p.work {
		if strings.Contains(work.Subject, "pvc-"+string(draft.UID)) && work.Progress != "" {
			return work.Progress
		}
	}
	return ""
}

// ask ignores errors, since the restore does not depend on it.
func (p *Progress) ask(ctx context.Context) (work []adminapi.Work) {
	ctx, cancel := context.WithTimeout(ctx, progressEvery)
	defer cancel()
	installed, _ := release.Find(ctx, p.API)
	for _, controller := range driverpod.Running(installed.Pods, driverpod.Controller, installed.Drivers...) {
		var status adminapi.Status
		if p.Ask(ctx, controller, adminapi.GetStatus, []adminapi.Class{}, &status) != nil {
			continue
		}
		work = append(work, status.Work...)
		for _, node := range channelOf(status) {
			if node.Status != nil {
				work = append(work, node.Status.Work...)
			}
		}
	}
	return work
}

func channelOf(status adminapi.Status) []adminapi.Node {
	if status.Channel == nil {
		return nil
	}
	return status.Channel.Nodes
}
