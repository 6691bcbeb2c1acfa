package adminapi

// Trim takes a TrimRequest, and gives a list of Trimmed once it has ended. Only a node answers it.
const Trim Method = "Trim"

// TrimRequest names the volumes to trim. With none, it asks for all that the node can trim.
type TrimRequest struct {
	Volumes []string `json:"volumes,omitempty"`
}

// TrimOutcome is how a volume's trim ended.
type TrimOutcome string

// The outcomes.
const (
	TrimDone        TrimOutcome = "done"
	TrimUnsupported TrimOutcome = "unsupported"
	TrimFailed      TrimOutcome = "failed"
)

// Trimmed is the result for one volume. There is none for a volume that has no writable filesystem on the node.
type Trimmed struct {
	Volume  string      `json:"volume"`
	Outcome TrimOutcome `json:"outcome"`
	// Bytes is how much unused space the filesystem discarded. The store may have had some of it back before.
	Bytes int64 `json:"bytes"`
	// Reason explains any outcome but TrimDone.
	Reason string `json:"reason,omitempty"`
}
