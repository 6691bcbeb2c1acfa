package move

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

// Pods is the cutover.Copier that runs a pod at either end of each pass.
// Its options apply to the pods of this run, and may differ from the previous run's.
type Pods struct {
	Checksum, Privileged bool
	Image                string
}

// Flags returns the options as flags, each after a space. A run that went on without them would copy less carefully.
func (o *Pods) Flags() (flags string) {
	if o.Checksum {
		flags += " --checksum"
	}
	if o.Privileged {
		flags += " --privileged"
	}
	if o.Image != "" {
		flags += " --image " + o.Image
	}
	return flags
}

// copying is Pods at work on one unit.
type copying struct {
	*Pods
	*cutover.Unit
}

func (c copying) pods() coreclient.PodInterface { return c.API.Pods(c.Namespace) }

// Check refuses a namespace that would not admit the pods.
func (o *Pods) Check(ctx context.Context, u *cutover.Unit) error {
	c := copying{o, u}
	if err := c.findImage(ctx); err != nil {
		return err
	}
	probe := c.receiver(u.Copies()[0], finalPass, "192.0.2.1")
	probe.Name = u.Copies()[0].ObjectName(u.ID) // a move whose journal was deleted may have left its pods
	return c.fit(ctx, probe, 2*len(u.Copies()))
}

// Warm makes the first passes that are still to be made, one claim at a time.
func (o *Pods) Warm(ctx context.Context, u *cutover.Unit) error {
	c := copying{o, u}
	if err := c.findImage(ctx); err != nil {
		return err
	}
	readable, exclusive := c.split()
	if err := cutover.Each(ctx, readable, c.firstPass); err != nil || u.Evict {
		return err // the pods are down for the whole copy of the others, so one pass is the quickest
	}
	return cutover.Each(ctx, exclusive, c.firstPass)
}

// split tells the claims that a sender can have beside their pods from those that it cannot.
func (c copying) split() (readable, exclusive []*cutover.Member) {
	for _, m := range c.Copies() {
		if m.ReadableInUse() {
			readable = append(readable, m)
		} else {
			exclusive = append(exclusive, m)
		}
	}
	return readable, exclusive
}

func (c copying) firstPass(ctx context.Context, m *cutover.Member) error {
	one := []*cutover.Member{m}
	if !m.Warm {
		err := c.removeOutdatedSender(ctx, m, firstPass)
		if err == nil && !m.ReadableInUse() {
			err = c.StopPods(ctx)
		}
		if err == nil {
			err = c.startReceiver(ctx, m, firstPass, false)
		}
		if err == nil {
			err = c.follow(ctx, m, firstPass, false)
		}
		if errors.Is(err, cutover.ErrPassFailed) {
			return errors.Join(err, c.removePods(ctx, one, firstPass))
		} else if err != nil {
			return err
		}
		m.Warm = true
		if err := c.NoteVolume(ctx, m); err != nil {
			return err
		}
	}
	return c.removePods(ctx, one, firstPass)
}

// Arm starts the senders of the final pass, which could not mount a claim that is held. If the pods still run, it
// starts the receivers too, so that no pod has to start while the application is down.
func (o *Pods) Arm(ctx context.Context, u *cutover.Unit) error {
	c := copying{o, u}
	readable, exclusive := c.split()
	err := cutover.Each(ctx, readable, c.createFinalSender)
	if err == nil && u.Evict {
		early := slices.DeleteFunc(slices.Clone(readable), func(m *cutover.Member) bool {
			return slices.Contains(m.Saved.Spec.AccessModes, corev1.ReadWriteMany)
		})
		err = cutover.Each(ctx, early, func(ctx context.Context, m *cutover.Member) error {
			return c.startReceiver(ctx, m, finalPass, true)
		})
		if err == nil {
			err = cutover.Each(ctx, early, func(ctx context.Context, m *cutover.Member) error {
				return c.follow(ctx, m, finalPass, true)
			})
		}
	}
	if err == nil {
		err = cutover.Each(ctx, exclusive, c.createFinalSender)
	}
	if err == nil && len(exclusive) > 0 {
		err = u.StopPods(ctx)
	}
	if err != nil {
		return err
	}
	return cutover.Each(ctx, u.Copies(), func(ctx context.Context, m *cutover.Member) error {
		_, err := c.awaitSender(ctx, m, finalPass)
		return err
	})
}

