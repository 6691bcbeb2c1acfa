package swap

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const pollInterval = 500 * time.Millisecond

// job is the swap of one object. Each step is chosen from what the cluster shows, never from what an earlier one did,
// so a job can start from wherever another was killed.
type job struct {
	*Swapper
	name      string
	saved     *Saved
	direction direction
	lastSaid  string
}

// state is where a step has left a job.
type state int

const (
	waiting state = iota
	advanced
	done
)

func (j *job) run(ctx context.Context) error {
	step := j.classStep
	if j.saved.Volume != nil {
		step = j.volumeStep
	}
	if err := j.repeat(ctx, step); err != nil {
		return err
	}
	if !j.saved.Underway {
		return nil
	}
	return j.saved.write(false)
}

func (j *job) repeat(ctx context.Context, step func(context.Context) (state, error)) error {
	ctx, cancel := context.WithTimeout(ctx, j.timeout)
	defer cancel()
	for {
		now, err := step(ctx)
		switch {
		case err == nil && now == done:
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("%w after %q; raise --timeout if the cluster is slow", context.Cause(ctx),
				cmp.Or(j.lastSaid, "start"))
		case err == nil && now == advanced:
		case err == nil || apierrors.IsConflict(err): // a controller changed the object meanwhile, so look again
			select {
			case <-ctx.Done():
			case <-time.After(pollInterval):
			}
		default:
			return err
		}
	}
}

// save comes before each step that takes something away.
func (j *job) save() error {
	first := !j.saved.Underway
	if err := j.saved.write(true); err != nil {
		return fmt.Errorf("cannot save it: %w", err)
	}
	if first {
		j.say("saved in %s", j.saved.path)
	}
	return nil
}

// say shows progress, leaving out repeats.
func (j *job) say(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); text != j.lastSaid {
		j.lastSaid = text
		j.progress.Printf("%s: %s", j.name, text)
	}
}

// did shows a change that was made, or returns the reason why it was not.
func (j *job) did(err error, what string) (state, error) {
	if err != nil {
		return waiting, err
	}
	j.say("%s", what)
	return advanced, nil
}

var (
	errGone     = errors.New("it no longer exists")
	errStranger = errors.New("the object of that name is not the one that was saved")
)

// rebase makes live the form that is to be replaced, and carries over to the other whatever has changed since
// the pair was made, such as a new size, label or claim.
func (p *Pair[T]) rebase(d direction, live *T) error {
	from, to := p.ends(d)
	var texts [3][]byte
	for i, form := range []*T{from, to, live} {
		text, err := json.Marshal(form)
		if err != nil {
			return err
		}
		// Where one form has no annotations, the patch must still take away single ones, and not the whole map.
		if texts[i], err = jsonpatch.MergePatch([]byte(`{"metadata":{"annotations":{}}}`), text); err != nil {
			return err
		}
	}
	conversion, err := jsonpatch.CreateMergePatch(texts[0], texts[1])
	if err != nil {
		return err
	}
	converted, err := jsonpatch.MergePatch(texts[2], conversion)
	if err != nil {
		return err
	}
	*from, *to = *live, *new(T)
	return json.Unmarshal(converted, to)
}

// exactly makes a deletion fail if the object has changed since it was saved.
func exactly(live metav1.Object) metav1.DeleteOptions {
	return metav1.DeleteOptions{Preconditions: &metav1.Preconditions{
		UID: new(live.GetUID()), ResourceVersion: new(live.GetResourceVersion()),
	}}
}

var dryRun = metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}

// acceptable reads the answer to a dry run of creating an object whose name is still taken.
// The API server says so only after its checks of permission, validity and admission.
func acceptable(err error) error {
	if err == nil || apierrors.IsAlreadyExists(err) {
		return nil
	}
	return fmt.Errorf("the cluster would refuse its replacement: %w", err)
}
