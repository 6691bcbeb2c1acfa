package server

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
)

// healthLimit is how long a store or a mount may take to answer before that is itself the finding.
const healthLimit = 5 * time.Second

var severities = map[backends.Severity]csi.VolumeHealthErrorType{
	backends.Degraded:     csi.VolumeHealthErrorType_DEGRADED,
	backends.Inaccessible: csi.VolumeHealthErrorType_INACCESSIBLE,
	backends.DataLoss:     csi.VolumeHealthErrorType_DATA_LOSS,
}

// briefly leaves time to report a silence before the caller gives up.
func briefly(ctx context.Context) (context.Context, context.CancelFunc) {
	limit := healthLimit
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)*3/4)
	}
	return context.WithTimeout(ctx, limit)
}

func describeHealth(ctx context.Context, id string, problems []backends.Problem) *csi.VolumeHealth {
	health := &csi.VolumeHealth{VolumeId: id}
	for _, problem := range problems {
		health.HealthStatuses = append(health.HealthStatuses, &csi.VolumeHealth_VolumeHealthEntry{
			Status: severities[problem.Severity], Reason: problem.Reason, Message: callOf(ctx).secrets.redact(problem.Message),
		})
	}
	return health
}

func unreachable(ctx context.Context, s *store, err error) backends.Problem {
	return backends.Problem{Severity: backends.Inaccessible, Reason: "StoreUnreachable", Message: callOf(ctx).secrets.redact(s.named(err).Error())}
}

// ping spends at most one probe on a store, however many callers give up on it.
func (d *Driver) ping(ctx context.Context, s *store, requestSecrets map[string]string) error {
	secrets, err := s.secrets(ctx, requestSecrets)
	if err != nil {
		return err
	}
	answer, err := d.pings.Share(ctx, s.name, func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 4*healthLimit)
		defer cancel()
		if err := s.adapter.Ping(ctx, secrets); err != nil {
			return errors.New(callOf(ctx).secrets.redact(err.Error())) // other calls share the answer
		}
		return nil
	})
	if err != nil {
		return errors.New("it did not answer in time")
	}
	return answer
}

func (d controllerServer) ControllerGetVolumeHealth(ctx context.Context, req *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	s, ref, err := d.refer(ctx, volumeID, req.GetVolumeId(), req.GetSecrets())
	if err != nil {
		return nil, err
	}
	briefCtx, cancel := briefly(ctx)
	defer cancel()
	volume, err := s.lookUp(briefCtx, ref)
	if fault.Of(err) == fault.NotFound {
		return nil, err
	} else if err != nil {
		volume.Problems = []backends.Problem{unreachable(ctx, s, err)}
	}
	return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: describeHealth(ctx, req.GetVolumeId(), volume.Problems)}, nil
}

func (d controllerServer) ControllerListVolumeHealth(ctx context.Context, req *csi.ControllerListVolumeHealthRequest) (*csi.ControllerListVolumeHealthResponse, error) {
	entries, err := gather(ctx, d.stores, req.GetSecrets(), func(s *store, secrets backends.Secrets) (entries []*csi.VolumeHealth, err error) {
		volumes, err := s.volumes(ctx, secrets)
		for _, volume := range volumes {
			if len(volume.Problems) > 0 {
				entries = append(entries, describeHealth(ctx, volumeID.encode(s.name, volume.Handle), volume.Problems))
			}
		}
		return entries, err
	})
	if err != nil {
		return nil, err
	}
	entries, next, err := page(entries, (*csi.VolumeHealth).GetVolumeId, req)
	return &csi.ControllerListVolumeHealthResponse{Entries: entries, NextToken: next}, err
}

func (d nodeServer) NodeGetVolumeHealth(ctx context.Context, req *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	_, storage, err := d.storage(ctx, req.GetVolumeId())
	if err != nil {
		return nil, err
	}
	record, known, err := d.node.Record(req.GetVolumeId())
	if err != nil {
		return nil, err
	} else if !known {
		return nil, fault.NotFound.Errorf("it is not staged on this node")
	}
	briefCtx, cancel := briefly(ctx)
	defer cancel()
	return &csi.NodeGetVolumeHealthResponse{VolumeHealth: describeHealth(ctx, record.ID, d.node.Examine(briefCtx, record, storage).Problems)}, nil
}

func (d nodeServer) NodeGetStorageHealth(ctx context.Context, req *csi.NodeGetStorageHealthRequest) (*csi.NodeGetStorageHealthResponse, error) {
	secrets := req.GetSecrets()
	if len(d.stores) > 1 { // they could be for any of them
		secrets = nil
	}
	var failures []error
	for s, err := range d.pingAll(ctx, secrets, func(s *store) bool { return selfSufficient(s) || len(secrets) > 0 }) {
		failures = append(failures, s.named(err))
	}
	response := &csi.NodeGetStorageHealthResponse{}
	if err := errors.Join(failures...); err != nil { // in one entry, since a reason may not repeat
		response.BackendHealth = []*csi.NodeGetStorageHealthResponse_StorageBackendHealth{{
			Status: csi.StorageHealthErrorType_STORAGE_UNREACHABLE, Reason: "StoreUnreachable", Message: callOf(ctx).secrets.redact(err.Error()),
		}}
	}
	return response, nil
}

// pingAll returns the answer of each store that is wanted.
func (d *Driver) pingAll(ctx context.Context, secrets map[string]string, wanted func(*store) bool) map[*store]error {
	ctx, cancel := briefly(ctx)
	defer cancel()
	stores := slices.DeleteFunc(slices.Clone(d.stores), func(s *store) bool { return !wanted(s) })
	errs := make([]error, len(stores))
	eachAtOnce(stores, func(i int, s *store) { errs[i] = d.ping(ctx, s, secrets) })
	answers := map[*store]error{}
	for i, s := range stores {
		answers[s] = errs[i]
	}
	return answers
}
