package portworx

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/internal/base/poll"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

const deviceWait = 30 * time.Second

type note struct {
	ID string `json:"id"`
	// Path is where Portworx mounts the volume. It is empty for raw block.
	Path string `json:"path,omitempty"`
}

// nodeRequest is the body of attach, mount, unmount and detach.
type nodeRequest struct {
	ID            string            `json:"volume_id"`
	Path          string            `json:"mount_path,omitzero"`
	Options       nodeOptions       `json:"options,omitzero"`
	DriverOptions map[string]string `json:"driver_options,omitzero"`
}

type nodeOptions struct {
	KeyName    string `json:"secret_name,omitzero"`
	DeletePath bool   `json:"delete_mount_path,omitzero"`
	NoDelay    bool   `json:"no_delay_before_deleting_mount_path,omitzero"`
	// Redirect sends a detach on to the node that has the volume.
	Redirect bool `json:"redirect,omitzero"`
	Force    bool `json:"force,omitzero"`
}

func (a api) onNode(ctx context.Context, verb string, req nodeRequest, result any) error {
	return a.call(ctx, http.MethodPost, "/v1/mountattach/"+verb, req, result)
}

func (s *store) CheckHost(context.Context) []backends.Finding {
	if _, err := os.Stat(s.mountDir); err != nil {
		return []backends.Finding{{
			Problem: "Portworx's mount directory is missing: " + err.Error(),
			Cure:    "install Portworx on this node, or set the store's mountDir",
			Warning: true, // Connect makes it
		}}
	}
	return nil
}

func (s *store) Connect(ctx context.Context, req backends.ConnectRequest) (backends.Source, error) {
	a := api{s.local, req.Secrets}
	v, err := a.findVolume(ctx, req.Handle)
	if err != nil {
		return backends.Source{}, err
	}
	saved := note{ID: v.ID}
	switch {
	case req.Access.Block && req.Access.MultiNode:
		return backends.Source{}, errSharedBlock
	case req.Access.Block:
	case !v.Spec.formatted():
		return backends.Source{},
			fault.Precondition.Errorf("the volume has no filesystem; use it with volumeMode: Block")
	default:
		saved.Path = filepath.Join(s.mountDir, "hawser-"+s.env.Store+"-"+url.PathEscape(v.ID))
	}
	if err := req.Note.Save(saved); err != nil {
		return backends.Source{}, err
	}
	if req.Access.Block {
		device, err := a.attachDevice(ctx, v)
		return backends.Source{Device: device}, err
	}
	return backends.Source{Directory: saved.Path}, a.mount(ctx, v, saved.Path, req)
}

func (a api) attachDevice(ctx context.Context, v volume) (string, error) {
	device, err := a.attach(ctx, v)
	if err != nil {
		return "", err
	}
	awaited := "the device " + device + " to appear; the store's nodeEndpoint must be this node's own"
	return device, poll.Until(ctx, deviceWait, awaited, func() (bool, error) { return present(device), nil })
}

func present(device string) bool {
	id, err := mounter.IdentifyDevice(device)
	return err == nil && id.Size() > 0
}

// attach returns the volume's device, if it has one on this node. It does not count on a second attach being harmless.
func (a api) attach(ctx context.Context, v volume) (string, error) {
	if device := cmp.Or(v.SecureDevicePath, v.DevicePath); v.attached() && present(device) {
		if here, err := a.attachedHere(ctx, v); here || err != nil {
			return device, err
		}
	}
	var reply struct {
		Device string `json:"device_path"`
	}
	err := a.onNode(ctx, "attach", nodeRequest{ID: v.ID, Options: nodeOptions{KeyName: v.Spec.KeyName}}, &reply)
	// Portworx reports an attachment elsewhere in two ways, and one of them has no code of its own.
	if errors.Is(err, fault.Exists) ||
		(err != nil && strings.Contains(err.Error(), "already attached on another node")) {
		return "", fault.InUse.Errorf("the volume is attached on %s, and must be unstaged there first",
			a.holder(ctx, v))
	}
	return reply.Device, err
}

