package node

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/mount-utils"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// statLimit is how long a filesystem may take to answer before it counts as not responding.
const statLimit = 20 * time.Second

// mountStatus is the result of statx and statfs on a mount. For a share, those wait for its server.
type mountStatus struct {
	mounter.Point
	mounter.Usage
	err error
}

// statMount spends at most one thread on a mount, however many callers give up on it.
func (n *Node) statMount(ctx context.Context, path string) (mountStatus, error) {
	ctx, cancel := context.WithTimeout(ctx, statLimit)
	defer cancel()
	status, err := n.probes.Share(ctx, path, func() (s mountStatus) {
		s.Point, s.err = mounter.StatMount(path)
		if s.Mounted && s.Broken == nil {
			if s.Usage, s.err = mounter.Measure(path); mount.IsCorruptedMnt(s.err) {
				s.Broken, s.err = s.err, nil
			}
		}
		return s
	})
	if err != nil {
		return mountStatus{}, fault.Unavailable.Errorf("the filesystem at %s does not answer; "+
			"its server may be down", path)
	}
	return status, status.err
}

// locate returns the volume, and its record for path, which is its staging path or one of its targets.
func (n *Node) locate(id, path string) (staged, mountRecord, error) {
	volume, err := n.staged(id, fault.NotFound)
	if err != nil {
		return staged{}, mountRecord{}, err
	}
	if path = n.AsRecorded(id, path); path == volume.Staging {
		return volume, mountRecord{Path: volume.mountPoint()}, nil
	}
	if target, ok := n.mountAt(path); ok && target.Volume == id {
		return volume, target, nil
	}
	if target, ok := n.boundTo(volume, path); ok {
		return volume, target, nil
	}
	return staged{}, mountRecord{}, fault.NotFound.Errorf("it is neither staged nor published at %s", path)
}

// boundTo finds the target of a raw volume that path is a bind mount of. Kubelet asks for stats at such a path.
func (n *Node) boundTo(volume staged, path string) (mountRecord, bool) {
	bound, err := mounter.StatMount(path)
	if err != nil || !volume.Options.Block || !bound.Mounted || bound.Device == 0 {
		return mountRecord{}, false
	}
	for _, target := range n.targetsOf(volume.ID) {
		if point, err := mounter.StatMount(target.Path); err == nil && point.Device == bound.Device {
			return target, true
		}
	}
	return mountRecord{}, false
}

// Usage measures the volume that is mounted at path. A raw device has only a total of bytes.
func (n *Node) Usage(ctx context.Context, id, path string) (usage mounter.Usage, raw bool, err error) {
	volume, target, err := n.locate(id, path)
	if err != nil {
		return usage, false, err
	}
	status, err := n.statMount(ctx, target.Path)
	switch {
	case err != nil:
		return usage, false, err
	case status.Broken != nil:
		return usage, false, fault.Precondition.Errorf("its mount no longer works; restart its pod: %w", status.Broken)
	case !volume.showsAt(target, status.Point):
		return usage, false, fault.NotFound.Errorf("it is no longer mounted at %s", path)
	}
	return volume.usage(status), volume.Options.Block, nil
}

func (v staged) usage(status mountStatus) mounter.Usage {
	if v.Options.Block {
		return mounter.Usage{Bytes: mounter.Amount{Total: v.Device.Size()}}
	}
	return status.Usage
}

// Report is a volume's record beside what the kernel says of it.
type Report struct {
	ID       string   `json:"id"`
	Store    string   `json:"store"`
	Backend  string   `json:"backend"`
	Source   string   `json:"source"`
	Staging  string   `json:"stagingPath"`
	Block    bool     `json:"block"`
	ReadOnly bool     `json:"readOnly"`
	Size     int64    `json:"sizeBytes"`
	Used     int64    `json:"usedBytes"`
	Targets  []Target `json:"targets"`
	// Usage is zero unless the volume is a filesystem that pods can write to.
	Usage mounter.Usage `json:"-"`
	// Claim is the claim that the volume was made for, if the attributes name it.
	Claim backends.Claim `json:"claim,omitzero"`
	// Problems is empty when the kernel agrees with the record and the adapter sees no fault.
	Problems []backends.Problem `json:"problems"`
}

// Target is a path at which a volume is published.
type Target struct {
	Path     string `json:"path"`
	SubPath  string `json:"subPath,omitempty"`
	ReadOnly bool   `json:"readOnly"`
}

