//go:build cluster

package scale

import (
	"crypto/sha256"
	"encoding/base32"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/base/csiid"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/fencing"
	"github.com/hawser-csi/hawser/internal/kube/snapshots"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

const (
	claimsPerNode, replicas = 20, 4
	// lostNode is lost from the start. failingNode is lost later, and its claims have standbys on standbyNode.
	lostNode, failingNode, standbyNode = 0, 1, 7
	gibibyte                           = 1 << 30
)

type object interface {
	runtime.Object
	metav1.Object
}

// world is a cluster's objects, with what its drivers and its backup target would say of them.
//
// Its claims belong to StatefulSets of four replicas. A third are in the namespace "large", and the rest in
// namespaces of eighty. A seventh of the StatefulSets use a network store, and a quarter of the others have two
// claims in each pod. Each claim has a backup, and a tenth have an older one too.
type world struct {
	began       time.Time
	nodes       int
	standbyPort int
	objects     []object

	filesystems map[string][]adminapi.Filesystem // by driver and node
	items       map[string][]adminapi.Item       // by driver
	backups     []backup.Backup
	standbys    []adminapi.Standby
	// These count the claims that can be backed up, the older backups, and the failing node's pods of either kind.
	reachable, older, toMove, toPromote int
}

func nodeName(i int) string { return fmt.Sprintf("node-%03d", i) }

func digest(seed ...any) string {
	sum := sha256.Sum256(fmt.Append(nil, seed...))
	return strings.ToLower(base32.StdEncoding.EncodeToString(sum[:15]))
}

func uidOf(seed ...any) types.UID {
	sum := sha256.Sum256(fmt.Append(nil, seed...))
	return types.UID(fmt.Sprintf("%x-%x-%x-%x-%x", sum[:4], sum[4:6], sum[6:8], sum[8:10], sum[10:16]))
}

// templates has each template as JSON, which is much faster to read than YAML.
var templates = map[string]string{}

// add makes an object from YAML in which each "$KEY" stands for the value that follows KEY among the pairs.
func add[T any, P interface {
	*T
	object
}](w *world, namespace, name, template string, pairs ...string) P {
	if templates[template] == "" {
		text, err := yaml.YAMLToJSON([]byte(strings.ReplaceAll(template, "\t", " ")))
		if err != nil {
			panic(fmt.Sprint(err, template))
		}
		templates[template] = string(text)
	}
	text := strings.ReplaceAll(templates[template], "$NAME", name)
	for i := 0; i < len(pairs); i += 2 {
		text = strings.ReplaceAll(text, "$"+pairs[i], pairs[i+1])
	}
	made := P(new(T))
	if err := json.Unmarshal([]byte(text), made); err != nil {
		panic(fmt.Sprint(err, text))
	}
	made.SetNamespace(namespace)
	made.SetName(name)
	made.SetUID(uidOf(fmt.Sprintf("%T", made), namespace, name))
	made.SetCreationTimestamp(metav1.NewTime(w.began.Add(-720 * time.Hour)))
	made.SetGeneration(1)
	w.objects = append(w.objects, made)
	return made
}

func newWorld(claims, standbyPort int) *world {
	w := &world{
		began: time.Now().Truncate(time.Second), nodes: claims / claimsPerNode, standbyPort: standbyPort,
		filesystems: map[string][]adminapi.Filesystem{}, items: map[string][]adminapi.Item{},
	}
	w.addRelease()
	for i := range w.nodes {
		w.addNode(i)
	}
	namespaces := map[string]bool{}
	for set, made := 0, 0; made < claims; set++ {
		namespace := fmt.Sprint("team-", set/24)
		if set%3 == 0 {
			namespace = "large"
		}
		if !namespaces[namespace] {
			namespaces[namespace] = true
			add[corev1.Namespace](w, "", namespace, `{status: {phase: Active}}`)
		}
		made += w.addStatefulSet(namespace, set)
	}
	for i := range claims / 10 {
		name := fmt.Sprint("share-", i)
		add[corev1.PersistentVolume](w, "", name, `{spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteMany],
			nfs: {server: nas.test, path: /export/$NAME}}, status: {phase: Available}}`)
		w.items[wellknown.LocalDriver] = append(w.items[wellknown.LocalDriver], adminapi.Item{
			ID: "v1:disk:image-" + digest(name) + csiid.NodeSuffix(nodeName(2)), Size: gibibyte, Node: nodeName(2),
			Claim: "large/deleted-" + name, Path: "/var/lib/hawser/disk/" + digest(name), Owner: adminapi.ThisCluster,
		})
	}
	return w
}

var roles = map[string]string{wellknown.LocalDriver: "local", wellknown.NetworkDriver: "network"}

func (w *world) addRelease() {
	add[corev1.Namespace](w, "", wellknown.PromotionsNamespace, `{status: {phase: Active}}`)
	for driver, role := range roles {
		add[storagev1.CSIDriver](w, "", driver, `{metadata: {annotations: {csi.hawser.io/namespace: kube-system}}}`)
		add[storagev1.StorageClass](w, "", role, `{provisioner: $DRIVER, parameters: {store: disk},
			volumeBindingMode: WaitForFirstConsumer}`, "DRIVER", driver)
		add[snapshots.Class](w, "", snapshots.ChartClass(driver, "far"),
			`{driver: $DRIVER, deletionPolicy: Retain, parameters: {backupTo: far}}`, "DRIVER", driver)
	}
	controller := w.addDriverPod("hawser-controller-0", "controller", 4)
	controller.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "local", ContainerPort: int32(w.standbyPort)}}
	controller.Spec.Containers = append(controller.Spec.Containers, corev1.Container{Name: "local-snapshotter"})
	operator := w.addDriverPod("hawser-operator-0", "operator", 4)
	operator.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "backups", ContainerPort: 9828}}
	add[corev1.ServiceAccount](w, "kube-system", "hawser-operator", `{}`)
	add[corev1.Secret](w, "kube-system", adminapi.MetricsSecret, `{}`).Data = map[string][]byte{"token": []byte(token)}
}

