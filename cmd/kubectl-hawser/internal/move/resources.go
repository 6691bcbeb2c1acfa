package move

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
)

func resources(cpu, memory string) corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse(memory),
	}
}

// allowances are what a pod that copies may ask for, the fastest first. A ResourceQuota may insist on limits,
// and a LimitRange on its own defaults.
var allowances = []corev1.ResourceRequirements{
	{Requests: resources("50m", "64Mi")},
	{Requests: resources("50m", "64Mi"), Limits: resources("2", "1Gi")},
	{},
	{Requests: resources("50m", "64Mi"), Limits: resources("500m", "256Mi")},
	{Requests: resources("100m", "128Mi"), Limits: resources("100m", "128Mi")},
}

var errQuota = errors.New("raise the ResourceQuota of the namespace for the time of the move")

// fit gives a pod the first allowance with which the namespace would admit count such pods.
func (c copying) fit(ctx context.Context, pod *corev1.Pod, count int) (err error) {
	for _, allowance := range allowances {
		pod.Spec.Containers[0].Resources = allowance
		trial := pod.DeepCopy()
		for i := 1; i < count; i++ {
			twin := trial.Spec.Containers[0]
			twin.Name += fmt.Sprint(i)
			trial.Spec.Containers = append(trial.Spec.Containers, twin)
		}
		if _, err = c.pods().Create(ctx, trial, kube.DryRun); err == nil {
			return nil
		} else if !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) {
			break
		}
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
