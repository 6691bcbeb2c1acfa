package scaleiosim

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/test/sim"
)

const (
	sizeStep = 8 << 30
	maxSize  = 1 << 50
	// lingering is how long a removed volume can still be seen.
	lingering = 5 * time.Millisecond
)

type volume struct {
	id, name, kind, pool string
	size                 int64
	created              time.Time
	ancestor             *volume
	group                string
	readOnly, removing   bool
	disk                 *sim.Disk
	mappings             map[*sdc]*mapping
}

func (a *Array) add(v *volume) *volume {
	v.id, v.created, v.mappings = a.newID(), time.Now(), map[*sdc]*mapping{}
	a.volumes[v.id] = v
	return v
}

func (a *Array) named(name string) *volume {
	for _, v := range a.volumes {
		if v.name == name {
			return v
		}
	}
	return nil
}

func (a *Array) show(v *volume) sim.Object {
	shown := sim.Object{
		"id": v.id, "name": v.name, "sizeInKb": v.size >> 10, "volumeType": v.kind, "storagePoolId": v.pool,
		"creationTime":     v.created.Unix(),
		"ancestorVolumeId": nil, "consistencyGroupId": nil, "mappedSdcInfo": a.showMappings(v),
		"links": []sim.Object{{"rel": "self", "href": "/api/instances/Volume::" + v.id}},
	}
	if v.ancestor != nil {
		shown["ancestorVolumeId"], shown["consistencyGroupId"] = v.ancestor.id, v.group
	}
	return shown
}

func (a *Array) listVolumes() any {
	list := []sim.Object{}
	for _, v := range a.volumes {
		list = append(list, a.show(v))
	}
	return list
}

func (a *Array) queryID(_ *http.Request, req struct {
	Name string `json:"name"`
}) sim.Answer {
	switch v := a.named(req.Name); {
	case v != nil:
		return sim.OK(v.id)
	case a.since("4"):
		return a.refuse(volumeNotFound)
	}
	return a.refuse(notFound)
}

func (a *Array) checkName(name string) refusal {
	switch {
	case len(name) > 31:
		return longName
	case name == "" || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' || r > '~' }):
		return invalidName
	case a.named(name) != nil:
		return nameInUse
	}
	return refusal{}
}

func checkSize(size, room int64) refusal {
	switch {
	case size <= 0 || size%sizeStep != 0:
		return illegalSize
	case size > maxSize:
		return tooLarge
	case size > room:
		return noSpace
	}
	return refusal{}
}

func (a *Array) create(_ *http.Request, req struct {
	Name           string `json:"name"`
	StoragePoolID  string `json:"storagePoolId"`
	VolumeType     string `json:"volumeType"`
	VolumeSizeInKb int64  `json:"volumeSizeInKb,string"`
}) sim.Answer {
	if req.VolumeType != "ThinProvisioned" && req.VolumeType != "ThickProvisioned" {
		return a.malformed("volumeType %q", req.VolumeType)
	}
	if req.StoragePoolID != poolIDs[Pool] && req.StoragePoolID != poolIDs[UnpaddedPool] {
		return a.refuse(poolNotFound)
	}
	size := req.VolumeSizeInKb << 10
	if r := cmp.Or(a.checkName(req.Name), checkSize(size, a.free(req.StoragePoolID, req.VolumeType))); r.code != 0 {
		return a.refuse(r)
	}
	disk, err := a.disks.NewDisk(size)
	if err == nil && req.StoragePoolID == poolIDs[UnpaddedPool] && req.VolumeType == "ThickProvisioned" {
		err = disk.Soil(size)
	}
	if !a.Check(err) {
		return a.refuse(internalError)
	}
	return sim.OK(sim.Object{
		"id": a.add(&volume{name: req.Name, size: size, kind: req.VolumeType, pool: req.StoragePoolID, disk: disk}).id,
	})
}

func (a *Array) knownAccess(mode string) bool {
	return mode == "" || a.since("3.5") && (mode == "ReadOnly" || mode == "ReadWrite")
}

func (a *Array) snapshot(_ *http.Request, req struct {
	SnapshotDefs []struct {
		VolumeID     string `json:"volumeId"`
		SnapshotName string `json:"snapshotName"`
	} `json:"snapshotDefs"`
	AccessModeLimit string `json:"accessModeLimit"`
}) sim.Answer {
	if len(req.SnapshotDefs) == 0 || !a.knownAccess(req.AccessModeLimit) {
		return a.malformed("snapshotVolumes %+v", req)
	}
	var sources []*sim.Disk
	var names, ids []string
	for _, def := range req.SnapshotDefs {
		source := a.volumes[def.VolumeID]
		switch r := a.checkName(def.SnapshotName); {
		case source == nil || source.removing:
			return a.refuse(volumeNotFound)
		case r.code != 0 || slices.Contains(names, def.SnapshotName):
			return a.refuse(cmp.Or(r, nameInUse))
		}
		sources, names = append(sources, source.disk), append(names, def.SnapshotName)
	}
	copies, err := a.disks.Copy(sources...)
	if !a.Check(err) {
		return a.refuse(internalError)
	}
	group := a.newID()
	// A snapshot is read-only unless the request says otherwise, on the versions that can tell.
	readOnly := a.since("3.5") && req.AccessModeLimit != "ReadWrite"
	for i, def := range req.SnapshotDefs {
		source := a.volumes[def.VolumeID]
		ids = append(ids, a.add(&volume{
			name: def.SnapshotName, size: source.size, kind: "Snapshot", pool: source.pool, ancestor: source,
			group: group, readOnly: readOnly, disk: copies[i],
		}).id)
	}
	return sim.OK(sim.Object{"volumeIdList": ids, "snapshotGroupId": group})
}

func (a *Array) resize(v *volume, req struct {
	SizeInGB int64 `json:"sizeInGB,string"`
}) sim.Answer {
	size := req.SizeInGB << 30
	if size <= v.size {
		return a.refuse(noDecrease)
	}
	if r := checkSize(size, v.size+a.free(v.pool, v.kind)); r.code != 0 {
		return a.refuse(r)
	}
	v.size = size
	a.Check(v.disk.Resize(size))
	a.Later(func() {
		for _, m := range v.mappings {
			a.Check(m.device.Refresh())
		}
	})
	return sim.OK(sim.None{})
}

func (a *Array) remove(v *volume, req struct {
	RemoveMode string `json:"removeMode"`
}) sim.Answer {
	if req.RemoveMode != "ONLY_ME" {
		return a.malformed("removeMode %q would destroy snapshots and clones", req.RemoveMode)
	}
	if len(v.mappings) > 0 {
		return a.refuse(stillMapped)
	}
	v.removing = true
	a.After(lingering, func() {
		delete(a.volumes, v.id)
		a.Check(v.disk.Remove())
		for _, child := range a.volumes {
			if child.ancestor == v {
				child.ancestor = v.ancestor
			}
		}
	})
	return sim.OK(sim.None{})
}
