package scaleiosim

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/hawser-csi/hawser/test/sim"
)

// A Mapping is a node's access to a volume. A limit of zero is none.
type Mapping struct {
	ReadOnly   bool
	IOPS, MBps int64
}

type mapping struct {
	Mapping
	device device
	link   string
}

// A device is a node's view of a volume.
type device interface {
	Refresh() error
	Cut() error
}

// attach gives the SDC's node a device for the volume, and soon after a link to it.
func (a *Array) attach(v *volume, s *sdc, m *mapping) error {
	device, path, err := s.newDevice(v.disk, m.ReadOnly)
	if err != nil {
		return err
	}
	m.device = device
	a.Later(func() {
		if v.mappings[s] == m && m.device == device && !s.off {
			a.Check(os.Symlink(path, m.link))
		}
	})
	return nil
}

func (s *sdc) newDevice(disk *sim.Disk, readOnly bool) (_ device, path string, _ error) {
	switch {
	case s.off:
		return noDevice{}, "", nil
	case s.guest != nil:
		loop, err := s.guest.Attach(disk.Path(), readOnly)
		return &guestDevice{s.guest, loop}, loop.Device, err
	}
	device, err := disk.Attach(readOnly)
	if err != nil {
		return nil, "", err
	}
	return device, device.Path, nil
}

func (a *Array) sdc(id string) *sdc {
	if i := slices.IndexFunc(a.sdcs, func(s *sdc) bool { return s.id == id }); i >= 0 {
		return a.sdcs[i]
	}
	return nil
}

func (a *Array) showMappings(v *volume) (shown []sim.Object) {
	for s, m := range v.mappings {
		entry := sim.Object{
			"sdcId": s.id, "sdcIp": s.ip, "sdcName": s.name, "limitIops": m.IOPS, "limitBwInMbps": m.MBps,
		}
		if a.since("3.5") {
			entry["accessMode"] = map[bool]string{false: "ReadWrite", true: "ReadOnly"}[m.ReadOnly]
		}
		shown = append(shown, entry)
	}
	return shown
}

func (a *Array) addMapping(v *volume, req struct {
	SdcID                 string `json:"sdcId"`
	AllowMultipleMappings string `json:"allowMultipleMappings"`
	AccessMode            string `json:"accessMode"`
}) sim.Answer {
	s, multiple := a.sdc(req.SdcID), req.AllowMultipleMappings == "TRUE"
	switch {
	case !a.knownAccess(req.AccessMode), !multiple && req.AllowMultipleMappings != "FALSE":
		return a.malformed("addMappedSdc %+v", req)
	case s == nil:
		return a.refuse(sdcNotFound)
	case v.mappings[s] != nil && a.since("4"):
		return a.refuse(alreadyMappedToHost)
	case v.mappings[s] != nil:
		return a.refuse(alreadyMapped)
	case len(v.mappings) > 0 && !multiple:
		return a.refuse(oneMappingOnly)
	}
	m := &mapping{
		Mapping: Mapping{ReadOnly: v.readOnly || req.AccessMode == "ReadOnly"},
		link:    filepath.Join(s.dir, "emc-vol-"+systemID+"-"+v.id),
	}
	if !a.Check(a.attach(v, s, m)) {
		return a.refuse(internalError)
	}
	v.mappings[s] = m
	return sim.OK(sim.None{})
}

func (a *Array) removeMapping(v *volume, req struct {
	SdcID string `json:"sdcId"`
}) sim.Answer {
	s := a.sdc(req.SdcID)
	switch {
	case s == nil:
		return a.refuse(sdcNotFound)
	case v.mappings[s] == nil && a.since("4"):
		return a.refuse(notMappedToHost)
	case v.mappings[s] == nil:
		return a.refuse(notMapped)
	}
	a.Check(os.RemoveAll(v.mappings[s].link))
	a.Check(v.mappings[s].device.Cut())
	delete(v.mappings, s)
	return sim.OK(sim.None{})
}

func (a *Array) setLimits(v *volume, req struct {
	SdcID     string `json:"sdcId"`
	IOPS      *int64 `json:"iopsLimit,string"`
	Bandwidth *int64 `json:"bandwidthLimitInKbps,string"`
}) sim.Answer {
	m := v.mappings[a.sdc(req.SdcID)]
	switch {
	case m == nil:
		return a.refuse(notMapped)
	case req.IOPS == nil && req.Bandwidth == nil:
		return a.malformed("setMappedSdcLimits without a limit")
	case req.IOPS != nil && *req.IOPS != 0 && *req.IOPS <= 10, req.Bandwidth != nil && *req.Bandwidth%1024 != 0:
		return a.refuse(badParameter)
	}
	if req.IOPS != nil {
		m.IOPS = *req.IOPS
	}
	if req.Bandwidth != nil {
		m.MBps = *req.Bandwidth / 1024
	}
	return sim.OK(sim.None{})
}
