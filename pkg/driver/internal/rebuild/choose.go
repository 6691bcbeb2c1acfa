package rebuild

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// question is all that a choice depends on, beside the target.
type question struct {
	Request
	place
	// claims are those of the namespace, by name.
	claims map[string]claim
	// promised stands in for the claims' plans where there is no Kubernetes.
	promised plan
	// lastHere is the time of the newest backup that this namespace has made of a claim of this name.
	lastHere time.Time
}

// choice has no plan if the claim is to be empty.
type choice struct {
	plan plan
	// story is the text of the claim's event. It is empty for a claim that restoreFrom does not concern.
	story string
	// passedOver says that the claim has a newer backup than the one that it gets.
	passedOver bool
	uid        string
}

func (q question) isOwn(b backup.Backup) bool { return b.Claim == q.Claim }

// mayBeOwn allows for a backup that names no claim, unless a schedule has named it after another.
func (q question) mayBeOwn(b backup.Backup) bool {
	return q.isOwn(b) || b.Claim == "" && (b.Series() == "" || strings.HasPrefix(b.Series(), q.Claim+"-"))
}

// choose does no I/O.
func (q question) choose(survey backup.Survey) (choice, error) {
	all := q.named(survey.Backups)
	if i := slices.IndexFunc(all, func(b backup.Backup) bool { return q.isOwn(b) && q.inNamespace(b) }); i >= 0 {
		q.lastHere = all[i].Created
	}
	permitted := q.permitted(all)
	p, err := q.planFrom(permitted)
	if err != nil {
		return choice{}, err
	} else if p != nil {
		return q.describe(p, permitted), nil
	}
	if i := slices.IndexFunc(permitted, q.mayBeOwn); i >= 0 {
		return choice{}, fmt.Errorf("the backup %s names no claim, and may be this one's; if it is, %s; "+
			"if not, give false in place of the id", permitted[i].SnapshotName, q.cure(permitted[i].ID))
	} else if slices.ContainsFunc(all, q.mayBeOwn) {
		return choice{}, fmt.Errorf("its backups are those of an earlier namespace named %s; an administrator can allow "+
			`them with: kubectl -n %s patch configmap %s -p '{"data":{"%[1]s":"%[4]s"}}'; or to start empty %s`,
			q.Namespace, q.home, ownersName, q.namespace.UID, q.cure(""))
	} else if survey.Homeless != "" {
		return choice{}, fmt.Errorf("the backup %s, of a VolumeGroupSnapshot, names no namespace and may be this claim's; "+
			"an administrator can back its volume up again, import it or delete it; or to start empty %s",
			survey.Homeless, q.cure(""))
	} else if !q.known(survey) {
		return choice{}, fmt.Errorf("%s has no backup of it, and none from an earlier cluster, so it may be the wrong "+
			"place; check its bucket and prefix, or mount its disk; if no earlier cluster has used it, an administrator "+
			"must once run: kubectl hawser backup confirm %s", survey.Where, q.Target)
	}
	return choice{story: fmt.Sprintf("The claim starts empty, since the target %s has no backup of it", q.Target)}, nil
}

// named returns the backups, the newest first, under the names of the claims that their volumes served.
func (q question) named(listed []backup.Backup) []backup.Backup {
	all := slices.SortedFunc(slices.Values(listed), func(a, b backup.Backup) int { return b.Created.Compare(a.Created) })
	backup.NameClaims(all, map[string][]string{q.Namespace: append(slices.Collect(maps.Keys(q.claims)), q.Claim)})
	names := map[string]string{}
	for _, b := range all {
		names[b.Volume] = cmp.Or(names[b.Volume], b.Claim)
	}
	for i, b := range all {
		all[i].Claim = cmp.Or(b.Claim, names[b.Volume])
	}
	return all
}

