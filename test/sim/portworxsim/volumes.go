package portworxsim

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"time"

	"github.com/hawser-csi/hawser/test/sim"
)

// A Volume is what a test can ask about one.
type Volume struct {
	Spec   Spec
	Labels map[string]string
	// Replicas follows the spec's HALevel after a while.
	Replicas int64
}

// A Spec is the SDK's VolumeSpec, as far as a client has need of it.
type Spec struct {
	Size             int64  `json:"size,string,omitzero"`
	HALevel          int64  `json:"ha_level,string,omitzero"`
	BlockSize        int64  `json:"block_size,string,omitzero"`
	Format           string `json:"format,omitzero"`
	Cos              string `json:"cos,omitzero"`
	IOProfile        string `json:"io_profile,omitzero"`
	AggregationLevel uint32 `json:"aggregation_level,omitzero"`
	SnapshotInterval uint32 `json:"snapshot_interval,omitzero"`
	SnapshotSchedule string `json:"snapshot_schedule,omitzero"`
	Passphrase       string `json:"passphrase,omitzero"`
	Ephemeral        bool   `json:"ephemeral,omitzero"`
	Shared           bool   `json:"shared,omitzero"`
	Sharedv4         bool   `json:"sharedv4,omitzero"`
	Encrypted        bool   `json:"encrypted,omitzero"`
	Sticky           bool   `json:"sticky,omitzero"`
	Journal          bool   `json:"journal,omitzero"`
	Nodiscard        bool   `json:"nodiscard,omitzero"`
	Xattr            string `json:"xattr,omitzero"`
	Fastpath         bool   `json:"fp_preference,omitzero"`
	ReplicaSet       struct {
		Nodes []string `json:"nodes"`
	} `json:"replica_set,omitzero"`
	Group struct {
		ID string `json:"id"`
	} `json:"group,omitzero"`
	Throttle Throttle `json:"io_throttle,omitzero"`
}

// A Throttle limits a volume's I/O.
type Throttle struct {
	ReadIOPS  uint32 `json:"read_iops,omitzero"`
	WriteIOPS uint32 `json:"write_iops,omitzero"`
	ReadMB    uint32 `json:"read_bw_mbytes,omitzero"`
	WriteMB   uint32 `json:"write_bw_mbytes,omitzero"`
}

var (
	formats  = regexp.MustCompile(`^(|FS_TYPE_(NONE|EXT4|XFS))$`)
	xattrs   = regexp.MustCompile(`^(|UNSPECIFIED|COW_ON_DEMAND)$`)
	classes  = regexp.MustCompile(`^(|NONE|LOW|MEDIUM|HIGH)$`)
	profiles = regexp.MustCompile(
		`^(|IO_PROFILE_(SEQUENTIAL|RANDOM|DB|DB_REMOTE|CMS|SYNC_SHARED|AUTO|NONE|JOURNAL|AUTO_JOURNAL))$`)
)

type volume struct {
	Volume
	id, name, parent, status string
	created                  time.Time
	public                   bool

	disk *sim.Disk
	// The filesystem is made when the volume is first attached, and grown when it is next mounted.
	formatted, grown bool
	attachedOn       *node
	device           *sim.Device
	link             string
	mounts           []string
}

func (c *Cluster) add(v *volume) *volume {
	c.lastID++
	v.id, v.created, v.status = fmt.Sprint(c.lastID), time.Now(), "VOLUME_STATUS_UP"
	c.volumes[v.id], v.Replicas = v, v.Spec.HALevel
	return v
}

// find takes a name in place of an id, unless two volumes have it.
func (c *Cluster) find(handle string) (found *volume) {
	for _, v := range c.volumes {
		if v.name == handle && found != nil {
			return nil
		} else if v.name == handle {
			found = v
		}
	}
	return cmp.Or(found, c.volumes[handle])
}

func (c *Cluster) with(r *http.Request, handle string, answer func(*volume) sim.Answer) sim.Answer {
	switch v := c.find(handle); {
	case v == nil:
		return refuse(notFound, "Volume id %s not found", handle)
	case c.guest(r) && !v.public:
		return refuse(permissionDenied, "Access denied to volume %s", v.id)
	default:
		return answer(v)
	}
}

