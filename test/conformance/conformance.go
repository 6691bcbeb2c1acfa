// Package conformance holds what every backend must do, beyond what csi-sanity asks.
// A backend joins by calling Run and Storm with a constructor.
package conformance

import (
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/hawser-csi/hawser/test/harness"
)

// Features are what a backend claims to do. Each adds checks.
type Features uint

// The features.
const (
	RawBlock Features = 1 << iota
	// OwnFilesystem means that the driver formats a device for each volume.
	OwnFilesystem
	// Snapshots include restores and clones.
	Snapshots
	Growth
	// GuardsDelete means that a volume in use is not deleted.
	GuardsDelete
	// OneWriter means that the storage refuses a second node. It needs a Setup with two.
	OneWriter
	// MultiNode means that nodes can share a volume. It needs a Setup with two.
	MultiNode
	Groups
	ChangedBlocks
	// NamesOnly means that the store has no room to note a volume's claim or cluster.
	NamesOnly
	// Portable means that snapshots can go to another store or to a backup, and come back.
	Portable
	// Encryption needs nodes whose kernel has dm-crypt.
	Encryption
	// Standbys needs a Setup with a Channel and two nodes, each with a store of its own.
	Standbys
)

// A Backend is one adapter, with one class of volumes.
type Backend struct {
	// New is called for each check, and may call t.Parallel if checks share nothing.
	New      func(t *testing.T) harness.Setup
	Features Features
	// TrackedBlock is the unit in which changed blocks are reported.
	TrackedBlock int64
	// Only, if given, names the checks to run on a variant of a backend that has passed them all.
	Only []string
	// OnlyEncrypted is for a backend whose plain volumes are checked elsewhere.
	OnlyEncrypted bool
	// Sample runs each check in one cell, as -matrix.sample does.
	Sample bool
}

func (b Backend) has(features Features) bool { return b.Features&features == features }

type check struct {
	name  string
	needs Features
	forms []form
	run   func(*testing.T, rig)
}

var checks = []check{
	{"Advertises", 0, oneForm, advertisesItsFeatures},
	{"Data", 0, anyForm, keepsData},
	{"ReadOnly", 0, anyForm, readOnlyBesideWriter},
	{"ReaderOnlyMode", 0, anyForm, readerOnlyMode},
	{"SubPath", 0, anyFilesystem, subPathStaysInside},
	{"OnePod", 0, anyForm, onePodAcrossRestart},
	{"Repeats", 0, anyForm, everyCallRepeats},
	{"Killed", 0, anyForm, survivesKills},
	{"Reboot", 0, anyForm, survivesReboot},
	{"Neighbours", 0, anyForm, neighboursUnstage},
	{"UpgradeFrom010", 0, anyFilesystem, from(harness.V010, takesOverVolumes)},
	{"UpgradeFrom020", 0, anyFilesystem, from(harness.V020, takesOverVolumes)},
	{"UpgradeWithBackups", Portable, anyForm, from(harness.V020, takesOverBackups)},
	{"Growth", Growth, anyForm, grows},
	{"Copies", Snapshots, anyForm, copiesHoldTheirInstant},
	{"CopiesOutliveSources", Snapshots, anyForm, copiesOutliveSources},
	{"DeleteInAnyOrder", Snapshots, anyForm, deletesInAnyOrder},
	{"OtherStore", Portable, anyForm, leavesItsStoreAndReturns},
	{"Backups", Portable, anyForm, backupsOutliveTheirVolumeAndEachOther},
	{"RestoreFrom", Portable, anyForm, claimsFillThemselves},
	{"Standby", Standbys, anyForm, outlivesItsNode},
	{"DeleteInUse", GuardsDelete, anyForm, refusesDeleteInUse},
	{"SecondNode", OneWriter, anyForm, refusesSecondNode},
	{"ReadWriteMany", MultiNode, sharable, nodesShareWrites},
	{"ModesInAnyOrder", MultiNode, sharable, firstModeDoesNotDecide},
	{"FirstUseAtOnce", MultiNode, sharable, nodesBeginAtOnce},
	{"ReadOnlyMany", MultiNode, anyForm, nodesShareReads},
	{"Secrets", 0, anyForm, keepsSecrets},
	{"Health", 0, anyForm, reportsFaults},
	{"GroupLife", Groups, anyForm, groupCallsRepeat},
	{"Groups", Groups, anyFilesystem, groupsAreOneInstant},
	{"GroupBackups", Portable | OwnFilesystem, anyFilesystem, groupBackupsAreOneInstant},
	{"ChangedBlocks", ChangedBlocks, []form{block}, deltaRebuildsSnapshot},
	{"Provenance", 0, oneForm, knowsWhoseItIs},
	{"HawserCheck", 0, oneForm, passesHawserCheck},
}

