package status

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/release"
	"github.com/hawser-csi/hawser/internal/kube/adminapi"
	"github.com/hawser-csi/hawser/internal/kube/driverpod"
	"github.com/hawser-csi/hawser/internal/kube/wellknown"
)

// askControllers asks every running replica. Any of them may lead a sidecar, and so have a copy under way,
// or be the one that a firewall keeps from the nodes.
func (s *collector) askControllers(ctx context.Context, ask release.Asker) {
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	replicas := driverpod.Running(s.Pods, driverpod.Controller, s.Drivers...)
	statuses, errs := make([]adminapi.Status, len(replicas)), make([]error, len(replicas))
	targets, targetErrs := make([][]adminapi.Target, len(replicas)), make([]error, len(replicas))
	var asking sync.WaitGroup
	for i, replica := range replicas {
		asking.Go(func() { errs[i] = ask(ctx, replica, adminapi.GetStatus, s.classesOf(replica.Driver), &statuses[i]) })
		asking.Go(func() { targetErrs[i] = ask(ctx, replica, adminapi.CheckTargets, struct{}{}, &targets[i]) })
	}
	asking.Wait()
	s.targets = slices.Concat(targets...)
	var controllers []driverpod.Answer
	for i, replica := range replicas {
		if errs[i] != nil {
			s.add("pod "+replica.String(), driverpod.NoAnswer, driverpod.SeeLogs(replica.Pod), "%v", errs[i])
			continue
		}
		controllers = append(controllers, driverpod.Answer{Server: replica, Status: statuses[i]})
		if targetErrs[i] != nil && statuses[i].Channel != nil { // without a channel it is ControllerOutdated
			s.add("pod "+replica.String(), driverpod.NoAnswer, "if it is older than this plugin, upgrade the chart; "+
				"otherwise "+driverpod.SeeLogs(replica.Pod), "it did not check the backup targets: %v", targetErrs[i])
		}
	}
	for _, driver := range s.Drivers {
		s.answers = append(s.answers, driverpod.NodeAnswers(s.Pods, driver, controllers)...)
	}
	s.answers = append(s.answers, controllers...)
}

func (s *collector) classesOf(driver string) (classes []adminapi.Class) {
	for _, class := range s.classes {
		if class.Provisioner == driver {
			classes = append(classes, adminapi.Class{
				Name: class.Name, Parameters: class.Parameters, MountOptions: class.MountOptions,
			})
		}
	}
	return classes
}

// place is a store's name, and for a local store its node.
type place struct{ store, node string }

func (s *collector) noteAnswers() {
	rows := map[place]Store{}
	for _, answer := range s.answers {
		s.noteStores(answer, rows)
		s.noteAnswer(answer)
	}
	s.Stores = slices.AppendSeq(s.Stores, maps.Values(rows))
}

// noteStores takes a local store from each node, and a network store from the controller with the worst report.
func (s *collector) noteStores(answer driverpod.Answer, rows map[place]Store) {
	local := answer.Driver == wellknown.LocalDriver
	if local != driverpod.Node.Has(answer.Pod) {
		return
	}
	for _, seen := range answer.Stores {
		row := Store{Name: seen.Name, Backend: seen.Backend, Room: seen.Room, Health: healthy}
		about := "store " + seen.Name
		if local {
			row.Node, about = answer.Node(), about+" on "+answer.Node()
		}
		switch {
		case seen.Excluded:
			continue
		case !seen.Asked:
			row.Health = unknown
		case seen.Problem != "":
			row.Health = failing
			s.add(about, "StoreUnreachable", storeCures[local], "%s", seen.Problem)
		case seen.Full():
			s.add(about, "StoreFull", adminapi.FullCure, "%s", adminapi.FullAdvice)
		}
		at := place{row.Name, row.Node}
		if _, shown := rows[at]; !shown || row.Health == failing {
			rows[at] = row
		}
	}
}

var storeCures = map[bool]string{
	true: "mount the store's disk or activate its volume group on that node, or correct its entry in stores and helm " +
		"upgrade; if the node is not to have the store, list the others in its key nodes",
	false: "start its server or restore the network to it; or correct its Secret, or its entry in stores and helm upgrade",
}

func remakeClass(name string) string {
	return "a class cannot be edited, so kubectl delete storageclass " + name + ", which touches no volume, " +
		"and make it again, corrected"
}

func (s *collector) noteAnswer(answer driverpod.Answer) {
	for class, mistake := range answer.Classes {
		if mistake != "" {
			s.add("class "+class, "ClassInvalid", remakeClass(class)+
				"; until then its claims wait, perhaps as if there were no room", "%s", mistake)
		}
	}
	for _, p := range answer.Problems {
		about := s.nameOf(p.ID)
		s.add(about+" on "+answer.Node(), p.Reason, cureFor(p.Reason, about, answer.Server), "%s", p.Message)
	}
	// The local controller only waits for the work that a node has told of.
	passesOn := answer.Driver == wellknown.LocalDriver && driverpod.Controller.Has(answer.Pod)
	for _, work := range answer.Work {
		if about := s.nameOf(work.Subject); !passesOn || !s.busy[about] {
			s.addWork(Work{work.Name, about, answer.Node(), work.Began, work.Progress})
		}
	}
}
