package harness

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// The access modes, by their names in Kubernetes, and the one that it lacks.
const (
	ReadWriteOnce    = csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
	ReadWriteOncePod = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
	ReadWriteMany    = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	ReadOnlyMany     = csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	ReadOnlyOnce     = csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY
)

// A Claim asks for a volume. The zero Claim is a ReadWriteOnce filesystem, as the Setup describes it.
type Claim struct {
	Name       string
	Size       int64
	Block      bool
	Mode       csi.VolumeCapability_AccessMode_Mode
	FsType     string
	MountFlags []string
	// Parameters are added to the Setup's, or taken from them if empty. Secrets, unless nil, replace the Setup's.
	Parameters, Secrets map[string]string
	// FromSnapshot or FromVolume is the id of what to copy.
	FromSnapshot, FromVolume string
	// Node is where the pod is scheduled. With a Channel it is the first node unless given.
	Node *Server
	// Immediate sends no topology, as for a class that binds before there is a pod.
	Immediate bool
}

// A Volume is what an orchestrator knows of one. Its Claim may be changed between calls.
type Volume struct {
	Claim
	ID       string
	Context  map[string]string
	Capacity int64
	Topology []*csi.Topology

	driver *Driver
	// attachments maps a *Server to its publish context.
	attachments sync.Map
}

// NewName returns a name that nothing else has.
func NewName(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:16]) }

// Static returns a volume that exists already, as a hand-written PersistentVolume would.
func (d *Driver) Static(id string, attributes map[string]string, claim Claim) *Volume {
	claim.Name = cmp.Or(claim.Name, NewName("pvc"))
	claim.Size = cmp.Or(claim.Size, d.Setup.Size)
	claim.Mode = cmp.Or(claim.Mode, ReadWriteOnce)
	claim.FsType = cmp.Or(claim.FsType, d.Setup.FsType)
	claim.Parameters = merge(d.Setup.Parameters, claim.Parameters)
	if claim.Node == nil && d.Setup.Channel != 0 {
		claim.Node = d.Node
	}
	if claim.Secrets == nil {
		claim.Secrets = d.Setup.Secrets
	}
	return &Volume{Claim: claim, ID: id, Context: attributes, Capacity: claim.Size, driver: d}
}

func merge(base, extra map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, base)
	maps.Copy(merged, extra)
	maps.DeleteFunc(merged, func(key, value string) bool { return value == "" && base[key] != "" })
	return merged
}

// Create calls CreateVolume.
func (d *Driver) Create(ctx context.Context, claim Claim) (*Volume, error) {
	v := d.Static("", nil, claim)
	reply, err := Retry(ctx, d.Controller.CreateVolume, v.CreateRequest())
	if err != nil {
		return nil, err
	}
	v.ID, v.Context, v.Capacity = reply.GetVolume().GetVolumeId(), reply.GetVolume().GetVolumeContext(), reply.GetVolume().GetCapacityBytes()
	v.Topology = reply.GetVolume().GetAccessibleTopology()
	d.owe("volume "+v.ID, v.Delete)
	return v, nil
}

// Volume is Create for a test that expects it to work.
func (d *Driver) Volume(t testing.TB, claim Claim) *Volume {
	t.Helper()
	v, err := d.Create(t.Context(), claim)
	Must(t, err)
	return v
}

// Capability is the volume's access type and mode.
func (v *Volume) Capability() *csi.VolumeCapability {
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: v.Mode}}
	if v.Block {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: v.FsType, MountFlags: v.MountFlags}}
	}
	return capability
}

// CreateRequest is the request that makes the volume.
func (v *Volume) CreateRequest() *csi.CreateVolumeRequest {
	request := &csi.CreateVolumeRequest{
		Name:               v.Name,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: v.Size},
		VolumeCapabilities: []*csi.VolumeCapability{v.Capability()},
		Parameters:         v.Parameters,
		Secrets:            v.Secrets,
	}
	if v.Node != nil && v.Node.Topology != nil && !v.Immediate {
		only := []*csi.Topology{v.Node.Topology}
		request.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: only, Preferred: only}
	}
	if v.FromSnapshot != "" {
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: v.FromSnapshot},
		}}
	}
	if v.FromVolume != "" {
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: v.FromVolume},
		}}
	}
	return request
}

// Delete calls DeleteVolume.
func (v *Volume) Delete(ctx context.Context) error {
	_, err := Retry(ctx, v.driver.Controller.DeleteVolume, &csi.DeleteVolumeRequest{VolumeId: v.ID, Secrets: v.Secrets})
	return v.driver.dropUndo("volume "+v.ID, err)
}