// Run runs each check that applies to the backend in each cell of the matrix, on a driver of its own.
// The harness adds to every one a search for leaked mounts, devices, processes, volumes and secrets.
func Run(t *testing.T, backend Backend) {
	for _, name := range backend.Only {
		if !slices.ContainsFunc(checks, func(c check) bool { return c.name == name && backend.has(c.needs) }) {
			t.Fatalf("no check named %q applies to this backend", name)
		}
	}
	for i, c := range checks {
		if !backend.has(c.needs) || backend.Only != nil && !slices.Contains(backend.Only, c.name) {
			continue
		}
		cells := backend.cells(c.forms)
		if c.needs == MultiNode && !backend.has(OwnFilesystem) { // what such a store shares is its files
			cells = backend.cells(anyFilesystem)
		}
		if (*sample || backend.Sample) && len(cells) > 0 {
			cells = cells[(uint64(i)+harness.StormSeed())%uint64(len(cells)):][:1]
		}
		for _, cell := range cells {
			t.Run(c.name+"/"+cell.String(), func(t *testing.T) { c.run(t, backend.rig(t, cell)) })
		}
	}
}

// A rig is what one check works with.
type rig struct {
	Backend
	cell
	setup harness.Setup
	// claim is the kind of volume to check.
	claim harness.Claim
}

// start starts the driver with its first node alone, which spares a guest.
func (r rig) start(t *testing.T) *harness.Driver {
	t.Helper()
	r.setup.Nodes = r.setup.Nodes[:min(1, len(r.setup.Nodes))]
	return harness.Start(t, r.setup)
}

func (r rig) startTwoNodes(t *testing.T) (d *harness.Driver, first, second *harness.Server) {
	t.Helper()
	if len(r.setup.Nodes) < 2 {
		t.Fatal("this check needs a Setup with two nodes")
	}
	d = harness.Start(t, r.setup)
	return d, d.Nodes[0], d.Nodes[1]
}

// keeper returns the server that makes the volumes. A controller with a Channel leaves local stores to the node.
func keeper(d *harness.Driver) *harness.Server {
	if d.Setup.Channel != 0 && d.Node.Topology != nil {
		return d.Node
	}
	return d.Controller
}

// mount makes a volume, mounts it on the first node and writes the label's pattern to it.
func (r rig) mount(t *testing.T, d *harness.Driver, label string) *harness.Target {
	t.Helper()
	target := d.Volume(t, r.claim).Mount(t, d.Node)
	target.Write(t, label)
	return target
}

// advertisesItsFeatures keeps a backend from being spared the checks of something that it offers.
func advertisesItsFeatures(t *testing.T, r rig) {
	d := r.start(t)
	for rpc, feature := range map[csi.ControllerServiceCapability_RPC_Type]Features{
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT: Snapshots,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME:           Snapshots,
		csi.ControllerServiceCapability_RPC_EXPAND_VOLUME:          Growth,
	} {
		if got := d.Can(t, rpc); got != r.has(feature) {
			t.Errorf("%v: advertised is %v, but claimed is %v", rpc, got, !got)
		}
	}
	reply, err := d.Controller.GetPluginCapabilities(t.Context(), &csi.GetPluginCapabilitiesRequest{})
	harness.Must(t, err)
	for service, feature := range map[csi.PluginCapability_Service_Type]Features{
		csi.PluginCapability_Service_GROUP_CONTROLLER_SERVICE:  Groups,
		csi.PluginCapability_Service_SNAPSHOT_METADATA_SERVICE: ChangedBlocks,
	} {
		// Not the converse: a store may have these for one class of volumes and not for another.
		if r.has(feature) && !slices.ContainsFunc(reply.GetCapabilities(), func(c *csi.PluginCapability) bool { return c.GetService().GetType() == service }) {
			t.Errorf("%v is claimed but not advertised", service)
		}
	}
}
