package status

import (
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/rebind"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

func (c boundClaim) about() string { return nameOfClaim(c.Namespace, c.Name) }

// args names the claim on a command line.
func (c boundClaim) args() string { return "-n " + c.Namespace + " " + c.Name }

func madeByHawser(claim *corev1.PersistentVolumeClaim) bool {
	return wellknown.IsDriver(claim.Annotations["volume.kubernetes.io/storage-provisioner"])
}

func isPending(claim corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimPending && madeByHawser(&claim)
}

func isHeld(claim *corev1.PersistentVolumeClaim) bool {
	return claim.DeletionTimestamp != nil && slices.Contains(claim.Finalizers, mover.Finalizer)
}

func (s *collector) checkClaims() {
	for _, claim := range s.claims {
		about := nameOfClaim(claim.Namespace, claim.Name)
		if claim.Labels[wellknown.NameLabel] == mover.Name {
			s.Work = append(s.Work, Work{What: "Move", About: about, Began: claim.CreationTimestamp.Time})
		}
		switch warning := s.warnings[claim.UID]; {
		case isHeld(&claim):
			s.add(about, "Moving", "if the move, restore, drain or recover that holds it has stopped, run that "+
				"command again with --apply; to give it up, kubectl hawser move -n "+claim.Namespace+" "+claim.Name+
				" --abort; do not remove the claim's finalizer",
				"pods have been kept off it for %s, while it gets another volume", age(claim.DeletionTimestamp.Time))
		case claim.Status.Phase == corev1.ClaimLost && claim.DeletionTimestamp == nil && s.hadOurVolume(&claim):
			s.add(about, "ClaimLost", "if kubectl hawser orphans lists its volume, make the PersistentVolume that "+
				"--adopt ID prints, and make the claim again as that says; otherwise restore a backup of "+
				"kubectl hawser backup list", "its PersistentVolume %s is deleted, or bound to another claim",
				claim.Spec.VolumeName)
		case isPending(claim) && warning != nil && !s.busy[about]:
			s.add(about, "ClaimPending", s.cureOfCall(warning.Message, "provisioner"), "%s", warning.Message)
		}
	}
}

// cureOfCall is for a call that a sidecar repeats until it succeeds, given the error that Kubernetes has passed on.
func (s *collector) cureOfCall(failure, sidecar string) string {
	cure := "first cure any problem that is listed for its class, store, node or target; kubectl -n " + s.Namespace +
		" logs statefulset/hawser-controller -c local-" + sidecar + " (or network-" + sidecar + ") shows each try"
	if strings.Contains(failure, "code = ResourceExhausted") {
		cure = "make room where the message says: " + adminapi.FullCure
	}
	return cure + "; it is tried again by itself"
}

// podsByClaim has the running pods of each claim, by nameOfClaim.
type podsByClaim map[string][]*corev1.Pod

// sharing returns a claim, and the other claims of its pods.
func (u podsByClaim) sharing(about string) []string {
	all := []string{about}
	for _, pod := range u[about] {
		for _, claim := range kube.ClaimsOf(pod) {
			all = append(all, nameOfClaim(pod.Namespace, claim))
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// readUsers lists pods only where a claim's data may hang on one.
func (s *collector) readUsers(ctx context.Context) (podsByClaim, error) {
	fragile, namespaces := map[string]bool{}, map[string]bool{}
	for _, p := range s.Problems {
		fragile[subjectOf(p)] = fragile[subjectOf(p)] || hangsOnPod(p)
	}
	var namespace string
	for _, c := range s.bound {
		if fragile[c.about()] || snapshots.DeletedInUse(c.PersistentVolumeClaim) {
			namespace, namespaces[c.Namespace] = c.Namespace, true
		}
	}
	users := podsByClaim{}
	if len(namespaces) == 0 {
		return users, nil
	} else if len(namespaces) > 1 {
		namespace = metav1.NamespaceAll
	}
	return users, kube.Each(ctx, s.api.Pods(namespace), cached, func(pod *corev1.Pod) error {
		if namespaces[pod.Namespace] && pod.Spec.NodeName != "" && pod.DeletionTimestamp == nil && !kube.Finished(pod) {
			for _, claim := range kube.ClaimsOf(pod) {
				about := nameOfClaim(pod.Namespace, claim)
				users[about] = append(users[about], pod)
			}
		}
		return nil
	})
}

// checkDeleted reports the claims that stay only until a running pod stops.
func (s *collector) checkDeleted(users podsByClaim) {
	for _, c := range s.bound {
		var pods []string
		for _, pod := range users[c.about()] {
			pods = append(pods, pod.Name)
		}
		if len(pods) > 0 && snapshots.DeletedInUse(c.PersistentVolumeClaim) {
			s.addDeleted(c, pods)
		}
	}
}

// addDeleted has the volume reserved before the pod stops, or else a StatefulSet would make an empty claim at once.
func (s *collector) addDeleted(c boundClaim, pods []string) {
	reserve := fmt.Sprintf(retainPatch, c.volume.Name, `,"claimRef":{"uid":null,"resourceVersion":null}`)
	cure := fmt.Sprintf("when its pods can restart, reserve the volume for the next claim of that name: %s; "+
		"do so for each such claim of theirs, and then: kubectl -n %s delete pod %s; a StatefulSet makes the claim "+
		"again, and otherwise apply its manifest again", reserve, c.Namespace, strings.Join(pods, " "))
	if c.volume.DeletionTimestamp != nil { // it would go the moment that it was no longer bound
		cure = "its PersistentVolume is deleted too, so when its pods can stop, and the volume of each such claim of " +
			"theirs has the policy Retain, scale their workload to 0; " + howToReplaceVolume(c.volume)
	}
	fate := "it goes, and its pods do not get its data back unless the volume is reserved"
	if !rebind.Retained(c.volume) {
		cure, fate = "keep the data now: "+fmt.Sprintf(retainPatch, c.volume.Name, "")+"; "+cure, "it goes, AND ITS DATA TOO"
	}
	s.add(c.about(), claimDeleted, cure, "it was deleted %s ago; when the pod %s is replaced or deleted, %s",
		age(c.DeletionTimestamp.Time), driverpod.Some(pods), fate)
}