const podStatus = `status: {phase: Running, podIP: 127.0.0.1, hostIP: 127.0.0.1, qosClass: Burstable, conditions: [
	{type: PodReadyToStartContainers, status: "True"}, {type: Initialized, status: "True"}, {type: Ready, status: "True"},
	{type: ContainersReady, status: "True"}, {type: PodScheduled, status: "True"}]}`

// start gives a pod its node, and the status of its containers.
func (w *world) start(pod *corev1.Pod, node int) {
	pod.Spec.NodeName = nodeName(node)
	for _, c := range pod.Spec.Containers {
		pod.Status.ContainerStatuses = append(pod.Status.ContainerStatuses, corev1.ContainerStatus{
			Name: c.Name, Ready: true, Image: c.Image, ImageID: c.Image + "@sha256:" + strings.Repeat("5a", 32),
			ContainerID: "containerd://" + digest(pod.UID, c.Name) + digest(pod.UID),
			State:       corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: pod.CreationTimestamp}},
		})
	}
	if node == lostNode {
		pod.Status.Conditions[2].Status = corev1.ConditionFalse
	}
}

func (w *world) addDriverPod(name, component string, node int) *corev1.Pod {
	const container = `image: "hawser:test", args: [serve, --mode=node, --config=/etc/hawser/config/config.yaml],
		resources: {requests: {cpu: 10m, memory: 48Mi}}, volumeMounts: [{name: far, mountPath: /etc/hawser/backups/far},
		{name: kubelet, mountPath: /var/lib/kubelet}, {name: dev, mountPath: /dev}, {name: sys, mountPath: /sys},
		{name: state, mountPath: /var/lib/hawser}, {name: modules, mountPath: /lib/modules}]`
	pod := add[corev1.Pod](w, "kube-system", name, `{metadata: {labels: {app.kubernetes.io/name: hawser,
		app.kubernetes.io/component: $COMPONENT}}, spec: {containers: [{name: local, `+container+`},
		{name: network, `+container+`}], volumes: [{name: far, emptyDir: {}},
		{name: kubelet, hostPath: {path: /var/lib/kubelet}}, {name: dev, hostPath: {path: /dev}},
		{name: sys, hostPath: {path: /sys}}, {name: state, hostPath: {path: /var/lib/hawser}},
		{name: modules, hostPath: {path: /lib/modules}}]}, `+podStatus+`}`, "COMPONENT", component)
	w.start(pod, node)
	return pod
}

