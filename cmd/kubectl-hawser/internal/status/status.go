// Package status answers "is my storage well?" from what the servers see and what Kubernetes knows.
package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Report is all that the command shows.
type Report struct {
	Stores   []Store             `json:"stores"`
	Work     []Work              `json:"inProgress"`
	Backups  []Backup            `json:"backups"`
	Problems []driverpod.Problem `json:"problems"`
}

// Store is a store on a node, or with no node as a controller sees it.
type Store struct {
	Name    string `json:"name"`
	Backend string `json:"backend"`
	Node    string `json:"node,omitempty"`
	Room    *int64 `json:"roomBytes,omitempty"`
	Health  Health `json:"health"`
}

// Health says whether a store answers.
type Health string

const (
	healthy Health = "ok"
	failing Health = "failing"
	// unknown means that the store has no Secret of its own, so no server can ask it.
	unknown Health = "unknown"
)

// Work is a copy, or another long call, that is under way.
type Work struct {
	What     string    `json:"what"`
	About    string    `json:"about"`
	Node     string    `json:"node,omitempty"`
	Began    time.Time `json:"began"`
	Progress string    `json:"progress,omitempty"`
}

const askLimit = 45 * time.Second

// collector builds a Report.
type collector struct {
	Report
	release.Release
	names
	api     kube.Client
	classes []storagev1.StorageClass
	volumes []corev1.PersistentVolume
	claims  []corev1.PersistentVolumeClaim
	nodes   []corev1.Node
	// answers are those of the nodes, and then those of the controllers.
	answers []driverpod.Answer
	// added has each of the Problems.
	added map[driverpod.Problem]bool
	// busy has what each piece of Work is about. A copy's retries show its progress as errors.
	busy map[string]bool
}

// Gather reads the cluster and asks the controllers, which ask their nodes. It changes nothing.
func Gather(ctx context.Context, api kube.Client, ask release.Asker) (Report, error) {
	s := &collector{api: api, added: map[driverpod.Problem]bool{}, busy: map[string]bool{}}
	s.Stores, s.Work, s.Backups, s.Problems = []Store{}, []Work{}, []Backup{}, []driverpod.Problem{}
	var errs [5]error
	if s.Release, errs[0] = release.Find(ctx, api); errs[0] == nil {
		s.classes, errs[1] = kube.All[storagev1.StorageClass](ctx, api.Classes())
		s.volumes, errs[2] = kube.All[corev1.PersistentVolume](ctx, api.Volumes())
		s.claims, errs[3] = kube.All[corev1.PersistentVolumeClaim](ctx, api.Claims(""))
		s.nodes, errs[4] = kube.All[corev1.Node](ctx, api.CoreV1().Nodes())
	}
	if err := errors.Join(errs[:]...); err != nil {
		return Report{}, err
	}
	s.Pods, s.names = slices.DeleteFunc(s.Pods, replaced), newNames(s.volumes, s.claims)
	s.askControllers(ctx, ask)
	s.noteAnswers()
	channel := driverpod.CheckChannel(s.Pods, s.answers)
	s.Problems = append(s.Problems, channel...)
	s.checkPods(channel, s.checkNodes())
	s.checkDrivers()
	s.checkPlacement()
	err := errors.Join(s.checkAttachments(ctx), s.checkClaims(ctx), s.checkSnapshots(ctx))
	s.checkSchedules(ctx)
	slices.SortStableFunc(s.Stores, func(a, b Store) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Node, b.Node))
	})
	slices.SortStableFunc(s.Problems, func(a, b driverpod.Problem) int { return cmp.Compare(a.About, b.About) })
	return s.Report, err
}

// add leaves out a problem that another server has reported in the same words.
func (s *collector) add(about, reason, cure, format string, args ...any) {
	message := bounded.Text(fmt.Sprintf(format, args...))
	if problem := (driverpod.Problem{About: about, Reason: reason, Message: message, Cure: cure}); !s.added[problem] {
		s.Problems, s.added[problem] = append(s.Problems, problem), true
	}
}

func (s *collector) addWork(work Work) {
	s.Work, s.busy[work.About] = append(s.Work, work), true
}

const putStoreBack = "put the store back in the values, and upgrade; a helm rollback may have dropped it"

// cureFor covers the reasons that docs/monitoring.md lists. An adapter's message names its own cure.
func cureFor(reason string) string {
	switch reason {
	case "MountLost", "DeviceMissing":
		return "restart its pod, unless that is starting or stopping just now"
	case "MountBroken", "FilesystemReadOnly", "FilesystemErrors":
		return "see the node's kernel log, then restart its pod"
	case "StaleHandle":
		return "restore its directory on the server, then restart its pod"
	case "NotResponding":
		return "fix its server or the network"
	case "StoreNotConfigured":
		return putStoreBack
	}
	return "do as the message says; the docs of its backend list " + reason
}
