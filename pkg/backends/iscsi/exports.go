package iscsi

import (
	"context"
	"errors"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

const (
	initiatorTag = "iqn"

	// The keys of an Attachment.
	lunKey    = "lun"
	serialKey = "serial"

	// An export says nothing of its access mode, so its number does: those below firstSharedLUN admit no other node.
	firstSharedLUN = 200
	lunCount       = 256
)

type export struct {
	Initiator string `json:"initiator_wwn"`
	LUN       int    `json:"lun"`
	// UUID identifies the volume. The pool that targetd lists is wrong when a volume group has two thin pools.
	UUID string `json:"vol_uuid"`
}

func (e export) isFor(initiator string) bool { return strings.EqualFold(e.Initiator, initiator) }

func (targetdStore) Identify(context.Context, backends.Secrets) (key, value string, err error) {
	h, err := findHost()
	if err == nil {
		value, err = h.initiatorName()
	}
	return initiatorTag, value, err
}

func (s targetdStore) Connect(ctx context.Context, req backends.ConnectRequest) (backends.Source, error) {
	number, err := strconv.Atoi(req.Attachment[lunKey])
	if err != nil || number < 0 || number > maxLUN || req.Attachment[serialKey] == "" {
		return backends.Source{}, fault.Precondition.Errorf("it is not attached to this node: the publish context needs %s and %s", lunKey, serialKey)
	}
	return s.connect(ctx, req, lun{target: s.target, number: number, serial: req.Attachment[serialKey]})
}

func (s targetdStore) Attach(ctx context.Context, req backends.AttachRequest) (backends.Attachment, error) {
	a := s.api(req.Secrets)
	v, err := a.volume(ctx, req.Handle)
	if err != nil {
		return nil, err
	}
	initiator := req.Node.Tags[initiatorTag]
	if !iscsiName.MatchString(initiator) {
		return nil, fault.NotFound.Errorf("the node %s has no iSCSI initiator name; install open-iscsi on it, and restart the driver there", req.Node.Name)
	}
	var login chap
	if s.target.sessionCHAP {
		if login, err = readCHAP(req.Secrets, sessionAuth, sessionAuth); err != nil {
			return nil, err
		}
	}
	var number int
	if err := s.exporting.Do(ctx, func() (err error) {
		number, err = a.export(ctx, v, initiator, req.Access.MultiNode, login)
		return err
	}); err != nil {
		return nil, err
	}
	return backends.Attachment{lunKey: strconv.Itoa(number), serialKey: v.UUID}, nil
}

func (a api) export(ctx context.Context, v volumeInfo, initiator string, shared bool, login chap) (int, error) {
	exports, err := list[export](ctx, a, "export_list", arguments{})
	if err != nil {
		return 0, err
	}
	number, err := chooseLUN(exports, v.UUID, initiator, shared)
	if err != nil {
		return 0, err
	}
	if login != (chap{}) {
		// targetd forgets an initiator's login along with its last export.
		if err := a.setLogin(ctx, initiator, login); err != nil {
			return 0, err
		}
	}
	return number, a.change(ctx, "export_create", arguments{"pool": a.pool, "vol": v.Name, "initiator_wwn": initiator, "lun": number})
}

func (a api) setLogin(ctx context.Context, initiator string, login chap) error {
	return a.change(ctx, "initiator_set_auth", arguments{
		"initiator_wwn": initiator,
		"in_user":       login.user, "in_pass": login.password,
		"out_user": login.targetUser, "out_pass": login.targetPassword,
	})
}

// chooseLUN returns the number under which the initiator has the volume, or else a free one.
// The search starts from the volume's hash and not from zero: a node that was cut off still has a disk
// for the old number, and would write through it to whichever volume came next.
func chooseLUN(exports []export, uuid, initiator string, shared bool) (int, error) {
	for _, e := range exports {
		if e.UUID == uuid && !e.isFor(initiator) && (!shared || e.LUN < firstSharedLUN) {
			return 0, fault.InUse.Errorf("it is exported to %s; detach it from that node first", e.Initiator)
		}
	}
	own := slices.DeleteFunc(slices.Clone(exports), func(e export) bool { return !e.isFor(initiator) })
	if i := slices.IndexFunc(own, func(e export) bool { return e.UUID == uuid }); i >= 0 {
		return own[i].LUN, nil
	}
	first, count := 0, firstSharedLUN
	if shared {
		first, count = firstSharedLUN, lunCount-firstSharedLUN
	}
	start := int(crc32.ChecksumIEEE([]byte(uuid)))
	for step := range count {
		number := first + (start+step)%count
		if !slices.ContainsFunc(own, func(e export) bool { return e.LUN == number }) {
			return number, nil
		}
	}
	return 0, fault.NoSpace.Errorf("the node has %d volumes of this access mode from the target, which is the limit", count)
}

// Detach cuts the node off whether or not it has let go, which targetd cannot tell; so it never reports a fence.
func (s targetdStore) Detach(ctx context.Context, ref backends.Ref, node backends.Node) (fenced bool, err error) {
	a := s.api(ref.Secrets)
	v, err := a.volume(ctx, ref.Handle)
	if err != nil {
		return false, err
	}
	return false, s.exporting.Do(ctx, func() error {
		exports, err := list[export](ctx, a, "export_list", arguments{})
		for _, e := range exports {
			if e.UUID == v.UUID && (node.Name == "" || e.isFor(node.Tags[initiatorTag])) {
				err = errors.Join(err, a.unexport(ctx, v, e))
			}
		}
		return err
	})
}

func (a api) unexport(ctx context.Context, v volumeInfo, e export) error {
	return fault.NotFound.Ignore(a.change(ctx, "export_destroy", arguments{"pool": a.pool, "vol": v.Name, "initiator_wwn": e.Initiator}))
}