func (w *world) addNode(i int) {
	name := nodeName(i)
	node := add[corev1.Node](w, "", name, `{metadata: {labels: {kubernetes.io/hostname: $NAME, kubernetes.io/os: linux,
		kubernetes.io/arch: amd64, topology.kubernetes.io/zone: zone-$ZONE, local.csi.hawser.io/node: $NAME}},
		status: {allocatable: {cpu: "32", memory: 128Gi, pods: "110"}, capacity: {cpu: "32", memory: 128Gi, pods: "110"},
		addresses: [{type: InternalIP, address: 127.0.0.1}], conditions: [{type: Ready, status: "True"},
		{type: MemoryPressure, status: "False"}, {type: DiskPressure, status: "False"},
		{type: PIDPressure, status: "False"}]}}`, "ZONE", fmt.Sprint(i%3))
	for image := range 30 {
		node.Status.Images = append(node.Status.Images, corev1.ContainerImage{SizeBytes: 1 << 27, Names: []string{
			fmt.Sprintf("images.test/application-%d@sha256:%064d", image, 0), fmt.Sprintf("images.test/application-%d:1", image),
		}})
	}
	if i == lostNode {
		node.Status.Conditions[0].Status = corev1.ConditionUnknown
		node.Status.Conditions[0].LastTransitionTime = metav1.NewTime(w.began.Add(-time.Hour))
	}
	add[coordinationv1.Lease](w, corev1.NamespaceNodeLease, name, `{spec: {holderIdentity: $NAME,
		leaseDurationSeconds: 40}}`).Spec.RenewTime = new(metav1.NewMicroTime(w.began))
	add[storagev1.CSIStorageCapacity](w, "kube-system", name, `{storageClassName: local, capacity: 2Ti,
		nodeTopology: {matchLabels: {local.csi.hawser.io/node: $NAME}}}`)
	w.addDriverPod("hawser-"+name, "node", i)
}

const (
	claimSpec = `storageClassName: $CLASS, accessModes: [ReadWriteOnce], volumeMode: Filesystem,
		resources: {requests: {storage: 10Gi}}`
	podSpec = `spec: {containers: [{name: db, image: "images.test/database:17", ports: [{name: sql, containerPort: 5432}],
		env: [{name: DATA, value: /data/db}, {name: CLUSTER, value: $APP}, {name: MAX_CONNECTIONS, value: "200"}],
		resources: {requests: {cpu: 250m, memory: 1Gi}, limits: {memory: 2Gi}},
		readinessProbe: {tcpSocket: {port: sql}}, volumeMounts: [{name: data, mountPath: /data}]}],
		volumes: [{name: token, projected: {sources: [{serviceAccountToken: {path: token}},
		{configMap: {name: kube-root-ca.crt}}]}}],
		affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution: [
		{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: $APP}}}]}}}`
)

// place is where a claim is.
type place struct {
	namespace, app, driver string
	node                   int
}

// addStatefulSet returns how many claims it has made.
func (w *world) addStatefulSet(namespace string, number int) int {
	at, volumes := place{namespace: namespace, app: fmt.Sprint("db", number), driver: wellknown.LocalDriver}, []string{"data"}
	if number%7 == 6 {
		at.driver = wellknown.NetworkDriver
	} else if number%4 == 3 {
		volumes = append(volumes, "wal")
	}
	set := add[appsv1.StatefulSet](w, namespace, at.app, `{spec: {replicas: 4, selector: {matchLabels: {app: $APP}},
		template: {metadata: {labels: {app: $APP}}, `+podSpec+`}, volumeClaimTemplates: [
		{metadata: {name: data}, spec: {`+claimSpec+`}}, {metadata: {name: wal}, spec: {`+claimSpec+`}}]}}`,
		"APP", at.app, "CLASS", roles[at.driver])
	set.Spec.VolumeClaimTemplates = set.Spec.VolumeClaimTemplates[:len(volumes)]
	for replica := range replicas {
		at.node = (number*replicas + replica) % w.nodes
		pod := add[corev1.Pod](w, namespace, fmt.Sprint(at.app, "-", replica), `{metadata: {labels: {app: $APP,
			statefulset.kubernetes.io/pod-name: $NAME}}, `+podSpec+`, `+podStatus+`}`, "APP", at.app)
		pod.OwnerReferences = []metav1.OwnerReference{
			*metav1.NewControllerRef(set, appsv1.SchemeGroupVersion.WithKind("StatefulSet")),
		}
		w.start(pod, at.node)
		for _, volume := range volumes {
			claim, id := w.addClaim(at, volume+"-"+pod.Name, pod.Name)
			pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: volume, VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
			}})
			members := backup.Membership{Name: digest(pod.UID)[:11], Members: len(volumes), Node: pod.Spec.NodeName}
			w.addBackup(at, claim, id, members, 2)
			if number%10 == 0 {
				w.addBackup(at, claim, id, members, 1)
				w.older++
			}
			if number%50 == 1 {
				_, handle, _ := csiid.Volume.Parse(id)
				w.addSnapshot(at, claim, claim.Name+"-plain", id, "s1:disk:"+handle+"_1", w.began.Add(-50*time.Hour))
			}
		}
		if at.node == failingNode && at.driver == wellknown.LocalDriver {
			w.toPromote++
		} else if at.node == failingNode {
			w.toMove++
		}
	}
	return replicas * len(volumes)
}