func (c copying) createFinalSender(ctx context.Context, m *cutover.Member) error {
	if err := c.removeOutdatedSender(ctx, m, finalPass); err != nil {
		return err
	}
	sender, err := kube.Find(ctx, c.pods(), podName(m, sending, finalPass))
	if err != nil || sender != nil {
		return err
	}
	return c.createSender(ctx, m, finalPass)
}

// Final makes the final passes of all the claims at once, or follows those that are under way.
func (o *Pods) Final(ctx context.Context, u *cutover.Unit) error {
	c := copying{o, u}
	err := cutover.Each(ctx, u.Copies(), func(ctx context.Context, m *cutover.Member) error {
		receiver, err := kube.Find(ctx, c.pods(), podName(m, receiving, finalPass))
		if err == nil && receiver == nil {
			return c.startReceiver(ctx, m, finalPass, false)
		} else if err == nil && isGated(receiver) {
			open := kube.Fields{"metadata": kube.Fields{"annotations": kube.Fields{gateKey: "open"}}}
			_, err = kube.MergePatch(ctx, c.pods(), receiver.Name, open)
		}
		return err
	})
	if err != nil {
		return err
	}
	return cutover.Each(ctx, u.Copies(), func(ctx context.Context, m *cutover.Member) error {
		return c.follow(ctx, m, finalPass, false)
	})
}

// Resumable reports whether the final passes can go on. No new pod could read a claim that is held,
// and a pod may have written behind a receiver that began its final pass before the fence.
func (o *Pods) Resumable(ctx context.Context, u *cutover.Unit) (bool, error) {
	c := copying{o, u}
	if err := c.findImage(ctx); err != nil {
		return false, err
	}
	for _, m := range u.Copies() {
		sender, senderErr := kube.Find(ctx, c.pods(), podName(m, sending, finalPass))
		receiver, receiverErr := kube.Find(ctx, c.pods(), podName(m, receiving, finalPass))
		alive := sender != nil && sender.DeletionTimestamp == nil && sender.Status.Phase == corev1.PodRunning
		var resumable bool
		switch {
		case receiver == nil:
			resumable = !m.Locked || alive && !c.isOutdated(sender)
		case isGated(receiver):
			resumable = alive && receiver.DeletionTimestamp == nil && !kube.Finished(receiver)
		default:
			resumable = m.Fenced && (alive || receiver.Status.Phase == corev1.PodSucceeded)
		}
		if err := errors.Join(senderErr, receiverErr); err != nil || !resumable {
			return false, err
		}
	}
	return true, nil
}

// Disarm removes the pods of the final pass.
func (o *Pods) Disarm(ctx context.Context, u *cutover.Unit) error {
	return copying{o, u}.removePods(ctx, u.Copies(), finalPass)
}

// Remove removes the pods of both passes.
func (o *Pods) Remove(ctx context.Context, u *cutover.Unit) error {
	return copying{o, u}.removePods(ctx, u.Copies(), finalPass, firstPass)
}

// isOutdated reports whether a run before an upgrade made a sender. The two ends of a pass must be of one release.
func (c copying) isOutdated(sender *corev1.Pod) bool {
	return sender.Spec.Containers[0].Image != c.Image
}

// removeOutdatedSender removes one that has no receiver yet.
func (c copying) removeOutdatedSender(ctx context.Context, m *cutover.Member, p pass) error {
	sender, senderErr := kube.Find(ctx, c.pods(), podName(m, sending, p))
	receiver, receiverErr := kube.Find(ctx, c.pods(), podName(m, receiving, p))
	err := errors.Join(senderErr, receiverErr)
	if err == nil && sender != nil && receiver == nil && c.isOutdated(sender) {
		return c.removePods(ctx, []*cutover.Member{m}, p)
	}
	return err
}

// podsToCome returns for how many pods of a pass the namespace must have room, from this one on.
func (c copying) podsToCome(m *cutover.Member, r role, p pass) int {
	senders, receivers := 1, 1
	if all := c.Copies(); p == finalPass {
		senders, receivers = len(all)-slices.Index(all, m), len(all)
	}
	if r == receiving {
		return senders
	}
	return senders + receivers
}

func (c copying) createSender(ctx context.Context, m *cutover.Member, p pass) error {
	claim, err := c.Binding(m).CheckBound(ctx)
	if err != nil {
		return err
	} else if claim.DeletionTimestamp != nil {
		return fmt.Errorf("%w: its pod was deleted", cutover.ErrPassFailed)
	}
	users, err := c.Binding(m).Users(ctx)
	if err != nil {
		return err
	}
	return c.createPod(ctx, c.sender(m, p, users), c.podsToCome(m, sending, p))
}

