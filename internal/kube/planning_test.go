package kube_test

import (
	"context"
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

func TestOnlyAPlanReusesAList(t *testing.T) {
	s := fakeapi.New(t, "{kind: Pod, metadata: {namespace: a, name: first}}")
	api, planning := s.Client(), kube.Planning(t.Context())
	expect := func(ctx context.Context, namespace string, want int) {
		t.Helper()
		pods, err := kube.All[corev1.Pod](ctx, api.Pods(namespace))
		if err != nil || len(pods) != want || want > 0 && pods[0].Name != "first" {
			t.Fatalf("%s has %v, %v; want %d pods", namespace, pods, err, want)
		}
		clear(pods) // as slices.DeleteFunc may
	}
	s.Before = func(fakeapi.Request) error { return errors.New("no route") }
	if _, err := kube.All[corev1.Pod](planning, api.Pods("a")); err == nil {
		t.Fatal("a list that failed gave no error")
	}
	s.Before = nil
	expect(planning, "a", 1)
	s.Add("{kind: Pod, metadata: {namespace: a, name: second}}")
	expect(kube.Planning(planning), "a", 1)
	expect(planning, "b", 0)
	expect(t.Context(), "a", 2)
	if claims, err := kube.All[corev1.PersistentVolumeClaim](planning, api.Claims("a")); len(claims) > 0 || err != nil {
		t.Error("the claims are", claims, err)
	}
}