func (w *world) addClaim(at place, name, pod string) (_ *corev1.PersistentVolumeClaim, id string) {
	node, local := nodeName(at.node), at.driver == wellknown.LocalDriver
	claim := add[corev1.PersistentVolumeClaim](w, at.namespace, name, `{metadata: {labels: {app: $APP, backup: "yes"},
		annotations: {pv.kubernetes.io/bind-completed: "yes", pv.kubernetes.io/bound-by-controller: "yes",
		volume.beta.kubernetes.io/storage-provisioner: $DRIVER, volume.kubernetes.io/storage-provisioner: $DRIVER,
		volume.kubernetes.io/selected-node: $NODE}, finalizers: [kubernetes.io/pvc-protection]}, spec: {`+claimSpec+`},
		status: {phase: Bound, accessModes: [ReadWriteOnce], capacity: {storage: 10Gi}}}`,
		"APP", at.app, "CLASS", roles[at.driver], "DRIVER", at.driver, "NODE", node)
	claim.Spec.VolumeName, id = "pvc-"+string(claim.UID), "v1:disk:image-"+digest(claim.UID)
	if local {
		id += csiid.NodeSuffix(node)
	}
	pv := add[corev1.PersistentVolume](w, "", claim.Spec.VolumeName, `{metadata: {annotations: {
		pv.kubernetes.io/provisioned-by: $DRIVER, volume.kubernetes.io/provisioner-deletion-secret-name: "",
		volume.kubernetes.io/provisioner-deletion-secret-namespace: ""},
		finalizers: [external-provisioner.volume.kubernetes.io/finalizer, kubernetes.io/pv-protection]},
		spec: {storageClassName: $CLASS, accessModes: [ReadWriteOnce], volumeMode: Filesystem, capacity: {storage: 10Gi},
		persistentVolumeReclaimPolicy: Delete, csi: {driver: $DRIVER, volumeHandle: $ID, fsType: ext4,
		volumeAttributes: {storage.kubernetes.io/csiProvisionerIdentity: 1767225600000-8081-$DRIVER}},
		nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [
		{key: local.csi.hawser.io/node, operator: In, values: [$NODE]}]}]}}}, status: {phase: Bound}}`,
		"CLASS", roles[at.driver], "DRIVER", at.driver, "NODE", node, "ID", id)
	pv.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: at.namespace, Name: name, UID: claim.UID,
	}
	switch {
	case !local:
		pv.Spec.NodeAffinity = nil
		add[storagev1.VolumeAttachment](w, "", fencing.AttachmentName(id, at.driver, node), `{spec: {attacher: $DRIVER,
			nodeName: $NODE, source: {persistentVolumeName: $VOLUME}}, status: {attached: true,
			attachmentMetadata: {csi.hawser.io/fences: "true"}}}`, "DRIVER", at.driver, "NODE", node, "VOLUME", pv.Name)
	case at.node == failingNode:
		claim.Annotations[wellknown.PromoteStandby] = "true"
		w.standbys = append(w.standbys, adminapi.Standby{
			Volume: id, Source: node, Node: nodeName(standbyNode), Set: at.namespace + pod, Size: 10 * gibibyte,
			Every: 10 * time.Second, Lag: 5 * time.Second, Whole: true,
		})
	}
	if !local || at.node > failingNode {
		w.reachable++
	}
	w.filesystems[at.driver+node] = append(w.filesystems[at.driver+node],
		adminapi.Filesystem{ID: id, Used: 4 * gibibyte, Available: 6 * gibibyte, Inodes: 0.1})
	w.items[at.driver] = append(w.items[at.driver], adminapi.Item{ID: id, Size: 10 * gibibyte, Node: node})
	return claim, id
}

