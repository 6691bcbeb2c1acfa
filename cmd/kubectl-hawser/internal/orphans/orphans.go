// Package orphans finds the volumes and snapshots that Kubernetes no longer refers to, and deletes named ones.
package orphans

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Orphan is a volume or a snapshot that Kubernetes does not refer to, and the controller that can delete it.
type Orphan struct {
	adminapi.Item
	Driver string `json:"driver"`
	// Released names the PersistentVolume that a move has left for the orphan, if there is one.
	Released string `json:"releasedVolume,omitempty"`

	released *corev1.PersistentVolume
	server   driverpod.Server
}

// Found is the result of a search.
type Found struct {
	Orphans []Orphan `json:"orphans"`
	// Unsearched says which stores could not be looked in, and why.
	Unsearched []string `json:"unsearched"`
}

// Finder looks in one cluster.
type Finder struct {
	API kube.Client
	Ask release.Asker
}

// Find lists the stores before it reads Kubernetes, so that whatever is listed has its object by then.
// If only is an id, Find looks for that id alone.
func (f Finder) Find(ctx context.Context, only string) (Found, error) {
	installed, err := release.Find(ctx, f.API)
	if err != nil {
		return Found{}, err
	}
	var searches []*search
	for _, driver := range installed.Drivers {
		searches = append(searches, f.list(ctx, installed, driver))
	}
	refs, err := readReferences(ctx, f.API)
	if err != nil {
		return Found{}, err
	}
	found := Found{Orphans: []Orphan{}, Unsearched: []string{}}
	for _, s := range searches {
		s.items = slices.DeleteFunc(s.items, func(h adminapi.Item) bool {
			return refs.refersTo(h, only != "") || only != "" && h.ID != only && csiid.AnyKeeper(h.ID) != only
		})
		f.describe(ctx, s, refs.pending)
		found.Unsearched = append(found.Unsearched, s.unsearched...)
		for _, h := range s.items {
			if namespace, recorded, named := strings.Cut(h.Claim, "/"); named {
				h.Claim = namespace + "/" + mover.ClaimOf(recorded, refs.claimNames[namespace])
			}
			h.Kept = cmp.Or(h.Kept, refs.reasonToKeep(h))
			found.Orphans = append(found.Orphans, Orphan{Item: h, Driver: s.lister.Driver, server: s.lister})
		}
	}
	found.Orphans = refs.addReleased(found.Orphans, only)
	slices.SortFunc(found.Orphans, func(a, b Orphan) int { return cmp.Compare(a.ID, b.ID) })
	return found, nil
}

// Named searches for one orphan.
func (f Finder) Named(ctx context.Context, id string) (Orphan, error) {
	if handleOf(id) == "" && !strings.HasPrefix(id, cutover.ForeignPrefix) {
		return Orphan{}, fmt.Errorf("%.200q is not an id as the list shows them", id)
	}
	found, err := f.Find(ctx, id)
	switch {
	case err != nil:
		return Orphan{}, err
	case len(found.Orphans) > 1 && csiid.KindOf(id) == csiid.Standby:
		err = fmt.Errorf("%s stands for several standbys; give the id of one", id)
		for _, o := range found.Orphans {
			err = fmt.Errorf("%w\n%s, on %s, of %s", err, o.ID, o.Node, o.Created.Format(time.RFC3339))
		}
		return Orphan{}, err
	case len(found.Orphans) > 1:
		return Orphan{}, fmt.Errorf("%s is on several nodes, which must share the store's disk; give each its own", id)
	case len(found.Orphans) == 1:
		return found.Orphans[0], nil
	}
	err = fmt.Errorf("%s is not an orphan: Kubernetes refers to it, or no store lists it", id)
	for _, why := range found.Unsearched {
		err = errors.Join(err, errors.New("not searched: "+why))
	}
	return Orphan{}, err
}

// Delete deletes an orphan, after a search of its own.
func (f Finder) Delete(ctx context.Context, id string, unknownOwner bool) error {
	orphan, err := f.Named(ctx, id)
	switch {
	case err != nil:
		return err
	case orphan.Kept != "":
		return fmt.Errorf("%s is kept: %s", id, orphan.Kept)
	case strings.HasPrefix(id, cutover.ForeignPrefix):
		return f.deleteForeign(ctx, orphan.released)
	case orphan.Owner != adminapi.ThisCluster && !unknownOwner:
		return fmt.Errorf("%s does not say which cluster made it, and its store may be shared; "+
			"add --unknown-owner if no other cluster can have it", id)
	case len(orphan.Topology) == 0 && !unknownOwner:
		// Adopting takes only an object in the other cluster, of which the store hears nothing.
		return fmt.Errorf("%s is on a network store, where another cluster may have adopted it; "+
			"add --unknown-owner if no other cluster can have it", id)
	case orphan.released != nil:
		// The PersistentVolume goes first, so that nothing can bind it while its data goes. If a move has gone back
		// to the volume since the search, the deletion fails.
		if err := f.API.Volumes().Delete(ctx, orphan.Released, kube.IfUnchanged(orphan.released)); err != nil {
			return err
		}
	}
	request := adminapi.DeleteRequest{ID: id, Node: orphan.Node}
	return f.ask(ctx, orphan.server, adminapi.DeleteItem, request, &struct{}{})
}