// planFrom returns no plan if none of the backups is the claim's.
func (q question) planFrom(permitted []backup.Backup) (plan, error) {
	if id := q.claims[q.Claim].asks(); id != "" {
		b, err := q.find(id, permitted)
		if err != nil {
			return nil, fmt.Errorf("its annotation %s must be false, or the id of a backup that it can have: %w",
				restoreKey, err)
		}
		members := backup.Sets(permitted)[b.ID]
		if b.Claim == "" || backup.WhyNotWhole(members) != "" {
			b.Claim = q.Claim
			members = []backup.Backup{b}
		}
		return planOf(members), nil
	}
	if p := q.agreed(); p != nil {
		b, err := q.find(p[q.Claim].Backup, permitted)
		if err == nil && q.isOwn(b) {
			return p, q.checkOthers(p)
		} else if len(p) > 1 {
			return nil, fmt.Errorf("%s are being restored to one instant, but %w; delete all of these claims, and the "+
				"new ones will get the newest whole set", strings.Join(slices.Sorted(maps.Keys(p)), " and "),
				cmp.Or(err, errNoSuchBackup))
		}
	}
	return q.newest(permitted)
}

var errNoSuchBackup = errors.New("the target has no such backup of this claim")

func (q question) find(id string, permitted []backup.Backup) (backup.Backup, error) {
	i := slices.IndexFunc(permitted, func(b backup.Backup) bool { return b.ID == id && q.mayBeOwn(b) })
	if i < 0 {
		return backup.Backup{}, fmt.Errorf("%w: %.140s", errNoSuchBackup, id)
	} else if damage := permitted[i].Damage; damage != "" {
		return backup.Backup{}, fmt.Errorf("the backup %s is damaged: %s", id, damage)
	}
	return permitted[i], nil
}

// newest chooses for the whole namespace, so that the answer is the same whichever claim asks.
func (q question) newest(permitted []backup.Backup) (plan, error) {
	candidates := q.preferOwn(permitted)
	chosen, skipped := backup.Latest(candidates, func(backup.Backup) bool { return true })
	i := slices.IndexFunc(chosen, q.isOwn)
	if i < 0 {
		return nil, q.explainSkipped(skipped)
	}
	members := backup.Sets(candidates)[chosen[i].ID]
	if members == nil {
		members = chosen[i : i+1]
	}
	for _, member := range members {
		if rival, why := q.rivalOf(member, permitted); why != "" {
			asked := q
			asked.Claim = member.Claim
			return nil, fmt.Errorf("the newest backup of %s, of %s, %s; to take the one of %s, %s; "+
				"or to take the newest, give the id %s", member.Claim, stamp(member.Created), why, stamp(rival.Created),
				asked.cure(rival.ID), member.ID)
		}
	}
	p := planOf(members)
	return p, q.checkOthers(p)
}

// explainSkipped returns nil if the claim has no backups at all.
func (q question) explainSkipped(skipped []backup.Skipped) error {
	own := slices.DeleteFunc(skipped, func(b backup.Skipped) bool { return !q.isOwn(b.Backup) })
	if len(own) == 0 {
		return nil
	}
	cure := "to start empty " + q.cure("")
	if i := slices.IndexFunc(own, func(b backup.Skipped) bool { return b.Damage == "" }); i >= 0 {
		cure = fmt.Sprintf("to take the one of %s by itself %s", stamp(own[i].Created), q.cure(own[i].ID))
	}
	return fmt.Errorf("none of its backups is whole and of one instant with its pod's others; the newest was skipped "+
		"since %s; %s", own[0].Why, cure)
}

func planOf(members []backup.Backup) plan {
	p := plan{}
	for _, b := range members {
		p[cmp.Or(b.Claim, b.Volume)] = part{Backup: b.ID, Taken: b.Created}
	}
	return p
}

func (q question) describe(p plan, permitted []backup.Backup) choice {
	own := p[q.Claim]
	c := choice{plan: p, story: fmt.Sprintf("The claim was filled from its backup of %s, %s", stamp(own.Taken), own.Backup)}
	if len(p) > 1 {
		c.story += ", which is one instant of " + strings.Join(slices.Sorted(maps.Keys(p)), " and ")
	}
	if i := slices.IndexFunc(permitted, q.isOwn); i >= 0 && permitted[i].Created.After(own.Taken) {
		c.passedOver = true
		c.story += fmt.Sprintf(". It has a newer one, of %s, which was passed over; kubectl hawser backup list shows it",
			stamp(permitted[i].Created))
	}
	return c
}
