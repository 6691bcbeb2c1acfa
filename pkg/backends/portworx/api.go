package portworx

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/fault"
	"github.com/hawser-csi/hawser/internal/poll"
	"github.com/hawser-csi/hawser/internal/rest"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	// callLimit is long because calls block until their work is done, formatting included.
	callLimit = 5 * time.Minute
	readyWait = 2 * time.Minute

	statusOK = "STATUS_OK"
)

// kinds classifies the SDK's gRPC codes.
var kinds = map[int]fault.Kind{
	1: fault.Unavailable, 3: fault.Invalid, 4: fault.Unavailable, 5: fault.NotFound, 6: fault.Exists, 7: fault.Denied, 8: fault.NoSpace,
	9: fault.Precondition, 10: fault.Busy, 11: fault.OutOfRange, 12: fault.Unsupported, 14: fault.Unavailable, 16: fault.Denied,
}

// pathElement matches what the gateway can take as a name or id: it splits paths at slashes and colons, even escaped ones.
var pathElement = regexp.MustCompile(`^[^./:\pC][^/:\pC]*$`)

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
	AttachedOn       string   `json:"attached_on"`
	AttachedState    string   `json:"attached_state"`
	AttachPath       []string `json:"attach_path"`
	DevicePath       string   `json:"device_path"`
	SecureDevicePath string   `json:"secure_device_path"`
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
	ReplicaSet       replicaSet `json:"replica_set,omitzero"`
	Group            group      `json:"group,omitzero"`
	Throttle         *throttle  `json:"io_throttle,omitzero"`
}

// change is an update to a spec. Portworx applies every field that is present, even with a zero.
type change struct {
	Size     int64     `json:"size,string,omitzero"`
	Replicas int64     `json:"ha_level,string,omitzero"`
	Priority string    `json:"cos,omitzero"`
	SharedV4 *bool     `json:"sharedv4,omitzero"`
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

// api is one endpoint as one request's credentials reach it.
type api struct {
	client  *rest.Client
	secrets backends.Secrets
}

func (a api) call(ctx context.Context, method, path string, body, result any) error {
	req := rest.Request{Method: method, Path: path, Body: body, Secrets: a.secrets, Limit: callLimit}
	if token := strings.TrimSpace(a.secrets["auth-token"]); token != "" {
		req.Authorization = rest.Bearer(token)
	}
	reply, err := a.client.Do(ctx, req)
	switch {
	case err != nil:
		return err
	case reply.Status != http.StatusOK:
		return refusal(reply)
	case result != nil:
		return reply.Decode(result)
	}
	return nil
}

func refusal(reply rest.Reply) error {
	var body struct {
		Code    int
		Message string
	}
	// An unknown path is a 404 too: in plain text, or from newer gateways with code 5 and no more words than these.
	if reply.Decode(&body) != nil || body.Code == 0 || body.Message == "Not Found" {
		return reply.Unexpected()
	}
	if kinds[body.Code] == fault.Denied {
		body.Message += "; the secret's auth-token is missing, has expired or lacks the right"
	}
	return reply.Errorf(kinds[body.Code], "Portworx answered: %s", body.Message)
}

// find looks a volume or snapshot up by id or name. Asking for it comes first, since a search hides what the caller may not see.
func (a api) find(ctx context.Context, handle string) (volume, error) {
	missing := fault.NotFound.Errorf("Portworx has no volume with the id or name %q", handle)
	if !pathElement.MatchString(handle) {
		return volume{}, missing
	}
	var reply struct{ Volume volume }
	err := a.call(ctx, http.MethodGet, "/v1/volumes/inspect/"+url.PathEscape(handle), nil, &reply)
	candidates := []volume{reply.Volume}
	if errors.Is(err, fault.NotFound) { // as is a name that a repeated snapshot call gave to two
		candidates, err = a.search(ctx, filter{Name: handle})
	}
	if err != nil {
		return volume{}, err
	}
	candidates = slices.DeleteFunc(candidates, func(v volume) bool { return v.deleted() || (v.ID != handle && v.Locator.Name != handle) })
	if len(candidates) == 0 {
		return volume{}, missing
	}
	return slices.MinFunc(candidates, func(a, b volume) int { return a.Ctime.Compare(b.Ctime) }), nil
}

func (a api) findVolume(ctx context.Context, handle string) (volume, error) {
	v, err := a.find(ctx, handle)
	if snapshotName.MatchString(v.Locator.Name) {
		return volume{}, fault.NotFound.Errorf("%q is a snapshot, not a volume", handle)
	}
	return v, err
}

func (a api) findSnapshot(ctx context.Context, handle string) (volume, error) {
	if !snapshotName.MatchString(handle) {
		return volume{}, fault.NotFound.Errorf("%q is not the name of a snapshot that Hawser took", handle)
	}
	return a.find(ctx, handle)
}

// awaitReady returns a new volume or snapshot once it can be used.
func (a api) awaitReady(ctx context.Context, handle string) (v volume, err error) {
	err = poll.Until(ctx, readyWait, handle+" to come up; see `pxctl volume inspect`", func() (bool, error) {
		if v, err = a.find(ctx, handle); err == nil && v.Error != "" {
			err = fault.Unavailable.Errorf("Portworx reports a fault in %s: %s", handle, v.Error)
		}
		return v.Status == "VOLUME_STATUS_UP" || v.Status == "VOLUME_STATUS_DEGRADED", err
	})
	return v, err
}

type filter struct {
	Name   string            `json:"name,omitzero"`
	Labels map[string]string `json:"labels,omitzero"`
}

func (a api) search(ctx context.Context, f filter) ([]volume, error) {
	var reply struct{ Volumes []struct{ Volume volume } }
	err := a.call(ctx, http.MethodPost, "/v1/volumes/inspectwithfilters", f, &reply)
	var found []volume
	for _, entry := range reply.Volumes {
		if !entry.Volume.deleted() {
			found = append(found, entry.Volume)
		}
	}
	return found, err
}

// update adds the labels to those that the volume has.
func (a api) update(ctx context.Context, v volume, c change, labels map[string]string) error {
	return a.call(ctx, http.MethodPut, "/v1/volumes/"+url.PathEscape(v.ID), struct {
		Spec   change            `json:"spec"`
		Labels map[string]string `json:"labels,omitzero"`
	}{c, labels}, nil)
}

func (a api) remove(ctx context.Context, v volume) error {
	if v.attached() || len(v.AttachPath) > 0 {
		return fault.InUse.Errorf("%s is attached on %s", v.Locator.Name, a.holder(ctx, v))
	}
	if v.Spec.Sticky {
		return fault.Precondition.Errorf("%s is sticky; allow its deletion with `pxctl volume update --sticky off %s`", v.Locator.Name, v.ID)
	}
	return a.call(ctx, http.MethodDelete, "/v1/volumes/"+url.PathEscape(v.ID), nil, nil)
}