func (a api) mount(ctx context.Context, v volume, path string, req backends.ConnectRequest) error {
	point, err := mounter.StatMount(path)
	if err == nil && point.Broken != nil {
		err = a.unmount(ctx, note{v.ID, path})
	} else if point.Mounted {
		return nil
	}
	if err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o750); err != nil {
		return fault.Precondition.Errorf("the store's mountDir is not usable: %w", err)
	}
	if _, err := a.attach(ctx, v); err != nil {
		return err
	}
	call := nodeRequest{ID: v.ID, Path: path, Options: nodeOptions{KeyName: v.Spec.KeyName}}
	flags := req.MountFlags
	if req.Access.ReadOnly {
		flags = append(slices.Clip(flags), "ro")
	}
	if len(flags) > 0 {
		call.DriverOptions = map[string]string{"csi_mount_options": strings.Join(flags, ",")}
	}
	if err := a.onNode(ctx, "mount", call, nil); err != nil {
		return err
	}
	if point, err = mounter.StatMount(path); err == nil && !point.Mounted {
		return fault.Precondition.Errorf("Portworx says that it mounted %s, but no mount is there; "+
			"the store's nodeEndpoint must be this node's own, and its mountDir must get the host's mounts", path)
	}
	return err
}

func (s *store) Disconnect(ctx context.Context, link backends.Link) error {
	var saved note
	if err := link.Note.Load(&saved); err != nil || saved.ID == "" {
		return err
	}
	secrets, err := link.Secrets()
	if err != nil {
		return err
	}
	a := api{s.local, secrets}
	if saved.Path != "" {
		if err := a.unmount(ctx, saved); err != nil {
			return err
		}
	}
	return a.detach(ctx, saved.ID)
}

// unmount asks the kernel for the outcome, since Portworx reports a path that is not mounted like any other failure.
func (a api) unmount(ctx context.Context, saved note) error {
	// Portworx makes a mount point immutable, so it has to be the one to remove it.
	failure := a.onNode(ctx, "unmount", nodeRequest{
		ID: saved.ID, Path: saved.Path, Options: nodeOptions{DeletePath: true, NoDelay: true},
	}, nil)
	if errors.Is(failure, fault.Unavailable) {
		return failure
	}
	point, err := mounter.StatMount(saved.Path)
	switch {
	case err != nil:
		return err
	case point.Mounted && errors.Is(failure, fault.Denied):
		return failure
	case point.Mounted:
		return fault.InUse.Errorf("%s is still mounted: %w",
			saved.Path, cmp.Or(failure, errors.New("the unmount call reported no error")))
	}
	_ = os.Remove(saved.Path) // left if Portworx never mounted on it
	return nil
}

// detach leaves alone a volume that another node holds, or that is shared and still mounted by others.
func (a api) detach(ctx context.Context, id string) error {
	v, err := a.find(ctx, id)
	if errors.Is(err, fault.NotFound) || (err == nil && v.State == "VOLUME_STATE_DETACHED") {
		return nil
	}
	if err != nil {
		return err
	}
	if v.AttachedOn != "" && !v.Spec.shared() {
		if here, err := a.attachedHere(ctx, v); !here {
			return err
		}
	}
	err = a.onNode(ctx, "detach", nodeRequest{ID: id}, nil)
	if v.Spec.shared() && len(v.AttachPath) > 0 && !errors.Is(err, fault.Unavailable) {
		return nil
	}
	return err
}

func (s *store) CheckHealth(ctx context.Context, link backends.Link) []backends.Problem {
	secrets, err := link.Secrets()
	var v volume
	if err == nil {
		v, err = api{s.local, secrets}.findVolume(ctx, link.Handle)
	}
	switch {
	case errors.Is(err, fault.NotFound):
		return []backends.Problem{{Severity: backends.DataLoss, Reason: "VolumeMissing", Message: err.Error()}}
	case err != nil:
		return []backends.Problem{{Severity: backends.Degraded, Reason: "PortworxUnreachable", Message: err.Error()}}
	}
	return v.problems()
}

func (a api) attachedHere(ctx context.Context, v volume) (bool, error) {
	var reply struct{ Node node }
	err := a.call(ctx, http.MethodGet, "/v1/nodes/inspectcurrent", nil, &reply)
	return err == nil && reply.Node.holds(v), err
}

// holder names the node on which a volume is attached, or gives its address if Portworx does not list the node.
func (a api) holder(ctx context.Context, v volume) string {
	nodes, _ := a.nodes(ctx)
	for _, n := range nodes {
		if n.holds(v) {
			return "the node " + cmp.Or(n.Name, n.Hostname, v.AttachedOn)
		}
	}
	return cmp.Or(v.AttachedOn, "some node")
}

func (a api) nodes(ctx context.Context) ([]node, error) {
	var reply struct{ Nodes []node }
	err := a.call(ctx, http.MethodGet, "/v1/nodes/filters", nil, &reply)
	return reply.Nodes, err
}
