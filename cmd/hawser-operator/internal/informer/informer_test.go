package informer

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"testing/synctest"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
)

const pages = 3

// pagedNodes has one node on each page, and like an older API server cannot send a list as a watch.
type pagedNodes struct {
	t *testing.T
	// expires has each continue token be too old.
	expires bool
	last    *corev1.NodeList
}

func (p *pagedNodes) List(_ context.Context, options metav1.ListOptions) (*corev1.NodeList, error) {
	if options.ResourceVersion != "" {
		p.t.Error("the API server may answer this with every object at once:", options)
	} else if p.last != nil && p.last.Items[0].Spec.PodCIDR != "" {
		p.t.Error("the last page has not been trimmed")
	}
	if p.expires && options.Continue != "" {
		return nil, apierrors.NewResourceExpired("compacted")
	}
	p.last = &corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}}
	for i, _ := strconv.Atoi(options.Continue); i < pages && p.last.Continue == ""; i++ {
		p.last.Items = append(p.last.Items,
			corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint(i)}, Spec: corev1.NodeSpec{PodCIDR: "untrimmed"}})
		if options.Limit > 0 && i+1 < pages {
			p.last.Continue = fmt.Sprint(i + 1)
		}
	}
	return p.last, nil
}

func (*pagedNodes) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if options.SendInitialEvents != nil {
		return nil, apierrors.NewBadRequest("sendInitialEvents is not known")
	}
	return watch.NewFake(), nil
}

func TestACacheIsFilledWholeFromTrimmedPages(t *testing.T) {
	for _, expires := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			trim := func(node *corev1.Node) { node.Spec = corev1.NodeSpec{} }
			nodes := Start(t.Context(), &pagedNodes{t: t, expires: expires}, &corev1.Node{}, trim)
			synctest.Wait()
			if got := len(nodes.List()); got != pages || nodes.Get("2") == nil || nodes.Get("3") != nil {
				t.Errorf("with expires %t, the cache has %d nodes, want %d", expires, got, pages)
			}
		})
	}
}
