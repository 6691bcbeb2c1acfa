package targetdsim

import (
	"crypto/rand"
	"encoding/hex"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/test/harness"
)

const (
	// PoolSize is that of the thin pool.
	PoolSize   = 64 * harness.GiB
	extentSize = 4 * harness.MiB
)

type volume struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	UUID string `json:"uuid"`
	// slot is its LUN in the portal group, which exports map to numbers of their own.
	slot int
	// hidden is set while it has a classic snapshot, or if it is not thin. mapped means that the portal group has it.
	hidden, mapped bool
}

type export struct {
	Initiator string `json:"initiator_wwn"`
	LUN       int    `json:"lun"`
	Name      string `json:"vol_name"`
	UUID      string `json:"vol_uuid"`
	Size      int64  `json:"vol_size"`
	Pool      string `json:"pool"`
}

type pool struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
	Free int64  `json:"free_size"`
	Type string `json:"type"`
	UUID string `json:"uuid"`
}

// listPools takes LVM's whole percentages for millionths of a percent, as targetd does.
func (s *Server) listPools(struct{}) ([]pool, error) {
	free := int64(PoolSize * (1 - float64(s.quirks.PercentUsed)/1e8))
	return []pool{{Pool, PoolSize, free, "block", "pOoL00-uuid"}}, nil
}

// listVolumes checks only the volume group, and finds nothing in a thin pool that does not exist.
func (s *Server) listVolumes(p struct{ Pool string }) ([]*volume, error) {
	group, _, _ := strings.Cut(p.Pool, "/")
	if !strings.HasPrefix(Pool, group+"/") {
		return nil, refuse(-110, "Invalid pool (%s)", p.Pool)
	}
	volumes := []*volume{}
	if p.Pool == Pool {
		volumes = slices.AppendSeq(volumes, maps.Values(s.volumes))
		volumes = slices.DeleteFunc(volumes, func(v *volume) bool { return v.hidden })
	}
	return volumes, nil
}

func (s *Server) find(pool, name string) (*volume, error) {
	if _, err := s.listVolumes(struct{ Pool string }{pool}); err != nil {
		return nil, err
	}
	if v := s.volumes[name]; v != nil && !v.hidden && pool == Pool {
		return v, nil
	}
	return nil, refuse(-103, "Volume %s not found in pool %s", name, pool)
}

type sized struct {
	Pool, Name string
	Size       int64
}

func roundUp(size int64) int64 { return (size + extentSize - 1) / extentSize * extentSize }

func (s *Server) create(p sized) error {
	if p.Pool != Pool {
		return refuse(-110, "Invalid pool (%s)", p.Pool)
	}
	if v := s.volumes[p.Name]; v != nil && v.hidden {
		return refuse(-1, `Error: Process reported exit code 5: Logical Volume %q already exists in volume group "vg0"`,
			p.Name)
	}
	return s.add(p.Name, roundUp(p.Size), func(v *volume) error {
		v.hidden = s.quirks.ThickFallback
		return s.target.setSize(v)
	})
}

func (s *Server) add(name string, size int64, fill func(*volume) error) error {
	if s.volumes[name] != nil {
		return refuse(-50, "Volume with that name exists")
	}
	s.made++
	v := &volume{Name: name, Size: size, UUID: newUUID(), slot: s.made}
	if err := fill(v); err != nil {
		return err
	}
	s.volumes[name] = v
	return nil
}

// newUUID begins with hexadecimal digits, of which LIO makes the WWID, and has the length of LVM's.
func newUUID() string { return hex.EncodeToString([]byte(rand.Text()))[:25] + "-" + rand.Text()[:12] }

// Seed makes a volume as an administrator would, behind the driver's back.
func (s *Server) Seed(name string, size int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.create(sized{Pool, name, size})
}

func (s *Server) copy(p struct {
	Pool string
	From string `json:"vol_orig"`
	To   string `json:"vol_new"`
},
) error {
	from, err := s.find(p.Pool, p.From)
	if err != nil {
		return err
	}
	return s.add(p.To, from.Size, func(to *volume) error { return s.target.copy(from, to) })
}

func (s *Server) resize(p sized) error {
	v, err := s.find(p.Pool, p.Name)
	if err != nil {
		return err
	}
	if p.Size <= v.Size {
		return refuse(-32602, "Size %d need a larger than size in original volume %s in pool %s",
			p.Size, p.Name, p.Pool)
	}
	v.Size = roundUp(p.Size)
	return s.target.setSize(v)
}

