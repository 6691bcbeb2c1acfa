package backups

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/data/mover"
	"github.com/hawser-csi/hawser/internal/kube"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const (
	// lease is how long the Job outlives a plugin that was killed.
	lease = 90 * time.Second
	// stuckLimit is how long the pod may wait while no restore is at work. It exceeds the provisioner's timeout.
	stuckLimit = 5 * time.Minute
	// settlesWithin hides the warnings that Kubernetes gives while the objects are made one after another.
	settlesWithin = 20 * time.Second
	cleanUpLimit  = time.Minute
)

// reader is a backup that is restored for the time of one command.
//
// A Job owns the VolumeSnapshot and the claim, and the plugin keeps moving the Job's deadline. So Kubernetes removes
// them all if the plugin is killed. The operator then deletes the import's content, which owns the temporary class.
// That content's policy is Retain, so none of this can delete the backup.
type reader struct {
	Client
	GetRequest
	log progressLog

	backup backup.Backup
	raw    bool
	// name is that of the Job, the VolumeSnapshot, the claim and any temporary class.
	name                  string
	class, temporaryClass *storagev1.StorageClass
	template              *corev1.Pod

	// These are set as they come to exist.
	job     *batchv1.Job
	content snapshots.Content
	pod     driverpod.Server
}

// plan changes nothing.
func (r *reader) plan(ctx context.Context) error {
	r.name = mover.ReaderName + "-" + strings.ToLower(rand.Text()[:8])
	if r.backup.Damage != "" {
		return fmt.Errorf("the backup is damaged, and cannot be restored: %s", r.backup.Damage)
	} else if found, err := kube.Find(ctx, r.API.CoreV1().Namespaces(), r.Namespace); found == nil {
		return cmp.Or(err, fmt.Errorf("a backup is read only in its own namespace; make that again with "+
			"kubectl create namespace %s", r.Namespace))
	} else if !r.Inherit && !madeIn(found, r.backup) {
		return fmt.Errorf("the backup was made in an earlier namespace %s, or in another cluster's, and the present "+
			"one's users could read all of it meanwhile; if they may, add --inherit", r.Namespace)
	}
	volume, err := r.findVolume(ctx)
	if err != nil {
		return err
	} else if r.class, err = r.chooseClass(ctx, volume); err != nil {
		return err
	} else if _, err := r.server(r.class.Provisioner, r.backup.Target); err != nil {
		return err
	}
	r.temporaryClass = temporaryClass(r.class, r.backup, volume)
	// Some stores do not record whether a volume is raw.
	r.raw = r.backup.Block || volume != nil && ptr.Deref(volume.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	return r.planPod(ctx)
}

// madeIn goes by the time if a backup does not have its namespace's UID.
func madeIn(namespace *corev1.Namespace, b backup.Backup) bool {
	return b.NamespaceUID == string(namespace.UID) ||
		b.NamespaceUID == "" && !b.Created.Before(namespace.CreationTimestamp.Time)
}

func (r *reader) metadata() metav1.ObjectMeta {
	labels := map[string]string{wellknown.NameLabel: mover.ReaderName}
	return metav1.ObjectMeta{Namespace: r.Namespace, Name: r.name, Labels: labels}
}

// start makes the owner of each object before that object, and waits until the pod runs.
func (r *reader) start(ctx context.Context) error {
	r.log.say("start", "Restoring the backup of %s, made at %s, to the temporary claim %s/%s (%s, class %s)",
		claimOf(r.backup), r.backup.Created.UTC().Format(time.RFC3339), r.Namespace, r.name, sizeOf(r.backup), r.class.Name)
	began := time.Now()
	job, err := r.API.BatchV1().Jobs(r.Namespace).Create(ctx, &batchv1.Job{ObjectMeta: r.metadata(), Spec: batchv1.JobSpec{
		ActiveDeadlineSeconds: new(int64(lease.Seconds())), TTLSecondsAfterFinished: new(int32(0)),
		BackoffLimit: new(int32(0)),
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: r.template.Labels, Annotations: r.template.Annotations},
			Spec:       r.template.Spec,
		},
	}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	r.job = job
	go r.renew(ctx, began)
	owned := r.metadata()
	owned.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Name: job.Name, UID: job.UID}}
	if err := r.importBackup(ctx, owned); err != nil {
		return err
	}
	class := r.class.Name
	if r.temporaryClass != nil {
		owner := r.content.Reference()
		r.temporaryClass.ObjectMeta, class = metav1.ObjectMeta{Name: r.name, Labels: r.metadata().Labels}, r.name
		r.temporaryClass.OwnerReferences = []metav1.OwnerReference{
			{APIVersion: owner.APIVersion, Kind: owner.Kind, Name: owner.Name, UID: owner.UID},
		}
		if _, err := r.API.Classes().Create(ctx, r.temporaryClass, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: owned, Spec: corev1.PersistentVolumeClaimSpec{
		StorageClassName: &class, AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources: corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{
			corev1.ResourceStorage: *resource.NewQuantity(max(r.backup.SizeBytes, 1<<20), resource.BinarySI),
		}},
		DataSource: &corev1.TypedLocalObjectReference{
			APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: r.name,
		},
	}}
	if r.raw {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if _, err := r.API.Claims(r.Namespace).Create(ctx, claim, metav1.CreateOptions{}); err != nil {
		return err
	}
	return r.awaitPod(ctx)
}

