package backups

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/extract"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
)

const (
	// progressEvery is how often progress is looked up and shown.
	progressEvery = 5 * time.Second
	// failingLimit is how long a backup may show an error, or have no content, while no server works on it.
	// Kubernetes keeps showing an error until the backup is ready, so the error alone proves nothing.
	failingLimit = time.Minute
	askLimit     = 15 * time.Second
)

// progressLog shows text that a tenant may have written, and no line twice in a row about one subject.
type progressLog struct {
	out  io.Writer
	last map[string]string
}

func (l *progressLog) say(subject, format string, args ...any) {
	if l.last == nil {
		l.last = map[string]string{}
	}
	if text := fmt.Sprintf(format, args...); text != l.last[subject] {
		l.last[subject] = text
		fmt.Fprintln(l.out, extract.Printable(bounded.Text(text)))
	}
}

// await waits until each backup is ready or has been given up.
func (t *taker) await(ctx context.Context, set []*member) (failures error) {
	waiting := slices.Clone(set)
	for looked := time.Now(); ; {
		closely := time.Since(looked) >= progressEvery
		waiting = slices.DeleteFunc(waiting, func(m *member) bool {
			if err := t.check(ctx, m, closely); err != nil && ctx.Err() == nil {
				failures = errors.Join(failures, fmt.Errorf("the backup of %s failed: %w", m.Claim, err))
				return true
			}
			return m.id != ""
		})
		if closely {
			looked = time.Now()
		}
		if len(waiting) == 0 {
			return failures
		} else if !poll.Sleep(ctx, kube.PollInterval) {
			return errors.Join(failures, fmt.Errorf("interrupted; the backups that have started go on, and "+
				"kubectl -n %s get volumesnapshots shows when they are ready", t.Namespace))
		}
	}
}

// check sets the member's id if its backup is ready. With closely it also asks the servers.
func (t *taker) check(ctx context.Context, m *member, closely bool) error {
	s, err := snapshots.GetSnapshot(ctx, t.API, t.Namespace, m.snapshot.Name)
	if apierrors.IsNotFound(err) || err == nil && (s.UID != m.snapshot.UID || s.DeletionTimestamp != nil) {
		return fmt.Errorf("someone deleted the VolumeSnapshot %s", m.snapshot.Name)
	} else if err == nil && s.Ready() {
		if m.id, err = t.readyID(ctx, s); err == nil {
			t.log.say(m.Claim, "%s: ready", m.Claim)
			return nil
		}
	}
	if !closely {
		return nil
	}
	progress := t.progressOf(ctx, m)
	switch {
	case err != nil:
	case s.Failing():
		err = errors.New(s.Failure())
	case s.Status == nil:
		err = errors.New("nothing acts on its VolumeSnapshot; check that the snapshot-controller runs")
	}
	if progress != "" || err == nil {
		if m.idleSince = time.Now(); progress != "" {
			t.log.say(m.Claim, "%s: %s", m.Claim, progress)
		}
		return nil
	} else if time.Since(m.idleSince) < failingLimit && !strings.Contains(s.Failure(), backup.GivenUp) {
		t.log.say(m.Claim, "%s: waiting, since %v", m.Claim, err)
		return nil
	}
	return errors.Join(errors.New(extract.Printable(err.Error())), t.giveUp(ctx, m))
}

// readyID goes by the content, since a namespace's users can write a VolumeSnapshot's status.
func (t *taker) readyID(ctx context.Context, s snapshots.Snapshot) (string, error) {
	id, content, err := t.resolve(ctx, s.Name)
	if err != nil {
		return "", err
	} else if !content.Ready() {
		return "", fmt.Errorf("the VolumeSnapshotContent %s is not ready", content.Name)
	}
	return id.String(), nil
}

// progressOf returns nothing unless a server is at work on a backup of the member's volume.
func (t *taker) progressOf(ctx context.Context, m *member) string {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	// A node's pod may have been replaced, and its backup be going on under an error from that time.
	if installed, err := release.Find(ctx, t.API); err == nil {
		t.Installed = installed
	}
	for _, s := range t.serversOf(m) {
		var status adminapi.Status
		if t.Exec.Ask(ctx, s, adminapi.GetStatus, []adminapi.Class{}, &status) != nil {
			continue
		}
		for _, work := range status.Work {
			if work.Name == "Backup" && strings.Contains(work.Subject, strconv.Quote(m.volume.Spec.CSI.VolumeHandle)) {
				return work.Progress
			}
		}
	}
	return ""
}

// giveUp deletes a VolumeSnapshot that would be tried for ever, and would keep its claim from being deleted.
// The operator then clears the backup, unless the target shows that it has just been finished.
func (t *taker) giveUp(ctx context.Context, m *member) error {
	return kube.Remove(ctx, t.API.Snapshots.VolumeSnapshots(t.Namespace),
		metav1.ObjectMeta{Name: m.snapshot.Name, UID: m.snapshot.UID})
}
