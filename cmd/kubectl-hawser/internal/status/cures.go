package status

import (
	"cmp"
	"strings"

	"github.com/hawser-csi/hawser/internal/kube/driverpod"
)

const (
	claimDeleted = "ClaimDeleted"

	putStoreBack = "put the store back in the values, and upgrade; a helm rollback may have dropped it"
	// restart is in each cure that stops a claim's pod.
	restart = "restart its pod"
	// copyOut is for a file that only its open loop device still keeps.
	copyOut = "do not stop its pod, which may have the last copy open: first dump or copy the data out through the " +
		"pod, with kubectl exec or kubectl cp; then "
	restoreIt = "kubectl hawser restore " + theClaim + ", which keeps the old volume"
	// theClaim stands in a cure for the arguments that name the claim.
	theClaim = "-n NAMESPACE CLAIM"
)

// healthCures has a cure for each reason that a node can report of a volume.
var healthCures = map[string]string{
	"MountLost":          restart + ", unless that is starting or stopping just now",
	"DeviceMissing":      "reconnect the disk or the target on that node, then " + restart,
	"MountBroken":        "mend the fault that dmesg on that node shows, then " + restart,
	"FilesystemReadOnly": "mend the fault that dmesg on that node shows, then " + restart,
	"FilesystemErrors":   "mend the fault that dmesg on that node shows, then " + restart,
	"Frozen":             "start Hawser's pod on that node, which thaws it",
	"LimitLost":          restart,
	"PreviousPassphrase": "keep previousPassphrase in its Secret, and " + restart,
	"StaleHandle":        "restore its directory on the server, then " + restart,
	"NotResponding":      "start its server, or restore the network between that and the node",
	"StoreNotConfigured": putStoreBack,
	"RecordDamaged":      "put that file back from a backup of the node; or drain the node, remove the file, and reboot",

	"BackingFileMissing":   copyOut + "put the file back, or " + restoreIt,
	"BackingFileTruncated": copyOut + restoreIt,
	"BackingFileReplaced":  copyOut + "stop the pod, and it gets the new image",
	"VolumeNotInStore":     copyOut + "mount the store's disk on that node again, or put the volume's record back",
	"NoDirectIO": "no data is at risk; to end the double caching, kubectl hawser move " + theClaim +
		" --to-class CLASS, with a class that has " +
		`sectorSize: "4096", if its application can use such sectors`,
	"PoolNearlyFull": "on that node, lvextend -L +SIZE GROUP/POOL",
	"PoolFull":       "on that node, free or enlarge the store's disk; for a thin pool, lvextend -L +SIZE GROUP/POOL",
	"PoolFailed":     "on that node, see lvs -a and dmesg, and reconnect any missing disk; do not remove the pool",

	"PathFailed":      "restore the network to those portals; the paths come back by themselves",
	"ReservationLost": "another node has the LUN now, so " + restart,
	"DuplicateWWID":   "give each LUN a serial number of its own on the target, while the pods of both are stopped",
	"ClientRefused":   restart + ", which gets a new client",
	"NotMapped":       "start the SDC on that node, and restore its network to the array; then " + restart,

	"VolumeMissing":       "restore it with pxctl if Portworx has a copy, or else " + restoreIt,
	"PortworxUnreachable": "run pxctl status on that node, and start Portworx or renew the store's token",
	"DatasetMoved":        restart,
	"DatasetNotMounted":   "start flocker-dataset-agent on that node",
}

// cureFor takes what nameOf calls the volume.
func cureFor(reason, about string, server driverpod.Server) string {
	cure := cmp.Or(healthCures[reason], driverpod.SeeLogs(server.Pod))
	if claim, isClaim := strings.CutPrefix(about, "claim "); isClaim {
		cure = strings.Replace(cure, restart, restart+" (kubectl describe pvc "+theClaim+" names it)", 1)
		cure = strings.ReplaceAll(cure, theClaim, "-n "+strings.Replace(claim, "/", " ", 1))
	}
	return cure
}

// subjectOf leaves out the node that has reported a problem.
func subjectOf(p driverpod.Problem) string {
	subject, _, _ := strings.Cut(p.About, " on ")
	return subject
}

// hangsOnPod reports whether a claim's data goes when its pod stops. Each such cure starts by making the data safe.
func hangsOnPod(p driverpod.Problem) bool {
	return p.Reason == claimDeleted || strings.HasPrefix(p.Cure, copyOut)
}

// orderCures keeps one problem's cure from stopping a pod on which another's data hangs, be it of another claim.
func (s *collector) orderCures(users podsByClaim) {
	fragile := map[string][]driverpod.Problem{}
	for _, p := range s.Problems {
		if hangsOnPod(p) {
			fragile[subjectOf(p)] = append(fragile[subjectOf(p)], p)
		}
	}
	for i, p := range s.Problems {
		var first []string
		for _, subject := range users.sharing(subjectOf(p)) {
			for _, other := range fragile[subject] {
				// The cure of a deleted claim already covers the pod's other deleted claims.
				if other.Reason != p.Reason || p.Reason != claimDeleted && subject != subjectOf(p) {
					first = append(first, other.Reason+" of "+subject)
				}
			}
		}
		if len(first) > 0 {
			s.Problems[i].Cure = "a pod that stops may lose data, so first save the data as told for " +
				strings.Join(first, " and ") + "; then " + p.Cure
		}
	}
}
