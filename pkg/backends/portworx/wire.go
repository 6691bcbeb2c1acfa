package portworx

import (
	"slices"
	"strings"
	"time"
)

// Replies leave out zero values, and give 64-bit numbers as strings.
type volume struct {
	ID      string
	Locator struct {
		Name   string
		Labels map[string]string `json:"volume_labels"`
	}
	Ctime            time.Time
	Spec             spec
	Status, State    string
	Error            string
	AttachedOn       string       `json:"attached_on"`
	AttachedState    string       `json:"attached_state"`
	AttachPath       []string     `json:"attach_path"`
	DevicePath       string       `json:"device_path"`
	SecureDevicePath string       `json:"secure_device_path"`
	ReplicaSets      []replicaSet `json:"replica_sets"`
}

type spec struct {
	Size             int64      `json:"size,string,omitzero"`
	Replicas         int64      `json:"ha_level,string,omitzero"`
	Format           string     `json:"format,omitzero"`
	BlockSize        int64      `json:"block_size,string,omitzero"`
	Priority         string     `json:"cos,omitzero"`
	IOProfile        string     `json:"io_profile,omitzero"`
	Aggregation      int64      `json:"aggregation_level,omitzero"`
	SnapshotInterval int64      `json:"snapshot_interval,omitzero"`
	SnapshotSchedule string     `json:"snapshot_schedule,omitzero"`
	Ephemeral        bool       `json:"ephemeral,omitzero"`
	Shared           bool       `json:"shared,omitzero"`
	SharedV4         bool       `json:"sharedv4,omitzero"`
	Sticky           bool       `json:"sticky,omitzero"`
	Journal          bool       `json:"journal,omitzero"`
	NoDiscard        bool       `json:"nodiscard,omitzero"`
	Encrypted        bool       `json:"encrypted,omitzero"`
	KeyName          string     `json:"passphrase,omitzero"`
	Xattr            string     `json:"xattr,omitzero"`
	Fastpath         bool       `json:"fp_preference,omitzero"`
	ReplicaSet       replicaSet `json:"replica_set,omitzero"`
	Group            group      `json:"group,omitzero"`
	Throttle         *throttle  `json:"io_throttle,omitzero"`
}

// change is an update to a spec. Portworx applies every field that is present, even with a zero.
type change struct {
	Size     int64 `json:"size,string,omitzero"`
	Replicas int64 `json:"ha_level,string,omitzero"`
	// Nodes is sent empty with Replicas, so that Portworx chooses nodes. Left out, it would mean the original nodes.
	Nodes    *struct{} `json:"replica_set,omitzero"`
	Priority string    `json:"cos,omitzero"`
	Shared   *bool     `json:"shared,omitzero"`
	SharedV4 *bool     `json:"sharedv4,omitzero"`
	Sticky   *bool     `json:"sticky,omitzero"`
	Throttle *throttle `json:"io_throttle,omitzero"`
}

type replicaSet struct {
	Nodes []string `json:"nodes"`
}

type group struct {
	ID string `json:"id"`
}

type throttle struct {
	ReadIOPS  int64 `json:"read_iops"`
	WriteIOPS int64 `json:"write_iops"`
	ReadMB    int64 `json:"read_bw_mbytes"`
	WriteMB   int64 `json:"write_bw_mbytes"`
}

type node struct {
	ID, Status, Hostname string
	Name                 string `json:"scheduler_node_name"`
	ManagementIP         string `json:"mgmt_ip"`
	DataIP               string `json:"data_ip"`
	Pools                []struct {
		TotalSize int64 `json:",string"`
		Used      int64 `json:",string"`
	}
}

func (s spec) formatted() bool { return s.Format != "" && s.Format != "FS_TYPE_NONE" }

func (s spec) shared() bool { return s.Shared || s.SharedV4 }

// attached leaves out the attachments that Portworx makes for its own work, such as a resync.
func (v volume) attached() bool {
	return v.State == "VOLUME_STATE_ATTACHED" && !strings.HasPrefix(v.AttachedState, "ATTACH_STATE_INTERNAL")
}

func (v volume) deleted() bool { return v.State == "VOLUME_STATE_DELETED" }

// holds reports whether the volume is attached on the node. Portworx gives the node's id or its address, by release.
func (n node) holds(v volume) bool {
	return v.AttachedOn != "" && slices.Contains([]string{n.ID, n.ManagementIP, n.DataIP}, v.AttachedOn)
}