// Add adds a problem, unless the report has a problem with the same reason.
func (r *Report) Add(problem backends.Problem) {
	if !slices.ContainsFunc(r.Problems, func(p backends.Problem) bool { return p.Reason == problem.Reason }) {
		r.Problems = append(r.Problems, problem)
	}
}

func (r *Report) addf(severity backends.Severity, reason, format string, args ...any) {
	r.Add(backends.Problem{Severity: severity, Reason: reason, Message: fmt.Sprintf(format, args...)})
}

// CheckHealth compares a record with the kernel. A mount that has not answered when ctx ends is reported as such.
func (n *Node) CheckHealth(ctx context.Context, record Record, storage Storage) Report {
	volume, connected := n.connected(record)
	report := Report{
		ID: record.ID, Store: record.Store, Backend: record.Backend, Source: volume.Source, Staging: record.Staging,
		Block: record.Options.Block, ReadOnly: record.Options.ReadOnly, Targets: []Target{},
		Claim: record.Claim, Problems: []backends.Problem{},
	}
	if !connected {
		report.addf(backends.Inaccessible, "MountLost",
			"the volume is not mounted at %s: the node restarted, or a stage or unstage has not finished",
			record.Staging)
		return report
	}
	if volume.onDevice() && !volume.Disk.Present() {
		report.addf(backends.Inaccessible, "DeviceMissing", "%s has gone", volume.Disk.Path)
	}
	status, answered := n.checkMount(ctx, &report, volume, mountRecord{Path: volume.mountPoint()})
	if volume.shows(status.Point) {
		usage := volume.usage(status)
		report.Size, report.Used = usage.Bytes.Total, usage.Bytes.Used
		if !report.Block && !report.ReadOnly {
			report.Usage = usage
		}
		volume.checkFilesystem(&report, usage)
		if n.frozenByAnother(volume.mountPoint()) {
			report.addf(backends.Degraded, "Frozen", "a snapshot has frozen the filesystem; "+
				"if the driver is not running, start the driver, which thaws the filesystem")
		}
	}
	for _, target := range n.targetsOf(record.ID) {
		report.Targets = append(report.Targets, Target{
			Path: target.Path, SubPath: string(target.Options.SubPath), ReadOnly: target.Options.ReadOnly,
		})
		volume.checkLimit(&report, target)
		if answered {
			_, answered = n.checkMount(ctx, &report, volume, target)
		}
	}
	if answered {
		n.checkPassphrase(ctx, &report, volume, storage)
	}
	if checker, ok := storage.Adapter.(backends.HealthChecker); ok && answered {
		for _, problem := range n.askAdapter(ctx, checker, n.link(&record, storage), record.ID) {
			report.Add(problem)
		}
	}
	return report
}

func (v staged) checkFilesystem(report *Report, usage mounter.Usage) {
	const cure = "see the kernel's log, then restart its pod"
	switch count, halted := v.Device.Ext4Faults(); {
	case v.Options.ReadOnly:
	case usage.ReadOnly || halted:
		report.addf(backends.Degraded, "FilesystemReadOnly", "the filesystem no longer takes writes; %s", cure)
	case count > 0:
		report.addf(backends.Degraded, "FilesystemErrors",
			"the filesystem has met %d errors, and may no longer take writes; %s", count, cure)
	}
}

func (n *Node) checkMount(
	ctx context.Context, report *Report, volume staged, target mountRecord,
) (status mountStatus, answered bool) {
	status, err := n.statMount(ctx, target.Path)
	switch {
	case errors.Is(err, fault.Unavailable):
		report.addf(backends.Inaccessible, "NotResponding", "%v", err)
		return status, false
	case errors.Is(status.Broken, unix.ESTALE):
		report.addf(backends.Inaccessible, "StaleHandle", "the server no longer knows the directory mounted at %s",
			target.Path)
	case err != nil || status.Broken != nil:
		report.addf(backends.Inaccessible, "MountBroken", "%v", errors.Join(err, status.Broken))
	case !volume.showsAt(target, status.Point):
		report.addf(backends.Inaccessible, "MountLost", "the volume is no longer mounted at %s", target.Path)
	}
	return status, true
}

func (n *Node) askAdapter(
	ctx context.Context, checker backends.HealthChecker, link backends.Link, id string,
) []backends.Problem {
	problems, err := n.healthChecks.Share(ctx, id, func() []backends.Problem {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statLimit)
		defer cancel()
		return checker.CheckHealth(ctx, link)
	})
	if err != nil {
		return []backends.Problem{
			{Severity: backends.Degraded, Reason: "NotResponding", Message: "the store did not answer in time"},
		}
	}
	return problems
}