// awaitSender starts the pod that has the old volume, unless that exists, and returns its address.
func (c copying) awaitSender(ctx context.Context, m *cutover.Member, p pass) (address string, err error) {
	err = kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		pod, err := kube.Find(ctx, c.pods(), podName(m, sending, p))
		switch {
		case err != nil:
		case pod == nil:
			err = c.createSender(ctx, m, p)
		case kube.Finished(pod):
			err = failureOf(pod)
		case pod.Status.Phase == corev1.PodRunning && pod.DeletionTimestamp == nil:
			address = pod.Status.PodIP
		default:
			c.Say("Starting the pod %s%s", pod.Name, c.API.Obstacle(ctx, pod))
		}
		return address != "", err
	})
	return address, err
}

// startReceiver starts the pod that has the new volume, unless that exists.
func (c copying) startReceiver(ctx context.Context, m *cutover.Member, p pass, gated bool) error {
	if receiver, err := kube.Find(ctx, c.pods(), podName(m, receiving, p)); err != nil || receiver != nil {
		return err
	}
	address, err := c.awaitSender(ctx, m, p)
	if err != nil {
		return err
	}
	receiver := c.receiver(m, p, address)
	if gated {
		gate(receiver)
	}
	return c.createPod(ctx, receiver, c.podsToCome(m, receiving, p))
}

// follow shows a receiver's progress until it has succeeded, or with gated, until it waits at its gate.
func (c copying) follow(ctx context.Context, m *cutover.Member, p pass, gated bool) error {
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		pod, err := kube.Find(ctx, c.pods(), podName(m, receiving, p))
		switch {
		case err != nil:
			return false, err
		case pod == nil:
			return false, fmt.Errorf("%w: its pod was deleted", cutover.ErrPassFailed)
		case pod.Status.Phase == corev1.PodFailed || isGated(pod) && kube.Finished(pod):
			return false, failureOf(pod)
		case isGated(pod) != gated:
			return false, fmt.Errorf("%w: something else has changed the pod %s", cutover.ErrPassFailed, pod.Name)
		case pod.Status.Phase == corev1.PodPending:
			return false, c.explainStart(ctx, m, pod)
		}
		progress, known := c.progressOf(ctx, pod)
		label, done := string(p)+" pass", pod.Status.Phase == corev1.PodSucceeded
		if gated {
			label, done = "second pass", progress.Waiting || !known
		}
		if len(c.Members) > 1 || c.Kind != cutover.Move {
			label = m.Name() + ": " + label
		}
		m.Bytes = max(m.Bytes, progress.Total)
		c.Bar(label, progress, m.Bytes, done)
		return done, nil
	})
}

func (c copying) explainStart(ctx context.Context, m *cutover.Member, receiver *corev1.Pod) error {
	draft, err := kube.Get(ctx, c.API.Claims(c.Namespace), c.DraftName(m))
	if err != nil {
		return fmt.Errorf("the new volume's claim: %w; use --abort, and start again", err)
	}
	var obstacle string
	if draft.Status.Phase != corev1.ClaimBound {
		obstacle = c.API.Obstacle(ctx, draft)
	}
	if obstacle == "" {
		obstacle = c.API.Obstacle(ctx, receiver)
	}
	c.Say("Starting the pod %s%s", receiver.Name, obstacle)
	return nil
}

// progressOf reads the last line of a pod's log. No copy depends on it, so a failure gives zero progress.
func (c copying) progressOf(ctx context.Context, pod *corev1.Pod) (progress mover.Progress, known bool) {
	request := c.pods().GetLogs(pod.Name, &corev1.PodLogOptions{Container: "mover", TailLines: new(int64(1))})
	line, err := request.DoRaw(ctx)
	if err == nil {
		_ = json.Unmarshal(line, &progress)
	}
	return progress, err == nil
}

func failureOf(pod *corev1.Pod) error {
	why := pod.Status.Message
	for _, container := range pod.Status.ContainerStatuses {
		if end := container.State.Terminated; end != nil && why == "" {
			why = fmt.Sprintf("%s, with the status %d", end.Reason, end.ExitCode)
			if _, said, found := strings.Cut(end.Message, "hawser: "); found {
				why = strings.TrimSpace(said)
			}
		}
	}
	return fmt.Errorf("%w in the pod %s: %s", cutover.ErrPassFailed, pod.Name, bounded.Text(why))
}
