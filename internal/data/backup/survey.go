package backup

import (
	"cmp"
	"encoding/json"
	"time"
)

// Provenance is what Kubernetes said of a claim when it was backed up. It is zero if the driver could not ask.
type Provenance struct {
	// Cluster is the UID of kube-system. With NamespaceUID, it tells apart the namespaces that have had one name.
	Cluster      string `json:"cluster,omitempty"`
	NamespaceUID string `json:"namespaceUID,omitempty"`
	// BeganEmpty is when the claim was made, if it got an empty volume although it had not opted out of a restore.
	BeganEmpty time.Time `json:"beganEmpty,omitzero"`
	// Waiting says that the claim had been restored as a part of a set, and another claim of that set had not.
	Waiting bool `json:"waiting,omitempty"`
}

// Subject is the claim of a VolumeSnapshot. A controller adds it to the request's parameters, since a node cannot read
// Kubernetes, and some stores keep no record of a volume's claim.
type Subject struct {
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	Provenance
}

// SubjectKey has the prefix that no class may use, and that nodes of earlier releases ignore.
const SubjectKey = "csi.storage.k8s.io/hawser/subject"

// MemberKey takes the place of SubjectKey for each volume of a group.
func MemberKey(volume string) string { return SubjectKey + "/" + volume }

// Home returns the namespace that asked for the backup. The data belongs there, wherever its volume was made.
func (b Backup) Home() string { return cmp.Or(b.SnapshotNamespace, b.Namespace) }

// SetSubject records the Subject in a request's parameters, if they have one.
func (b *Backup) SetSubject(parameters map[string]string) {
	var s Subject
	if json.Unmarshal([]byte(cmp.Or(parameters[SubjectKey], parameters[MemberKey(b.Volume)])), &s) == nil {
		b.Namespace, b.Claim, b.Provenance = s.Namespace, s.Claim, s.Provenance
	}
}

// SurveyRequest asks what a target holds of one namespace.
type SurveyRequest struct {
	Target    string `json:"target"`
	Namespace string `json:"namespace"`
	// MaxAge is how long ago the listing of the target may have begun.
	MaxAge time.Duration `json:"maxAge"`
}

// Survey is from a listing of a whole target, of which no part that could be the namespace's was unreadable.
type Survey struct {
	// Where names the target's bucket or path.
	Where   string   `json:"where"`
	Backups []Backup `json:"backups"`
	// Homeless is the id of a group's backup whose namespace is unknown, if the target has any.
	Homeless string `json:"homeless,omitempty"`
	// Confirmed says that an administrator has declared the target to be the right one.
	Confirmed bool `json:"confirmed"`
	// Oldest has the time of each Cluster's oldest backup, in any namespace.
	Oldest map[string]time.Time `json:"oldest"`
}