// Expand calls ControllerExpandVolume, and reports whether the node must follow.
func (v *Volume) Expand(ctx context.Context, size int64) (onNode bool, err error) {
	reply, err := Retry(ctx, v.driver.Controller.ControllerExpandVolume, &csi.ControllerExpandVolumeRequest{
		VolumeId: v.ID, CapacityRange: &csi.CapacityRange{RequiredBytes: size}, VolumeCapability: v.Capability(), Secrets: v.Secrets,
	})
	if err == nil {
		v.Capacity = reply.GetCapacityBytes()
	}
	return reply.GetNodeExpansionRequired(), err
}

// Snapshot calls CreateSnapshot until the snapshot is ready. An empty name stands for a new one.
func (v *Volume) Snapshot(ctx context.Context, name string) (*csi.Snapshot, error) {
	return v.BackUp(ctx, name, "")
}

// SnapshotRequest asks for a snapshot, which is a backup if a target is given.
func (v *Volume) SnapshotRequest(name, target string) *csi.CreateSnapshotRequest {
	request := &csi.CreateSnapshotRequest{Name: cmp.Or(name, NewName("snapshot")), SourceVolumeId: v.ID, Secrets: v.Secrets}
	if target != "" {
		request.Parameters = map[string]string{"backupTo": target}
	}
	return request
}

// BackUp is Snapshot to a backup target.
func (v *Volume) BackUp(ctx context.Context, name, target string) (*csi.Snapshot, error) {
	return v.Take(ctx, v.SnapshotRequest(name, target))
}

// Take is Snapshot for any request.
func (v *Volume) Take(ctx context.Context, request *csi.CreateSnapshotRequest) (*csi.Snapshot, error) {
	d := v.driver
	reply, err := Retry(ctx, untilReady(d.Controller.CreateSnapshot, func(r *csi.CreateSnapshotResponse) bool {
		return r.GetSnapshot().GetReadyToUse()
	}), request)
	if id := reply.GetSnapshot().GetSnapshotId(); id != "" {
		d.owe("snapshot "+id, func(ctx context.Context) error { return d.DeleteSnapshot(ctx, id) })
	}
	return reply.GetSnapshot(), err
}

// DeleteSnapshot calls DeleteSnapshot.
func (d *Driver) DeleteSnapshot(ctx context.Context, id string) error {
	_, err := Retry(ctx, d.Controller.DeleteSnapshot, &csi.DeleteSnapshotRequest{SnapshotId: id, Secrets: d.Setup.Secrets})
	return d.dropUndo("snapshot "+id, err)
}

// SnapshotGroup calls CreateVolumeGroupSnapshot until the group is ready. An empty name stands for a new one.
func (d *Driver) SnapshotGroup(ctx context.Context, name string, volumeIDs ...string) (*csi.VolumeGroupSnapshot, error) {
	return d.BackUpGroup(ctx, name, "", volumeIDs...)
}

// BackUpGroup is SnapshotGroup to a backup target.
func (d *Driver) BackUpGroup(ctx context.Context, name, target string, volumeIDs ...string) (*csi.VolumeGroupSnapshot, error) {
	request := &csi.CreateVolumeGroupSnapshotRequest{Name: cmp.Or(name, NewName("group")), SourceVolumeIds: slices.Clone(volumeIDs), Secrets: d.Setup.Secrets}
	if target != "" {
		request.Parameters = map[string]string{"backupTo": target}
	}
	reply, err := Retry(ctx, untilReady(d.Controller.CreateVolumeGroupSnapshot, func(r *csi.CreateVolumeGroupSnapshotResponse) bool {
		return r.GetGroupSnapshot().GetReadyToUse()
	}), request)
	group := reply.GetGroupSnapshot()
	if group != nil {
		d.owe("group "+group.GetGroupSnapshotId(), func(ctx context.Context) error { return d.DeleteGroup(ctx, group) })
	}
	return group, err
}

// DeleteGroup calls DeleteVolumeGroupSnapshot.
func (d *Driver) DeleteGroup(ctx context.Context, group *csi.VolumeGroupSnapshot) error {
	request := &csi.DeleteVolumeGroupSnapshotRequest{GroupSnapshotId: group.GetGroupSnapshotId(), Secrets: d.Setup.Secrets}
	for _, member := range group.GetSnapshots() {
		request.SnapshotIds = append(request.SnapshotIds, member.GetSnapshotId())
	}
	_, err := Retry(ctx, d.Controller.DeleteVolumeGroupSnapshot, request)
	return d.dropUndo("group "+group.GetGroupSnapshotId(), err)
}
