package release

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
)

func resources(cpu, memory string) corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse(cpu), corev1.ResourceMemory: resource.MustParse(memory),
	}
}

// allowances are what a pod of Hawser's image may ask for in a tenant's namespace, the fastest first.
// A ResourceQuota may insist on limits, and a LimitRange on its own defaults.
var allowances = []corev1.ResourceRequirements{
	{Requests: resources("50m", "64Mi")},
	{Requests: resources("50m", "64Mi"), Limits: resources("2", "1Gi")},
	{},
	{Requests: resources("50m", "64Mi"), Limits: resources("500m", "256Mi")},
	{Requests: resources("100m", "128Mi"), Limits: resources("100m", "128Mi")},
}

// Fit gives a pod the first allowance with which its namespace would admit count such pods.
func Fit(ctx context.Context, pods coreclient.PodInterface, pod *corev1.Pod, count int) (err error) {
	for _, allowance := range allowances {
		pod.Spec.Containers[0].Resources = allowance
		trial := pod.DeepCopy()
		for i := 1; i < count; i++ {
			twin := trial.Spec.Containers[0]
			twin.Name += fmt.Sprint(i)
			trial.Spec.Containers = append(trial.Spec.Containers, twin)
		}
		if _, err = pods.Create(ctx, trial, kube.DryRun); !apierrors.IsForbidden(err) && !apierrors.IsInvalid(err) {
			break
		}
	}
	return err
}
