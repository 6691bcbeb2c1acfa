package server

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// kubernetesKey starts the parameters and attributes that the sidecars and kubelet add.
const kubernetesKey = "csi.storage.k8s.io/"

// class is a StorageClass's parameters, or a volume's attributes, once they are checked.
type class struct {
	store  *store
	traits backends.Traits
	// params are for the adapter to read again.
	params      *params.Set
	fsType      string
	mkfsOptions string
	encrypted   bool
	readOnly    bool
	// subPath may hold variables.
	subPath string
}

// ValidateClass checks a StorageClass's parameters as CreateVolume does.
func (d *Driver) ValidateClass(parameters map[string]string) error {
	c, err := d.classOf(context.Background(), parameters)
	if err == nil {
		_, err = c.mkfs(cmp.Or(parameters[kubernetesKey+"fstype"], c.fsType))
	}
	return err
}

// ValidateVolume checks a PersistentVolume's handle and attributes as NodeStageVolume does.
func (d *Driver) ValidateVolume(handle string, attributes map[string]string) error {
	_, _, err := d.volumeClass(context.Background(), handle, attributes)
	return err
}

// classOf reads a StorageClass's parameters.
func (d *Driver) classOf(ctx context.Context, parameters map[string]string) (class, error) {
	p := params.New(parameters)
	name := strings.ToLower(p.String("store", ""))
	s := d.storeNamed(name)
	switch {
	case name == "" && len(d.stores) == 1:
		s = d.stores[0]
	case name == "":
		return class{}, fault.Invalid.Errorf(`the parameter "store" is required (configured stores: %s)`, d.storeNames())
	case s == nil:
		return class{}, fault.Invalid.Errorf(`the parameter "store": %q is not configured (configured stores: %s)`, name, d.storeNames())
	}
	callOf(ctx).concerns(s)
	return s.readClass(p)
}

// volumeClass reads a volume's attributes, and returns its handle. An attribute "backend" makes it static, in no store.
func (d *Driver) volumeClass(ctx context.Context, id string, attributes map[string]string) (c class, handle string, err error) {
	p := params.New(attributes)
	var s *store
	if _, _, ours := volumeID.parse(id); ours || !p.Has("backend") {
		if s, handle, err = d.find(ctx, volumeID, id); err != nil {
			return class{}, "", err
		}
		if name := p.String("store", s.name); !strings.EqualFold(name, s.name) {
			p.Fail("store", "%q is not the store in the volume's handle", name)
		}
	} else if s, handle = d.statics[strings.ToLower(p.String("backend", ""))], id; s == nil {
		return class{}, "", fault.Invalid.Errorf(`the attribute "backend": %q is not one of %s; other volumes need a store, and a handle of the form v1:STORE:NAME`,
			p.String("backend", ""), strings.Join(slices.Sorted(maps.Keys(d.statics)), ", "))
	}
	callOf(ctx).concerns(s)
	if strings.EqualFold(attributes[kubernetesKey+"ephemeral"], "true") {
		return class{}, "", fault.Invalid.Errorf("inline ephemeral volumes are not served; use a PersistentVolumeClaim")
	}
	c, err = s.readClass(p)
	return c, handle, err
}

func (s *store) readClass(p *params.Set) (class, error) {
	c := class{
		store: s, params: p, traits: s.adapter.Traits(p),
		fsType: p.String("fsType", ""), mkfsOptions: p.String("mkfsOptions", ""), encrypted: p.Bool("encrypted", false), subPath: p.String("subPath", ""),
	}
	if s.name == "" {
		c.readOnly = p.Bool("readOnly", false)
	}
	if _, err := c.filesystem(c.fsType); err != nil {
		p.Fail("fsType", "%v", err)
	}
	if c.encrypted && !c.mayBeDevice() {
		p.Fail("encrypted", "only volumes on a block device can be encrypted, and these are directories")
	}
	if c.mkfsOptions != "" && !c.mayBeDevice() {
		p.Fail("mkfsOptions", "Hawser does not format these volumes")
	}
	if _, err := expandSubPath(c.subPath, map[string]string{kubernetesKey + "pod.name": "pod", kubernetesKey + "pod.namespace": "namespace"}); err != nil {
		p.Fail("subPath", "%v", err)
	}
	return c, p.Err()
}

// mayBeDevice allows for a static local path, which only the node can tell to be a device.
func (c class) mayBeDevice() bool { return c.traits.Device || c.store.name == "" && c.traits.RawBlock }

// filesystem returns the type that text asks for, or none.
func (c class) filesystem(text string) (string, error) {
	switch fsType := strings.ToLower(strings.TrimSpace(text)); {
	case fsType == "", fsType == mounter.Ext4, fsType == mounter.XFS:
		return fsType, nil
	case c.store.backend == "nfs" && strings.HasPrefix(fsType, "nfs"):
		return "", nil
	}
	return "", fault.Invalid.Errorf("the filesystem %q is not one of ext4, xfs", text)
}

// mkfs returns how a blank volume would be formatted, given the type that a request asks for.
func (c class) mkfs(asked string) (fs mounter.Filesystem, err error) {
	fromClass, _ := c.filesystem(c.fsType)
	if fs.Type, err = c.filesystem(cmp.Or(asked, fromClass)); err != nil {
		return fs, err
	}
	if fromClass != "" && fs.Type != fromClass {
		return fs, fault.Invalid.Errorf("the filesystem is given both as %s and, in the key \"fsType\", as %s; keep one", fs.Type, fromClass)
	}
	fs.Default = cmp.Or(fs.Type, c.traits.Filesystem, mounter.Ext4)
	if fs.Mkfs, err = mounter.ParseMkfsOptions(fs.Default, c.mkfsOptions); err != nil {
		return fs, fault.Invalid.Errorf(`key "mkfsOptions": %w`, err)
	}
	return fs, nil
}

var variable = regexp.MustCompile(`\$\{[^}]*\}?`)

// expandSubPath fills in the pod's name and namespace, which kubelet puts among the attributes.
func expandSubPath(template string, attributes map[string]string) (mounter.SubPath, error) {
	var err error
	expanded := variable.ReplaceAllStringFunc(template, func(match string) string {
		if match != "${pod.name}" && match != "${pod.namespace}" {
			err = fmt.Errorf("%s in subPath is not one of ${pod.name}, ${pod.namespace}", match)
			return ""
		}
		value := attributes[kubernetesKey+match[2:len(match)-1]]
		if value == "" || value == "." || strings.Contains(value, "/") {
			err = fmt.Errorf("%s in subPath is %q, not a name; the CSIDriver needs podInfoOnMount: true", match, value)
		}
		return value
	})
	if err != nil {
		return "", fault.Invalid.Errorf("%w", err)
	}
	return mounter.ParseSubPath(expanded)
}

// attributesOf makes a volume's attributes from its class's parameters and what its adapter chose.
func attributesOf(parameters, chosen map[string]string) map[string]string {
	attributes := map[string]string{}
	overridden := params.New(chosen)
	for key, value := range parameters {
		if !params.Reserved(key) && !overridden.Has(key) {
			attributes[key] = value
		}
	}
	maps.Copy(attributes, chosen)
	return attributes
}