// importBackup makes an import of its own even if the backup has a VolumeSnapshot. That keeps it from being pruned.
func (r *reader) importBackup(ctx context.Context, owned metav1.ObjectMeta) error {
	contents, err := snapshots.ListContents(ctx, r.API)
	if err != nil {
		return err
	}
	err = snapshots.Import{ObjectMeta: owned, Driver: r.class.Provisioner, Of: r.backup}.Make(ctx, r.API, contents)
	if err != nil {
		return err
	}
	made, err := snapshots.GetSnapshot(ctx, r.API, r.Namespace, r.name)
	if err != nil {
		return err
	}
	content, err := snapshots.GetContent(ctx, r.API, ptr.Deref(made.Spec.Source.VolumeSnapshotContentName, ""))
	// A namespace's users could have replaced the VolumeSnapshot with one that names another's content.
	if err == nil && !content.Dynamic() && content.BoundTo(made) {
		r.content = content
	}
	return err
}

// renew moves the Job's deadline until ctx ends. The deadline counts from the Job's start, so no clock can be wrong.
func (r *reader) renew(ctx context.Context, began time.Time) {
	for poll.Sleep(ctx, lease/6) {
		attempt, cancel := context.WithTimeout(ctx, lease/6)
		deadline := kube.Fields{"activeDeadlineSeconds": int64((time.Since(began) + lease).Seconds())}
		// If every try fails, the pod goes, which the command reports.
		_, _ = kube.MergePatch(attempt, r.API.BatchV1().Jobs(r.Namespace), r.name, kube.Fields{"spec": deadline})
		cancel()
	}
}

func (r *reader) awaitPod(ctx context.Context) error {
	ofJob := metav1.ListOptions{LabelSelector: batchv1.ControllerUidLabel + "=" + string(r.job.UID)}
	looked, working := time.Now(), time.Now()
	return kube.Until(ctx, kube.PollInterval, func() (bool, error) {
		pods, err := kube.List[corev1.Pod](ctx, r.API.Pods(r.Namespace), ofJob)
		var waiting metav1.Object = r.job
		if len(pods) > 0 {
			waiting, r.pod = &pods[0], driverpod.Server{Pod: &pods[0], Container: r.template.Spec.Containers[0]}
			if kube.Finished(&pods[0]) {
				return false, fmt.Errorf("the pod %s has ended%s; the plugin must be of the installed release",
					pods[0].Name, r.API.Obstacle(ctx, waiting))
			} else if r.pod.Running() {
				return true, nil
			}
		}
		if err != nil || time.Since(looked) < progressEvery {
			return false, err
		}
		looked = time.Now()
		obstacle, err := r.obstacle(ctx, waiting)
		switch {
		case err != nil:
			return false, err
		case strings.Contains(obstacle, "code = Aborted"): // the driver's answer while it fills the volume
			working = time.Now()
			_, obstacle, _ = strings.Cut(obstacle, " desc =")
		case time.Since(working) > stuckLimit || strings.Contains(obstacle, "code = InvalidArgument"):
			return false, fmt.Errorf("the backup could not be mounted%s; if the class %s is the cause, give another "+
				"with --class", obstacle, r.class.Name)
		case time.Since(working) < settlesWithin:
			return false, nil
		}
		r.log.say("start", "Waiting for the restore%s", obstacle)
		return false, nil
	})
}

// obstacle is the latest warning about the claim, or once the claim is bound, about what waits for it.
func (r *reader) obstacle(ctx context.Context, waiting metav1.Object) (string, error) {
	claim, err := kube.Get(ctx, r.API.Claims(r.Namespace), r.name)
	if err != nil {
		return "", err
	} else if claim.DeletionTimestamp != nil {
		return "", fmt.Errorf("the temporary claim %s is being deleted", r.name)
	} else if claim.Spec.VolumeName == "" {
		return cmp.Or(r.API.Obstacle(ctx, claim), r.API.Obstacle(ctx, waiting)), nil
	}
	return r.API.Obstacle(ctx, waiting), nil
}

// cleanUp does not fail the command, since the Job's deadline and the operator finish whatever it leaves.
func (r *reader) cleanUp(ctx context.Context) {
	if r.job == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpLimit)
	defer cancel()
	err := kube.IgnoreMissing(r.API.BatchV1().Jobs(r.Namespace).Delete(ctx, r.name,
		metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationBackground)}))
	if r.content.Name != "" {
		err = errors.Join(err, snapshots.Dispose(ctx, r.API, r.content, snapshots.Retain))
	}
	if err != nil {
		r.log.say("end", "What is named %s will go by itself within minutes, since it could not be removed now: %v",
			r.name, err)
	}
}
