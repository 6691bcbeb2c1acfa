// Package manifest reads and writes the Kubernetes objects that a migration deals with.
package manifest

import (
	"fmt"
	"io"
	"reflect"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/yaml"
)

// Objects is what was found in a cluster or in files.
type Objects struct {
	Volumes   []corev1.PersistentVolume
	Classes   []storagev1.StorageClass
	Claims    []corev1.PersistentVolumeClaim
	Workloads []Workload
	// Others counts the objects of every other kind. Nothing else of them is kept, since some are Secrets.
	Others map[string]int

	// positions finds the volumes and classes that Read has added.
	positions map[position]int
}

type position struct {
	kind reflect.Type
	name string
}

// Workload is a pod, or an object that makes pods from a template.
type Workload struct {
	Kind      string
	Namespace string
	Name      string
	Volumes   []corev1.Volume
}

// Write writes objects as YAML documents, without their status.
func Write(w io.Writer, objects []runtime.Object) error {
	for _, object := range objects {
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
		if err != nil {
			return err
		}
		delete(fields, "status")
		text, err := yaml.Marshal(fields)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintf(w, "---\n%s", text); err != nil {
			return err
		}
	}
	return nil
}