// addBackup adds one of the schedule "nightly". That with the sequence 2 is two hours old.
func (w *world) addBackup(
	at place, claim *corev1.PersistentVolumeClaim, volume string, set backup.Membership, sequence int,
) {
	made := w.began.Add(time.Duration(24*sequence-50) * time.Hour).UTC()
	b := backup.Backup{
		Target: "far", Repository: "disk." + digest(volume), Namespace: at.namespace, Claim: claim.Name,
		PersistentVolume: claim.Spec.VolumeName, SnapshotNamespace: at.namespace, Volume: volume, Created: made,
		SnapshotName: claim.Name + made.Format("-nightly-20060102-1504"), SizeBytes: 10 * gibibyte, Filesystem: "ext4",
		Verification: backup.Verification{Verified: made, UnreadSince: made},
	}
	b.ID = "b1:far:" + b.Repository + "." + digest(volume, sequence)
	if set.Name += fmt.Sprint(sequence); set.Members > 1 {
		b.SnapshotName += set.Suffix()
		b.Set = &backup.Set{ID: at.namespace + "/" + set.Name, Members: set.Members, Instant: made}
	}
	snapshot, content := w.addSnapshot(at, claim, b.SnapshotName, volume, b.ID, made)
	snapshot.Labels = map[string]string{"csi.hawser.io/schedule": "nightly", snapshots.ClaimLabel: string(claim.UID)}
	content.Labels = map[string]string{
		"csi.hawser.io/schedule": "nightly", snapshots.ClaimLabel: string(claim.UID),
		"csi.hawser.io/sequence": fmt.Sprint(sequence),
	}
	verification, _ := json.Marshal(snapshots.Verification{Verification: b.Verification, Repository: b.Repository})
	content.Annotations = map[string]string{"csi.hawser.io/verification": string(verification)}
	if text, _ := json.Marshal(b.Set); b.Set != nil {
		content.Annotations["csi.hawser.io/set"] = string(text)
	}
	if sequence == 1 { // no controller runs that would remove them
		snapshot.Finalizers, content.Finalizers = nil, nil
	}
	w.backups = append(w.backups, b)
}

func (w *world) addSnapshot(
	at place, claim *corev1.PersistentVolumeClaim, name, volume, id string, made time.Time,
) (*snapshotv1.VolumeSnapshot, *snapshotv1.VolumeSnapshotContent) {
	class := snapshots.ChartClass(at.driver, "far")
	snapshot := add[snapshotv1.VolumeSnapshot](w, at.namespace, name, `{metadata: {finalizers: [
		snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection]},
		spec: {volumeSnapshotClassName: $CLASS, source: {persistentVolumeClaimName: $CLAIM}},
		status: {readyToUse: true, restoreSize: 10Gi}}`, "CLASS", class, "CLAIM", claim.Name)
	content := add[snapshotv1.VolumeSnapshotContent](w, "", "snapcontent-"+string(snapshot.UID), `{metadata: {finalizers: [
		snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection]}, spec: {driver: $DRIVER,
		deletionPolicy: Retain, volumeSnapshotClassName: $CLASS, sourceVolumeMode: Filesystem, source: {volumeHandle: $VOLUME}},
		status: {readyToUse: true, restoreSize: 10737418240, snapshotHandle: $ID}}`,
		"CLASS", class, "DRIVER", at.driver, "VOLUME", volume, "ID", id)
	content.Spec.VolumeSnapshotRef = corev1.ObjectReference{
		APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot", Namespace: at.namespace, Name: name,
		UID: snapshot.UID, ResourceVersion: "123456789",
	}
	when := metav1.NewTime(made)
	snapshot.CreationTimestamp, content.CreationTimestamp = when, when
	snapshot.Status.CreationTime, content.Status.CreationTime = &when, new(made.UnixNano())
	snapshot.Status.BoundVolumeSnapshotContentName = &content.Name
	return snapshot, content
}