// show leaves out zero values. Like the open-source server, it does not mark a snapshot as read-only.
func (v *volume) show() sim.Object {
	shown := sim.Object{
		"id": v.id, "locator": sim.Object{"name": v.name, "volume_labels": v.Labels}, "source": sim.Object{},
		"ctime": v.created.UTC().Format(time.RFC3339Nano), "spec": v.Spec, "status": v.status,
		"state":        "VOLUME_STATE_DETACHED",
		"replica_sets": []sim.Object{{"nodes": make([]string, v.Replicas)}},
	}
	if v.parent != "" {
		shown["source"] = sim.Object{"parent": v.parent}
	}
	if v.attachedOn != nil {
		shown["state"], shown["attached_on"], shown["device_path"] = "VOLUME_STATE_ATTACHED", v.attachedOn.shownAs,
			v.link
	}
	if len(v.mounts) > 0 {
		shown["attach_path"] = v.mounts
	}
	return sim.Object{"volume": shown, "name": v.name, "labels": v.Labels}
}

type filter struct {
	Name   string            `json:"name"`
	Labels map[string]string `json:"labels"`
}

func (c *Cluster) matching(r *http.Request, req filter) (ids []string) {
	for _, v := range c.volumes {
		matches := (v.public || !c.guest(r)) && (req.Name == "" || req.Name == v.name)
		for key, value := range req.Labels {
			matches = matches && v.Labels[key] == value
		}
		if matches {
			ids = append(ids, v.id)
		}
	}
	return ids
}

func (c *Cluster) searchIDs(r *http.Request, req filter) sim.Answer {
	return sim.OK(sim.Object{"volume_ids": c.matching(r, req)})
}

func (c *Cluster) search(r *http.Request, req filter) sim.Answer {
	var found []sim.Object
	for _, id := range c.matching(r, req) {
		found = append(found, c.volumes[id].show())
	}
	switch {
	case len(found) == 0:
		return sim.OK(sim.None{})
	case len(found) > 1 && c.crowded:
		return refuse(exhausted, "grpc: received message larger than max (4194305 vs. 4194304)")
	}
	return sim.OK(sim.Object{"volumes": found})
}

func (c *Cluster) fits(size, replicas int64) bool {
	return replicas <= int64(len(c.nodes)) && size <= NodeCapacity &&
		c.used()+size*replicas <= NodeCapacity*int64(len(c.nodes))
}

func (c *Cluster) create(r *http.Request, req struct {
	Name   string            `json:"name"`
	Labels map[string]string `json:"labels"`
	Spec   Spec              `json:"spec"`
}) sim.Answer {
	s := req.Spec
	if req.Name == "" || s.Size <= 0 || s.HALevel < 1 || s.HALevel > 3 || !xattrs.MatchString(s.Xattr) ||
		!formats.MatchString(s.Format) || !classes.MatchString(s.Cos) || !profiles.MatchString(s.IOProfile) {
		return c.malformed("create %+v", req)
	}
	if v := c.find(req.Name); v != nil {
		return v.repeat(s, "")
	}
	if !c.fits(s.Size, s.HALevel) {
		return refuse(internal, "Failed to create volume: could not find enough nodes to provision volume")
	}
	if s.Format == "FS_TYPE_NONE" {
		s.Format = ""
	}
	disk, err := c.disks.NewDisk(s.Size)
	if !c.Check(err) {
		return refuse(internal, "Failed to create volume: %v", err)
	}
	return sim.OK(sim.Object{
		"volume_id": c.add(&volume{Volume: Volume{Spec: s, Labels: req.Labels}, name: req.Name, public: c.guest(r),
			disk: disk}).id,
	})
}

// repeat answers a create or clone whose name is taken.
func (v *volume) repeat(s Spec, parent string) sim.Answer {
	switch {
	case v.attachedOn != nil:
		return refuse(internal, "Timed out waiting for volume %s to be in ready state", v.name)
	case v.Spec.Size != s.Size:
		return refuse(alreadyExists, "Existing volume has a size of %d which differs from requested size of %d",
			v.Spec.Size, s.Size)
	case v.parent != parent:
		return refuse(alreadyExists, "Existing volume has conflicting parent value")
	}
	return sim.OK(sim.Object{"volume_id": v.id})
}

func (c *Cluster) clone(r *http.Request, req struct {
	Name   string            `json:"name"`
	Parent string            `json:"parent_id"`
	Labels map[string]string `json:"additional_labels"`
}) sim.Answer {
	return c.with(r, req.Parent, func(parent *volume) sim.Answer {
		if v := c.find(req.Name); v != nil {
			return v.repeat(parent.Spec, parent.id)
		}
		v, err := c.copy(parent, req.Name, req.Labels)
		if !c.Check(err) {
			return refuse(aborted, "unable to create snapshot: %v", err)
		}
		return sim.OK(sim.Object{"volume_id": v.id})
	})
}

