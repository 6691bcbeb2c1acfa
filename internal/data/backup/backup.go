// Package backup is what the driver and its child hawser-backup say to each other. It links no backup library.
package backup

import (
	"regexp"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/csiid"
)

// ID names a backup, and is all that a restore needs beside the config.
type ID struct {
	Target string
	// Store is where the volume was. Repository is a digest of the volume's id, and Name one of the snapshot's name.
	Store, Repository, Name string
}

func (id ID) String() string {
	return csiid.Backup.Encode(id.Target, id.Store+"."+id.Repository+"."+id.Name)
}

// ParseID undoes String.
func ParseID(text string) (id ID, ok bool) {
	target, handle, ok := csiid.Backup.Parse(text)
	parts := strings.Split(handle, ".")
	if !ok || len(parts) != 3 || !csiid.IsStoreName(parts[0]) || !IsDigest(parts[1]) || !IsDigest(parts[2]) {
		return id, false
	}
	return ID{target, parts[0], parts[1], parts[2]}, true
}

// IsDigest reports whether text could be the Repository or the Name of an ID.
var IsDigest = regexp.MustCompile(`^[a-z2-7]{24}$`).MatchString

// Backup is what a target knows of a backup. The target keeps this JSON, and `hawser-backup list` prints it.
type Backup struct {
	ID     string `json:"id"`
	Target string `json:"target"`
	// Repository is the directory of its kopia repository, within the target.
	Repository string `json:"repository"`

	// The claim is unknown for a volume that release 0.1.0 made.
	Namespace         string `json:"namespace,omitempty"`
	Claim             string `json:"claim,omitempty"`
	PersistentVolume  string `json:"persistentVolume,omitempty"`
	SnapshotNamespace string `json:"snapshotNamespace,omitempty"`
	SnapshotName      string `json:"snapshotName,omitempty"`
	// Draft is the claim's name as the volume recorded it, if a move made the volume. NameClaims sets it.
	Draft string `json:"draft,omitempty"`
	// Volume is the CSI id.
	Volume string `json:"volume"`
	Provenance

	Created    time.Time `json:"created"`
	SizeBytes  int64     `json:"sizeBytes"`
	Files      bool      `json:"files"`
	Block      bool      `json:"block"`
	Filesystem string    `json:"filesystem,omitempty"`
	Encrypted  bool      `json:"encrypted"`

	// Set is nil for a backup that was taken alone.
	Set *Set `json:"set,omitempty"`

	// Damage says why the backup cannot be restored, and is empty if nothing is known to be missing or damaged.
	// It is found anew each time that the backup is listed, and the target does not keep it.
	Damage string `json:"damage,omitempty"`
	// These too are found anew. RepositoryBytes is the size of the data of all that were listed from its repository.
	Verification
	RepositoryBytes int64 `json:"repositoryBytes,omitempty"`
}

// GivenUp is in the error of an unfinished backup that no retry can finish, because its snapshot is gone.
// Kubernetes passes on only the text of an error, so schedules look for these words.
const GivenUp = "its temporary snapshot was given up"

// Target is a place for backups: a directory if it has a Path, and otherwise a bucket.
type Target struct {
	Name, SecretDir string
	Path            string
	// ReadOnly means that this cluster only restores from the target.
	ReadOnly bool

	// Host may have a port. Prefix is empty or ends in a slash.
	Host, Bucket, Prefix, Region string
	PlainHTTP, SkipVerify        bool
	Addressing                   Addressing
	// WebIdentity is zero if the Secret has the S3 keys.
	WebIdentity WebIdentity
}

// Addressing says where a request names its bucket.
type Addressing string

// AutoAddressing is VirtualAddressing for the services that are known to want it, and otherwise PathAddressing.
const (
	AutoAddressing    Addressing = "auto"
	PathAddressing    Addressing = "path"
	VirtualAddressing Addressing = "virtual"
)

// WebIdentity has an STS Endpoint exchange the token in TokenFile for temporary S3 keys. Some servers need no Role.
type WebIdentity struct{ Endpoint, Role, TokenFile string }

// Where names the target in messages.
func (t Target) Where() string {
	if t.Path != "" {
		return t.Path
	}
	return t.Host + "/" + t.Bucket + "/" + t.Prefix
}

// Verb is what the child is to do.
type Verb string

// The verbs. Each but Restore answers with a Reply.
const (
	// Prepare makes the ID's repository if need be, and lists it. Find gives the one backup.
	Prepare Verb = "prepare"
	Find    Verb = "find"
	// Store reads a stream of package transfer, and Restore writes one.
	Store    Verb = "store"
	Restore  Verb = "restore"
	Delete   Verb = "delete"
	Maintain Verb = "maintain"
	// List gives every backup in the target, and says whether the target is confirmed.
	List Verb = "list"
	// Reach tries the target's keys and passphrase, and whether it can be written.
	Reach Verb = "reach"
)

// Request is the child's one argument. It holds no secret.
type Request struct {
	Verb   Verb
	Target Target
	// Dir belongs to the child, and lasts from one run to the next.
	Dir string
	ID  ID
	// Backup describes what to Store. Base names the backup that a stream of changes starts from.
	Backup Backup
	Base   string
}
