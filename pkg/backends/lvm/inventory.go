package lvm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/command"
	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/linux/devmapper"
	"github.com/hawser-csi/hawser/internal/linux/sysfs"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// tag is the key of a logical volume's tag, which reads key=value.
type tag string

const (
	ourTags = "hawser.v1."

	handleTag  tag = ourTags + "handle"
	clusterTag tag = ourTags + "cluster"
	// sizeTag is the size asked for, which a copy has yet to reach if its Create was cut short.
	sizeTag         tag = ourTags + "size"
	fromVolumeTag   tag = ourTags + "volume"
	fromSnapshotTag tag = ourTags + "snapshot"
	fromImportTag   tag = ourTags + "import"
	formatTag       tag = ourTags + "format"
	groupTag        tag = ourTags + "group"
	// wholeTag goes on one member once its group is complete, and that member is removed first.
	wholeTag tag = ourTags + "whole"
	// uncheckedTag is on a new empty volume until it is known to hold no data. orphanTag is on one that held data.
	uncheckedTag tag = ourTags + "unchecked"
	orphanTag    tag = ourTags + "orphan"
	// fillingTag is on a volume until the contents that it imports are durable.
	fillingTag tag = ourTags + "filling"
)

func (t tag) add(value string) string { return "--addtag=" + string(t) + "=" + value }

func (t tag) remove(value string) string { return "--deltag=" + string(t) + "=" + value }

const (
	yes     = "1"
	columns = "lv_name,lv_uuid,vg_uuid,lv_size,lv_time,lv_tags,pool_lv,segtype,lv_active_locally," +
		"lv_device_open,lv_suspended,data_percent,metadata_percent,zero,lv_health_status,vg_missing_pv_count," +
		"thin_id,lv_when_full"
)

// volume is a logical volume as lvs reports it.
type volume struct {
	Name      string `json:"lv_name"`
	UUID      string `json:"lv_uuid"`
	GroupUUID string `json:"vg_uuid"`
	Size      int64  `json:"lv_size,string"`
	Created   string `json:"lv_time"`
	Tags      string `json:"lv_tags"`
	Pool      string `json:"pool_lv"`
	Type      string `json:"segtype"`
	Active    string `json:"lv_active_locally"`
	Open      string `json:"lv_device_open"`
	Suspended string `json:"lv_suspended"`
	// Full and MetadataFull are percentages, and empty while the volume is inactive.
	Full         string `json:"data_percent"`
	MetadataFull string `json:"metadata_percent"`
	Zeroes       string `json:"zero"`
	Health       string `json:"lv_health_status"`
	// MissingDisks counts the physical volumes of the group that lvm did not see.
	MissingDisks string `json:"vg_missing_pv_count"`
	// ThinID is a thin volume's number in its pool. WhenFull is a pool's, and is "queue" or "error".
	ThinID   string `json:"thin_id"`
	WhenFull string `json:"lv_when_full"`
}

func (v volume) tag(key tag) string {
	for item := range strings.SplitSeq(v.Tags, ",") {
		if value, ok := strings.CutPrefix(item, string(key)+"="); ok {
			return value
		}
	}
	return ""
}

// ours reports whether the store made the volume. The handle of any other volume is its name.
func (v volume) ours() bool     { return v.tag(handleTag) != "" }
func (v volume) handle() string { return cmp.Or(v.tag(handleTag), v.Name) }

func (v volume) format() backends.Format { return backends.Format(v.tag(formatTag)) }

func (v volume) filling() bool { return v.tag(fillingTag) != "" }

func (v volume) isSnapshot() bool { return strings.HasPrefix(v.tag(handleTag), snapshotKind) }

func (v volume) ofPass() bool { return strings.HasPrefix(v.tag(handleTag), passKind) }

// hidden is true of what the store keeps for standbys, which no call on volumes or snapshots shows.
func (v volume) hidden() bool { return v.ofPass() || strings.HasPrefix(v.tag(handleTag), standbyKind) }

// isVolume is true of what can be listed and staged.
func (v volume) isVolume() bool { return !v.isSnapshot() && !v.filling() && !v.hidden() }

func (v volume) device() sysfs.Device {
	return devmapper.WithUUID("LVM-" + strings.ReplaceAll(v.GroupUUID+v.UUID, "-", ""))
}

// inventory is the pool and its thin volumes at one moment.
type inventory struct {
	*store
	pool volume
	thin []volume
}

// readInventory searches the node's devices only if the known disks are no longer the whole group.
func (s *store) readInventory(ctx context.Context) (inventory, error) {
	if s.disks.Load() != nil {
		if in, err := s.list(ctx); err == nil && in.pool.MissingDisks == "0" || errors.Is(err, fault.Unavailable) {
			return in, err
		}
		s.disks.Store(nil)
	}
	// A group that cannot be read is explained by list.
	if out, err := s.command("vgs", "--noheadings", "--options", "pv_name", s.group).Run(ctx); err == nil {
		disks := slices.DeleteFunc(strings.Fields(string(out)), func(name string) bool { return name == "[unknown]" })
		s.disks.Store(new(strings.Join(disks, ",")))
	}
	return s.list(ctx)
}

