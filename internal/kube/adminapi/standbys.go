package adminapi

import "time"

// The methods for standbys, which only a controller answers. Any replica will do, and each call may be repeated.
// All take a StandbyRequest and give Standbys.
const (
	// ListStandbys gives the standbys of the Volumes, or of all volumes if the request names none.
	ListStandbys Method = "ListStandbys"
	// SealStandbys stops the standbys of the Volumes from changing, all on one node and at one instant, or none.
	// The controller then neither replaces nor deletes them, unless the Volumes' pod runs on for long after the call.
	SealStandbys Method = "SealStandbys"
	// UnsealStandbys lets the sealed standbys of the Volumes follow their volumes again.
	UnsealStandbys Method = "UnsealStandbys"
	// KeepStandbys has the Node keep standbys of the Volumes, as one set, whatever their classes say.
	// It returns once their space is admitted.
	KeepStandbys Method = "KeepStandbys"
	// UpdateStandbys returns once the Node's standbys of the Volumes hold an instant later than the call's start.
	UpdateStandbys Method = "UpdateStandbys"
	// ReleaseStandbys undoes KeepStandbys, and deletes the sealed standbys of the Volumes if their node still has them.
	ReleaseStandbys Method = "ReleaseStandbys"
)

// StandbyPath is where a controller's HTTP endpoint answers the methods for standbys: over TLS, as a POST to this
// path and the method's name, and only to a client with the controller's certificate.
const StandbyPath = "/v1/standbys/"

// StandbyRequest names standbys.
type StandbyRequest struct {
	// Volumes are the ids of the volumes that the standbys are copies of.
	Volumes []string `json:"volumes,omitempty"`
	// Node has the standbys. Without it, SealStandbys chooses the node whose standbys are sealed, or else newest.
	Node string `json:"node,omitempty"`
	// IfCutOff has SealStandbys fail if the standbys' node can reach the volumes' node.
	IfCutOff bool `json:"ifCutOff,omitempty"`
	// MaxLag, if set, has SealStandbys fail if a lag is greater or in doubt.
	MaxLag time.Duration `json:"maxLag,omitempty"`
}

// Standbys is what the nodes that answer have.
type Standbys struct {
	// Copies has several entries for a volume whose standby is being replaced. The whole ones come first: one that is
	// sealed, then one that has diverged, and then the newest.
	Copies []Standby `json:"copies"`
	// Missing has the volumes that should have a standby, and have none on a node that answers that is whole, follows
	// them, and is one instant with those of their pods' other volumes.
	Missing []MissingStandby `json:"missing,omitempty"`
	// Unasked says why each of the other nodes gave no answer.
	Unasked []string `json:"unasked,omitempty"`
}

// Of returns the first whole standby of the volume.
func (s Standbys) Of(volume string) (_ Standby, found bool) {
	for _, standby := range s.Copies {
		if standby.Volume == volume && standby.Whole {
			return standby, true
		}
	}
	return Standby{}, false
}

// Standby is a copy of a volume on another node.
type Standby struct {
	Volume string `json:"volume"`
	// Claim is a namespace and a name, or empty if the volume was not made for a claim or its node is away.
	Claim string `json:"claim,omitempty"`
	// Node has the standby, and Source the volume.
	Node   string `json:"node"`
	Source string `json:"source"`
	// Set is the same for the standbys on a node that get their passes together.
	Set  string `json:"set,omitempty"`
	Size int64  `json:"sizeBytes"`
	// Every is the time between passes.
	Every time.Duration `json:"every"`
	// Whole is false until the first pass has ended. Only then can the standby be promoted.
	Whole bool `json:"whole"`
	// Instant is by the controller's clock. The standby has every write that was synced before it.
	Instant time.Time `json:"instant,omitzero"`
	// InstantID is the same for standbys that hold one instant. Those of a Set do once they have had a pass together.
	InstantID string `json:"instantID,omitempty"`
	// Lag is the age of the Instant. It goes on growing after the volume's node is lost.
	Lag time.Duration `json:"lag"`
	// LagInDoubt means that the standby's node has booted since the Instant, so that the Lag rests on its wall clock.
	LagInDoubt bool `json:"lagInDoubt,omitempty"`
	Sealed     bool `json:"sealed,omitempty"`
	// PromotedTo is the id of the last volume that was made of the standby.
	PromotedTo string `json:"promotedTo,omitempty"`
	// Diverged means that a volume of the set is missing, is another, or is older than its standby, so passes stop.
	Diverged bool `json:"diverged,omitempty"`
	// OneOff is true of a standby that KeepStandbys asked for.
	OneOff bool `json:"oneOff,omitempty"`
	// Problem says why the last pass failed.
	Problem string `json:"problem,omitempty"`
}

// Late returns by how much the lag exceeds two intervals, if the standby should be following its volume.
func (s Standby) Late() time.Duration {
	if !s.Whole || s.Every == 0 || s.PromotedTo != "" {
		return 0
	}
	return max(0, s.Lag-2*s.Every)
}

// MissingStandby is a volume that would not outlive its node.
type MissingStandby struct {
	Volume string `json:"volume"`
	Claim  string `json:"claim,omitempty"`
	Source string `json:"source"`
	Why    string `json:"why"`
}
