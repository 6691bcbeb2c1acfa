package adminapi

// CheckTargets takes nothing, and gives a Target for each backup target that the server, or one of its nodes, uses.
// It is apart from GetStatus, since it waits for the targets.
const CheckTargets Method = "CheckTargets"

// TargetsPath is where the HTTP endpoint gives the server's own Targets.
const TargetsPath = "/v1/targets"

// Target is a backup target as one server sees it.
type Target struct {
	Name string `json:"name"`
	Node string `json:"node"`
	// Problem is empty if the target answers, and accepts the keys and the passphrase.
	Problem string `json:"problem,omitempty"`
}

// TargetCure is the advice for a Target that has a Problem.
const TargetCure = "correct the target's Secret or its entry in backups, start its server, or mount its share; " +
	"make its bucket or directory only if the target is new, since an empty one would pass for it; a wrong " +
	"passphrase needs the right one, so never empty the target; kubelet brings a changed Secret within two minutes"