// snapshot does not look for the name, so a repeat makes a second snapshot.
func (c *Cluster) snapshot(r *http.Request, req struct {
	Name   string            `json:"name"`
	Source string            `json:"volume_id"`
	Labels map[string]string `json:"labels"`
}) sim.Answer {
	return c.with(r, req.Source, func(parent *volume) sim.Answer {
		v, err := c.copy(parent, req.Name, req.Labels)
		if !c.Check(err) {
			return refuse(internal, "Failed to create snapshot: %v", err)
		}
		return sim.OK(sim.Object{"snapshot_id": v.id})
	})
}

// copy hands the parent's labels down, so that a client cannot count on their absence.
func (c *Cluster) copy(parent *volume, name string, labels map[string]string) (*volume, error) {
	if err := parent.flush(); err != nil {
		return nil, err
	}
	disks, err := c.disks.Copy(parent.disk)
	if err != nil {
		return nil, err
	}
	return c.add(&volume{
		Volume: Volume{Spec: parent.Spec, Labels: merge(parent.Labels, labels)}, name: name, parent: parent.id,
		public: parent.public,
		disk:   disks[0], formatted: parent.formatted, grown: parent.grown,
	}), nil
}

func merge(old, changes map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, old)
	maps.Copy(merged, changes)
	maps.DeleteFunc(merged, func(_, value string) bool { return value == "" })
	return merged
}

// specUpdate is applied wherever a key is present, even with a zero.
type specUpdate struct {
	Size     *int64    `json:"size,string"`
	HALevel  *int64    `json:"ha_level,string"`
	Nodes    *sim.None `json:"replica_set"`
	Cos      *string   `json:"cos"`
	Shared   *bool     `json:"shared"`
	Sharedv4 *bool     `json:"sharedv4"`
	Sticky   *bool     `json:"sticky"`
	Throttle *Throttle `json:"io_throttle"`
}

func (c *Cluster) update(r *http.Request, req struct {
	Spec   specUpdate        `json:"spec"`
	Labels map[string]string `json:"labels"`
}) sim.Answer {
	return c.with(r, r.PathValue("id"), func(v *volume) sim.Answer {
		s, change := v.Spec, req.Spec
		s.Size, s.HALevel, s.Cos = *cmp.Or(change.Size, &s.Size), *cmp.Or(change.HALevel, &s.HALevel),
			*cmp.Or(change.Cos, &s.Cos)
		s.Shared, s.Sticky = *cmp.Or(change.Shared, &s.Shared), *cmp.Or(change.Sticky, &s.Sticky)
		s.Sharedv4, s.Throttle = *cmp.Or(change.Sharedv4, &s.Sharedv4), *cmp.Or(change.Throttle, &s.Throttle)
		switch step := s.HALevel - v.Spec.HALevel; {
		case s.Size < v.Spec.Size, s.HALevel < 1, step*step > 1, step != 0 && change.Nodes == nil,
			!classes.MatchString(s.Cos):
			return c.malformed("update from %+v to %+v", v.Spec, s)
		case step != 0 && v.Replicas != v.Spec.HALevel:
			return refuse(internal, "Failed to update volume: another HA update is in progress")
		case step > 0 && !c.fits(0, s.HALevel), s.Size > v.Spec.Size && !c.fits(s.Size-v.Spec.Size, s.HALevel):
			return refuse(internal, "Failed to update volume: could not find enough nodes to provision volume")
		case s.Size > v.Spec.Size:
			c.Check(v.grow(s.Size))
		}
		v.Spec, v.Labels = s, merge(v.Labels, req.Labels)
		c.Later(func() { v.Replicas = v.Spec.HALevel })
		return sim.OK(sim.None{})
	})
}

func (c *Cluster) remove(r *http.Request, _ sim.None) sim.Answer {
	if c.find(r.PathValue("id")) == nil {
		return sim.OK(sim.None{})
	}
	return c.with(r, r.PathValue("id"), func(v *volume) sim.Answer {
		if v.attachedOn != nil || v.Spec.Sticky {
			return refuse(internal, "Failed to delete volume %s: Volume is busy", v.id)
		}
		delete(c.volumes, v.id)
		c.Check(v.disk.Remove())
		return sim.OK(sim.None{})
	})
}
