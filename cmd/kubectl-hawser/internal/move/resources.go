package move

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
)

var errQuota = errors.New("raise the ResourceQuota of the namespace for the time of the move")

// fit is release.Fit, with the cure for a refusal.
func (c copying) fit(ctx context.Context, pod *corev1.Pod, count int) error {
	err := release.Fit(ctx, c.pods(), pod, count)
	if err == nil {
		return nil
	}
	// The API server tells its reasons apart in words alone.
	switch text := err.Error(); {
	case strings.Contains(text, " quota: "):
		return fmt.Errorf("the pods that copy do not fit; %w: %w", errQuota, err)
	case strings.Contains(text, "PodSecurity"):
		return fmt.Errorf("the pods that copy must be root to keep files' owners; allow the baseline Pod Security "+
			"level in the namespace for the time of the move, or privileged for --privileged: %w", err)
	}
	return fmt.Errorf("the cluster refuses the pods that copy: %w", err)
}

// createPod leaves room for count pods. It waits for a quota, which goes on counting pods that have just gone.
func (c copying) createPod(ctx context.Context, pod *corev1.Pod, count int) error {
	return kube.Until(ctx, rebind.IdleInterval, func() (bool, error) {
		err := c.fit(ctx, pod, count)
		if errors.Is(err, errQuota) {
			c.Say("Waiting, since %v", err)
			return false, nil
		} else if err == nil {
			_, err = c.pods().Create(ctx, pod, metav1.CreateOptions{})
		}
		return true, err
	})
}
