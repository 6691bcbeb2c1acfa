// Package status answers "is my storage well?" from what the servers see and what Kubernetes knows.
package status

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/orphans"
	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/extract"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

// Report is all that the command shows.
type Report struct {
	Stores   []Store             `json:"stores"`
	Work     []Work              `json:"inProgress"`
	Backups  []Backup            `json:"backups"`
	Standbys []adminapi.Standby  `json:"standbys"`
	Left     []orphans.Left      `json:"oldVolumes"`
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
	objects
	names
	api kube.Client
	// answers are those of the nodes, and then those of the controllers.
	answers []driverpod.Answer
	targets []adminapi.Target
	scrapes []scrape
	// scheduled has the claims that a schedule selects, if the operator has named them.
	scheduled map[string]bool
	// added has each of the Problems.
	added map[driverpod.Problem]bool
	// busy has what each server's piece of Work is about. A copy's retries show its progress as errors.
	busy map[string]bool
}

// Gather reads the cluster and asks the controllers, which ask their nodes. It changes nothing.
func Gather(ctx context.Context, api kube.Client, ask release.Asker) (_ Report, err error) {
	s := &collector{api: api, added: map[driverpod.Problem]bool{}, busy: map[string]bool{}, scheduled: map[string]bool{}}
	s.Stores, s.Work, s.Backups, s.Problems = []Store{}, []Work{}, []Backup{}, []driverpod.Problem{}
	s.Standbys = []adminapi.Standby{}
	if s.Release, err = release.Find(ctx, api); err != nil {
		return Report{}, err
	}
	s.Pods = slices.DeleteFunc(s.Pods, replaced)
	if err := s.read(ctx, ask); err != nil {
		return Report{}, err
	}
	s.names = newNames(s.volumes, s.claims)
	s.Left = orphans.FindLeft(s.volumes, s.claims, s.homes)
	s.noteAnswers()
	channel := driverpod.CheckChannel(s.Pods, s.answers)
	s.Problems = append(s.Problems, channel...)
	s.checkPods(channel, s.checkNodes())
	s.checkDrivers()
	s.checkPlacement()
	s.checkTargets()
	s.checkAttachments()
	s.checkClaims()
	s.checkDeletedVolumes()
	s.checkSpace()
	s.checkSnapshots()
	s.checkSnapshotHomes()
	s.checkSchedules()
	s.checkUnprotected()
	s.checkStandbys()
	users, err := s.readUsers(ctx)
	s.checkDeleted(users)
	missing, secretsErr := driverpod.CheckSecrets(ctx, api, s.Namespace, s.Pods)
	s.Problems = append(s.Problems, missing...)
	s.orderCures(users)
	s.keepLeft()
	slices.SortStableFunc(s.Stores, func(a, b Store) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Node, b.Node))
	})
	slices.SortStableFunc(s.Problems, func(a, b driverpod.Problem) int { return cmp.Compare(a.About, b.About) })
	return s.Report, errors.Join(err, secretsErr)
}

// add leaves out a problem that another server has reported in the same words.
// A tenant can write events and errors, so a message stays on its line, where it cannot pass for a cure.
func (s *collector) add(about, reason, cure, format string, args ...any) {
	message := extract.Printable(strings.ReplaceAll(bounded.Text(fmt.Sprintf(format, args...)), "\n", " "))
	if problem := (driverpod.Problem{About: about, Reason: reason, Message: message, Cure: cure}); !s.added[problem] {
		s.Problems, s.added[problem] = append(s.Problems, problem), true
	}
}

func (s *collector) addWork(work Work) {
	s.Work, s.busy[work.About] = append(s.Work, work), true
}
