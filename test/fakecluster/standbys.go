package fakecluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/test/fakeapi"
)

// Release is the namespace of the controller that Standbys plays.
const Release = "hawser"

// Standbys plays Hawser's controller and the snapshot sidecars. A standby gets a pass only when it is asked for one.
type Standbys struct {
	// Copies are by the name of their volume.
	Copies map[string]*Standby
	// Refuse has the error of each method that fails. Reachable means that a seal finds the volumes' node alive.
	Refuse    map[adminapi.Method]error
	Reachable bool
	// Unasked is part of each answer.
	Unasked []string

	cluster *Cluster
}

// Standby is one volume's.
type Standby struct {
	adminapi.Standby
	data string
}

// AddStandbys installs the controller, and gives these claims standbys on a node.
func (c *Cluster) AddStandbys(node string, claims ...string) *Standbys {
	s := &Standbys{Copies: map[string]*Standby{}, Refuse: map[adminapi.Method]error{}, cluster: c}
	c.Set("csidrivers/local.csi.hawser.io", "metadata: {annotations: {csi.hawser.io/namespace: %s}}", Release)
	c.Set("pods/hawser/controller", `{metadata: {labels: {app.kubernetes.io/name: hawser,
		app.kubernetes.io/component: controller}},
		spec: {nodeName: control, containers: [{name: local}, {name: local-snapshotter}]},
		status: {containerStatuses: [{name: local, state: {running: {}}}]}}`)
	for _, claim := range claims {
		s.keep(c.VolumeOf(claim), node)
	}
	after, proxy := c.After, c.Proxy
	c.After = func(r fakeapi.Request) {
		after(r)
		s.serveSnapshots()
	}
	c.Proxy = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !strings.Contains(r.URL.Path, "/proxy/") {
			proxy.ServeHTTP(w, r)
			return
		}
		var request adminapi.StandbyRequest
		body, _ := io.ReadAll(r.Body)
		_ = json.Unmarshal(body, &request) // other methods than those for standbys are answered with nothing
		answer, err := s.answer(adminapi.Method(path.Base(r.URL.Path)), request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else {
			_ = json.NewEncoder(w).Encode(answer)
		}
	})
	return s
}

// Ask goes through the API server, so that it takes turns with other requests, and fails when those do.
func (s *Standbys) Ask(ctx context.Context, _ driverpod.Server, method adminapi.Method, question, answer any) error {
	text, _ := json.Marshal(question)
	text, err := s.cluster.Client().CoreV1().RESTClient().Post().Namespace(Release).Resource("pods").Name("controller").
		SubResource("proxy").Suffix(string(method)).Body(text).DoRaw(ctx)
	if err != nil {
		return errors.New(cmp.Or(strings.TrimSpace(string(text)), err.Error()))
	}
	return json.Unmarshal(text, answer)
}

// Sealed counts the standbys that no longer follow their volumes.
func (s *Standbys) Sealed() (count int) {
	for _, standby := range s.Copies {
		if standby.Sealed {
			count++
		}
	}
	return count
}

const volumePrefix = "v1:local:"

func (s *Standbys) keep(volume, node string) *Standby {
	s.Copies[volume] = &Standby{adminapi.Standby{
		Volume: volumePrefix + volume, Node: node, Set: "set", Whole: true, Instant: time.Now(),
	}, s.cluster.data[volume]}
	return s.Copies[volume]
}

func (s *Standbys) answer(method adminapi.Method, r adminapi.StandbyRequest) (answer adminapi.Standbys, _ error) {
	if err := s.Refuse[method]; err != nil {
		return answer, err
	}
	instants := map[string]bool{}
	for _, standby := range s.Copies {
		if method == adminapi.SealStandbys && slices.Contains(r.Volumes, standby.Volume) {
			instants[standby.InstantID] = true
		}
	}
	if len(instants) > 1 {
		return answer, errors.New("the standbys hold different instants")
	}
	for _, id := range r.Volumes {
		if err := s.change(method, strings.TrimPrefix(id, volumePrefix), r); err != nil {
			return answer, err
		}
	}
	for _, standby := range s.Copies {
		if standby.Lag = time.Since(standby.Instant); len(r.Volumes) == 0 || slices.Contains(r.Volumes, standby.Volume) {
			answer.Copies = append(answer.Copies, standby.Standby)
		}
	}
	s.serveSnapshots()
	answer.Unasked = s.Unasked
	return answer, nil
}

func (s *Standbys) change(method adminapi.Method, volume string, r adminapi.StandbyRequest) error {
	standby := s.Copies[volume]
	there := standby != nil && cmp.Or(r.Node, standby.Node) == standby.Node
	switch {
	case method == adminapi.ListStandbys:
	case method == adminapi.KeepStandbys:
		if !there {
			s.keep(volume, r.Node).OneOff = true
		}
	case method == adminapi.ReleaseStandbys:
		if standby != nil && (standby.Sealed || standby.OneOff) {
			delete(s.Copies, volume)
		}
	case !there || !s.cluster.isUp(standby.Node):
		return errors.New("no node that answers has the standby")
	case method == adminapi.UnsealStandbys:
		standby.Sealed = false
	case method == adminapi.SealStandbys && r.IfCutOff && s.Reachable:
		return errors.New("the volume's node answers")
	case method == adminapi.SealStandbys:
		standby.Sealed = true
	case standby.Sealed:
		return errors.New("the standby is sealed")
	default:
		standby.data, standby.Instant = s.cluster.data[volume], time.Now()
	}
	return nil
}

// serveSnapshots makes the import of each standby ready. The test fails if a claim is made of an unsealed one.
func (s *Standbys) serveSnapshots() {
	c := s.cluster
	for _, snapshot := range list[snapshotv1.VolumeSnapshot](c, "volumesnapshots") {
		name := *snapshot.Spec.Source.VolumeSnapshotContentName
		content := get[snapshotv1.VolumeSnapshotContent](c, "volumesnapshotcontents/"+name)
		standby := s.Copies[strings.TrimPrefix(*content.Spec.Source.SnapshotHandle, "r1:local:")]
		if standby == nil {
			continue
		}
		c.Snapshots[snapshot.Name] = standby.data
		c.Set("volumesnapshots/ns/"+snapshot.Name, "{status: {readyToUse: true}}")
		for _, claim := range list[corev1.PersistentVolumeClaim](c, claims) {
			if from := claim.Spec.DataSource; from != nil && from.Name == snapshot.Name && claim.Spec.VolumeName == "" &&
				!standby.Sealed {
				c.t.Errorf("the claim %s is made of a standby that is not sealed", claim.Name)
			}
		}
	}
}

// Follow ends the seals, as the controller does when a pod runs on, and gives each standby this data.
func (s *Standbys) Follow(data string) {
	for _, standby := range s.Copies {
		standby.Sealed, standby.data, standby.Instant = false, data, time.Now()
	}
}
