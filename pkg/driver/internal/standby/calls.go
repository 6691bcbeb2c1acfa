package standby

import (
	"context"
	"time"

	"github.com/hawser-csi/hawser/pkg/driver/internal/peers"
)

// Set is volumes of one node whose standbys are kept as one instant.
type Set struct {
	// Source is the address of the volumes' node on the channel.
	Source string `json:"source"`
	// Every is the time between passes. With zero, passes run only until the standbys are whole, and for PassNow.
	Every   time.Duration `json:"every"`
	Members []Member      `json:"members"`
}

// Member is a volume in a Set. Its standby is in the store of the same name.
type Member struct {
	// Volume is an id.
	Volume string `json:"volume"`
	// Size is the room to admit now. Passes grow the standby to the volume's own size.
	Size int64 `json:"size"`
}

// Copy is the state of one standby.
type Copy struct {
	Volume string `json:"volume"`
	// Set is the same for the members of one Set. It is empty for data that the node has no record of.
	Set    string        `json:"set,omitempty"`
	Source string        `json:"source,omitempty"`
	Every  time.Duration `json:"every,omitempty"`
	// Reader is what Allow takes on the volume's node. It is no secret, and stays the same until Drop.
	Reader string `json:"reader,omitempty"`
	Size   int64  `json:"size,omitempty"`
	// Whole means that the standby holds one instant. Standbys with the same Instant hold the same one.
	Whole   bool   `json:"whole,omitempty"`
	Instant string `json:"instant,omitempty"`
	// Stamp is how far the volume's passes had got at that instant. Only Vouch reads it.
	Stamp string `json:"stamp,omitempty"`
	// Lag is at least the age of that instant, and compares no two nodes' wall clocks. LagInDoubt means that the
	// standby's node has booted since, so that the time for which it was off rests on its wall clock.
	Lag        time.Duration `json:"lag,omitempty"`
	LagInDoubt bool          `json:"lagInDoubt,omitempty"`
	Sealed     bool          `json:"sealed,omitempty"`
	// SealedFor is at most the time since a Seal or a promotion last asked for the seal.
	SealedFor time.Duration `json:"sealedFor,omitempty"`
	// PromotedTo is the id of the last volume that was made of the standby. That volume may have been deleted.
	PromotedTo string `json:"promotedTo,omitempty"`
	// Diverged means that the volume, or another of its set, is missing, is another, or is older than its standby.
	// The set then refuses its passes.
	Diverged bool `json:"diverged,omitempty"`
	// Ahead means that such a volume was there to be seen, so that its deletion is not why the set has diverged.
	Ahead bool `json:"ahead,omitempty"`
	// Problem is why the last pass failed, and NoRoom means that the standby's store lacked room for it.
	Problem string `json:"problem,omitempty"`
	NoRoom  bool   `json:"noRoom,omitempty"`
}

// Report is a node's part in standbys.
type Report struct {
	// Copies are the standbys that the node keeps.
	Copies []Copy `json:"copies,omitempty"`
	// Allowed has the readers of the node's own volumes, by id.
	Allowed map[string][]string `json:"allowed,omitempty"`
}

// Seal asks that standbys stop changing.
type Seal struct {
	Volumes []string `json:"volumes"`
	// IfUnreachable refuses if the volumes' node answers the standbys' node, even by refusing the connection.
	IfUnreachable bool `json:"ifUnreachable,omitempty"`
	// MaxLag, if set, refuses a lag that is greater or in doubt.
	MaxLag time.Duration `json:"maxLag,omitempty"`
}

// call is a controller's request. One field after Sent is set, or none for a report.
type call struct {
	Sent   moment        `json:"sent"`
	Allow  *allowance    `json:"allow,omitempty"`
	Keep   *Set          `json:"keep,omitempty"`
	Pass   []string      `json:"pass,omitempty"`
	Seal   *Seal         `json:"seal,omitempty"`
	Unseal *unsealing    `json:"unseal,omitempty"`
	Drop   *drop         `json:"drop,omitempty"`
	Vouch  *wantedMember `json:"vouch,omitempty"`
}

type allowance struct {
	Volume  string   `json:"volume"`
	Readers []string `json:"readers"`
}

type unsealing struct {
	Volumes []string      `json:"volumes"`
	After   time.Duration `json:"after,omitempty"`
}

type drop struct {
	Volume     string `json:"volume"`
	EvenSealed bool   `json:"evenSealed,omitempty"`
}

// Client makes a controller's calls on one node. Each is safe to repeat, and durable once it has returned.
type Client struct{ Node *peers.Node }

func (c Client) call(ctx context.Context, request call) (reply Report, err error) {
	request.Sent = now()
	err = c.Node.Standby(ctx, request, &reply)
	return reply, err
}

// Report answers from memory.
func (c Client) Report(ctx context.Context) (Report, error) { return c.call(ctx, call{}) }

// Allow replaces the list of the standbys that may read one of the node's volumes. An empty list ends all reading.
func (c Client) Allow(ctx context.Context, volume string, readers []string) error {
	_, err := c.call(ctx, call{Allow: &allowance{volume, readers}})
	return err
}

// Keep makes the node keep these volumes as one set, and takes them out of any other. A lack of room is a
// fault.NoSpace. A sealed member is a fault.Precondition, and so is a change to the members of a set that has diverged.
// Neither changes a set.
func (c Client) Keep(ctx context.Context, set Set) ([]Copy, error) {
	reply, err := c.call(ctx, call{Keep: &set})
	return reply.Copies, err
}

// PassNow returns once the standbys hold all that was written to the volumes before the call, cached writes too.
// The pass goes on if ctx ends first.
func (c Client) PassNow(ctx context.Context, volumes ...string) ([]Copy, error) {
	reply, err := c.call(ctx, call{Pass: volumes})
	return reply.Copies, err
}

// Seal stops the passes of the volumes and of the others in their sets. Unless the volumes' standbys are whole and of
// one instant, and the conditions hold, it is a fault.Precondition and seals nothing.
func (c Client) Seal(ctx context.Context, seal Seal) ([]Copy, error) {
	reply, err := c.call(ctx, call{Seal: &seal})
	return reply.Copies, err
}

// Unseal undoes Seal. It is a fault.Precondition if a member of the sets was promoted.
func (c Client) Unseal(ctx context.Context, volumes ...string) error {
	return c.UnsealAfter(ctx, 0, volumes...)
}

// UnsealAfter is Unseal, and also a fault.Precondition if a seal has been asked for within this time.
func (c Client) UnsealAfter(ctx context.Context, after time.Duration, volumes ...string) error {
	_, err := c.call(ctx, call{Unseal: &unsealing{volumes, after}})
	return err
}

// Drop deletes a standby, and leaves a volume that was promoted from it.
// A standby that is sealed or has diverged is a fault.Precondition, unless evenSealed is set.
func (c Client) Drop(ctx context.Context, volume string, evenSealed bool) error {
	_, err := c.call(ctx, call{Drop: &drop{volume, evenSealed}})
	return err
}