func (s *store) list(ctx context.Context) (inventory, error) {
	out, err := s.command("lvs", "--reportformat", "json", "--units", "b", "--nosuffix", "--binary",
		"--options", columns, s.group).Run(ctx)
	if command.ExitCode(err) > 0 {
		return inventory{}, fault.Precondition.Errorf("the volume group %s cannot be read: %w", s.group, err)
	} else if err != nil {
		return inventory{}, err
	}
	var reply struct {
		Report [1]struct {
			Volumes []volume `json:"lv"`
		} `json:"report"`
	}
	if err := json.Unmarshal(out, &reply); err != nil {
		return inventory{}, fmt.Errorf("reading the report of lvs: %w", err)
	}
	in := inventory{store: s}
	for _, v := range reply.Report[0].Volumes {
		if v.Name == s.pool && v.Type == "thin-pool" {
			in.pool = v
		} else if v.Pool == s.pool {
			in.thin = append(in.thin, v)
		}
	}
	if in.pool.Name == "" {
		return in, fault.Precondition.Errorf("there is no thin pool %s; "+
			"make it with `lvcreate --size SIZE --thinpool %[1]s`", s.path(s.pool))
	}
	return in, nil
}

// apply runs work in the changeSlot, on a fresh inventory.
func (s *store) apply(ctx context.Context, work func(inventory) error) error {
	return s.changeSlot.Await(ctx, func() error { return s.withInventory(ctx, work) })
}

// applyAndWait is apply for work that uses its caller's memory. Once that has begun, it is waited for.
func (s *store) applyAndWait(ctx context.Context, work func(inventory) error) error {
	return s.changeSlot.Do(ctx, func() error { return s.withInventory(ctx, work) })
}

func (s *store) withInventory(ctx context.Context, work func(inventory) error) error {
	in, err := s.readInventory(ctx)
	if err != nil {
		return err
	}
	if err := in.resume(ctx); err != nil {
		return err
	}
	return work(in)
}

// change is apply for work that has a result.
func change[T any](ctx context.Context, s *store, work func(inventory) (T, error)) (T, error) {
	var result, none T
	if err := s.apply(ctx, func(in inventory) (err error) {
		result, err = work(in)
		return err
	}); err != nil {
		return none, err
	}
	return result, nil
}

// resume resumes the volumes that a killed lvm left suspended.
// A snapshot of a suspended volume would never reach the kernel, and the pool would then refuse every change.
func (in inventory) resume(ctx context.Context) error {
	for _, v := range in.thin {
		if v.Suspended == yes && (v.ours() || devmapper.Named(in.gate(v.Name)) != "") {
			if err := in.lvm(ctx, "lvchange", "--refresh", in.path(v.Name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (in inventory) lookup(handle string) (volume, bool) {
	i := slices.IndexFunc(in.thin, func(v volume) bool { return v.handle() == handle })
	if i < 0 {
		return volume{}, false
	}
	return in.thin[i], true
}

func (in inventory) volume(handle string) (volume, error) {
	if v, ok := in.lookup(handle); ok && v.isVolume() {
		return v, nil
	}
	return volume{}, in.home.Absent(handle)
}

// reread returns a volume as it is after a change.
func (s *store) reread(ctx context.Context, handle string) (volume, error) {
	in, err := s.readInventory(ctx)
	v, ok := in.lookup(handle)
	if err == nil && !ok {
		err = fmt.Errorf("lvm reported success, but %s is not in the pool", handle)
	}
	return v, err
}

func percent(text string) float64 {
	value, _ := strconv.ParseFloat(text, 64)
	return value
}

// nearlyFull is the percentage of its data or metadata from which a pool's volumes are degraded.
const nearlyFull = 90

func (in inventory) problems() []backends.Problem {
	switch in.pool.Health {
	case "":
		if max(percent(in.pool.Full), percent(in.pool.MetadataFull)) < nearlyFull {
			return nil
		}
		message := fmt.Sprintf("the thin pool has used %s%% of its data and %s%% of its metadata; "+
			"grow it with lvextend",
			in.pool.Full, in.pool.MetadataFull)
		return []backends.Problem{{Severity: backends.Degraded, Reason: "PoolNearlyFull", Message: message}}
	case "out_of_data":
		return []backends.Problem{{Severity: backends.Degraded, Reason: "PoolFull",
			Message: "the thin pool is full, so writes to new blocks stall and then fail; grow it with lvextend"}}
	default:
		return []backends.Problem{{Severity: backends.Inaccessible, Reason: "PoolFailed",
			Message: "LVM reports the thin pool's health as " + in.pool.Health}}
	}
}
