package placement

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

const (
	zoneLabel = "topology.kubernetes.io/zone"
	// conditionTaint starts the taints that Kubernetes puts on a node while it is cordoned or in trouble.
	conditionTaint = "node.kubernetes.io/"
)

// merit is how good a node is for a standby.
type merit struct {
	// fits means that the volumes' pods could run there, and open that the node takes new pods just now.
	fits, open bool
	// otherZone is also true where no zones are known.
	otherZone bool
}

func (m merit) ideal() bool { return m.fits && m.otherZone }

// betterThan leaves out what is not worth a new copy.
func (m merit) betterThan(other merit) bool {
	return cmp.Or(trueFirst(m.fits, other.fits), trueFirst(m.otherZone, other.otherZone)) < 0
}

// meritOf takes a node that was not listed, and so is new, to fit.
func meritOf(node, source nodeObject, pods []podObject) merit {
	zone := source.Metadata.Labels[zoneLabel]
	m := merit{fits: true, open: !node.Spec.Unschedulable}
	m.otherZone = zone == "" || node.Metadata.Labels[zoneLabel] != zone
	for _, t := range node.Spec.Taints {
		switch {
		case t.Effect == "PreferNoSchedule":
		case strings.HasPrefix(t.Key, conditionTaint):
			m.open = false
		case len(pods) == 0: // a pod that is not known yet most likely tolerates what its own node has, and no more
			m.fits = m.fits && slices.Contains(source.Spec.Taints, t)
		default:
			m.fits = m.fits && !slices.ContainsFunc(pods, func(p podObject) bool { return !p.tolerates(t) })
		}
	}
	if node.Metadata.Name != "" && slices.ContainsFunc(pods, func(p podObject) bool { return !p.selects(node) }) {
		m.fits = false
	}
	return m
}

type nodeObject struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec struct {
		Unschedulable bool
		Taints        []taint
	}
}

type taint struct{ Key, Value, Effect string }

type toleration struct{ Key, Operator, Value, Effect string }

type podObject struct {
	Metadata struct{ UID string }
	Spec     struct {
		NodeSelector map[string]string
		Tolerations  []toleration
		Affinity     struct {
			NodeAffinity struct {
				Required struct{ NodeSelectorTerms []term } `json:"requiredDuringSchedulingIgnoredDuringExecution"`
			}
		}
	}
}

type term struct{ MatchExpressions, MatchFields []requirement }

type requirement struct {
	Key, Operator string
	Values        []string
}

func (p podObject) tolerates(t taint) bool {
	return slices.ContainsFunc(p.Spec.Tolerations, func(o toleration) bool {
		return cmp.Or(o.Effect, t.Effect) == t.Effect && cmp.Or(o.Key, t.Key) == t.Key &&
			(o.Operator == "Exists" || o.Value == t.Value)
	})
}

func (p podObject) selects(node nodeObject) bool {
	for key, value := range p.Spec.NodeSelector {
		if !(requirement{key, "In", []string{value}}).holds(node.Metadata.Labels) {
			return false
		}
	}
	all := func(requirements []requirement, of map[string]string) bool {
		return !slices.ContainsFunc(requirements, func(r requirement) bool { return !r.holds(of) })
	}
	terms := p.Spec.Affinity.NodeAffinity.Required.NodeSelectorTerms
	return len(terms) == 0 || slices.ContainsFunc(terms, func(t term) bool {
		return len(t.MatchExpressions)+len(t.MatchFields) > 0 && all(t.MatchExpressions, node.Metadata.Labels) &&
			all(t.MatchFields, map[string]string{"metadata.name": node.Metadata.Name})
	})
}

func (r requirement) holds(labels map[string]string) bool {
	value, has := labels[r.Key]
	switch r.Operator {
	case "In", "NotIn":
		return (has && slices.Contains(r.Values, value)) == (r.Operator == "In")
	case "Exists", "DoesNotExist":
		return has == (r.Operator == "Exists")
	}
	number, err := strconv.ParseInt(value, 10, 64)
	bound, boundErr := strconv.ParseInt(strings.Join(r.Values, ","), 10, 64)
	return cmp.Or(err, boundErr) == nil && (r.Operator == "Gt" && number > bound || r.Operator == "Lt" && number < bound)
}