func (s *Server) destroy(p struct{ Pool, Name string }) error {
	v, err := s.find(p.Pool, p.Name)
	if err != nil {
		return err
	}
	if v.mapped {
		return refuse(-303, "Volume '%s' cannot be removed while exported", v.Name)
	}
	delete(s.volumes, v.Name)
	return s.target.guest.Remove(v.file())
}

func (s *Server) exported(name string) bool {
	return slices.ContainsFunc(s.exports, func(e export) bool { return e.Name == name })
}

func (s *Server) listExports(struct{}) ([]export, error) {
	if s.quirks.ForeignLUN {
		return nil, refuse(-110, "Pool not found by udev path (/dev/sdb)")
	}
	listed := append([]export{}, s.exports...)
	for i, e := range listed {
		listed[i].Size = s.volumes[e.Name].Size
	}
	return listed, nil
}

func (s *Server) createExport(p struct {
	Pool, Vol string
	Initiator string `json:"initiator_wwn"`
	LUN       int
},
) error {
	if err := checkName(p.Initiator); err != nil {
		return err
	}
	v := s.volumes[p.Vol]
	if v == nil || p.Pool != Pool {
		return refuse(-1, "Error: Process reported exit code 5: Failed to find logical volume")
	}
	e := export{Initiator: p.Initiator, LUN: p.LUN, Name: v.Name, UUID: v.UUID, Pool: Pool}
	if s.quirks.ExportsCutShort {
		v.mapped = true
		return errors.Join(s.target.addDisk(v), errors.New("the export was cut short"))
	}
	if slices.Contains(s.exports, e) {
		return nil
	}
	if slices.ContainsFunc(s.exports,
		func(other export) bool { return other.Initiator == e.Initiator && other.LUN == e.LUN }) {
		return errors.New("this MappedLUN already exists in configFS")
	}
	s.exports, v.mapped = append(s.exports, e), true
	return errors.Join(s.target.export(v, e), s.target.listen())
}

func (s *Server) destroyExport(p struct {
	Pool, Vol string
	Initiator string `json:"initiator_wwn"`
},
) error {
	i := slices.IndexFunc(s.exports, func(e export) bool {
		return e.Pool == p.Pool && e.Name == p.Vol && e.Initiator == p.Initiator
	})
	if i < 0 {
		return refuse(-151, "Volume '%s' not found in %s exports", p.Vol, p.Initiator)
	}
	return s.unexport(s.exports[i])
}

// unexport also removes whatever that leaves unused: the disk, the initiator with its login, and the whole target.
func (s *Server) unexport(e export) error {
	s.exports = slices.DeleteFunc(s.exports, func(other export) bool { return other == e })
	err := s.target.unmap(e)
	if !s.exported(e.Name) {
		s.volumes[e.Name].mapped = false
		err = errors.Join(err, s.target.removeDisk(s.volumes[e.Name]))
	}
	if !slices.ContainsFunc(s.exports, func(other export) bool { return other.Initiator == e.Initiator }) {
		delete(s.logins, e.Initiator)
		err = errors.Join(err, s.target.guest.Remove(aclDir(e.Initiator)))
	}
	if len(s.exports) == 0 && len(s.logins) == 0 {
		err = errors.Join(err, s.target.removeTarget())
	}
	return err
}

type login struct {
	Initiator      string `json:"initiator_wwn"`
	User           string `json:"in_user"`
	Password       string `json:"in_pass"`
	TargetUser     string `json:"out_user"`
	TargetPassword string `json:"out_pass"`
}

var validName = regexp.MustCompile(`^(iqn\.\d{4}-[01]\d\.[^ _]*\.[^ _]*|naa\.[125][\da-f]{15}|eui\.[\da-f]{16})$`)

func checkName(initiator string) error {
	if !validName.MatchString(strings.ToLower(initiator)) {
		return errors.New("WWN not valid as: iqn, naa, eui")
	}
	return nil
}

func (s *Server) setAuth(p login) error {
	if err := checkName(p.Initiator); err != nil {
		return err
	}
	s.logins[p.Initiator] = p
	return s.target.setLogin(p.Initiator, p)
}
