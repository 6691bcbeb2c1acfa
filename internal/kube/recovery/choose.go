package recovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// ClockSlack is how far ahead of the API server's clock a node's may be before its copies are distrusted.
const ClockSlack = 5 * time.Minute

// Criteria say which Point is wanted. The zero value wants a claim's own newest.
type Criteria struct {
	// At is the latest time. Times are compared to the second, which is how lists show them.
	At time.Time
	// Inherit prefers the copies of an earlier claim of the same namespace and name.
	Inherit bool
	// Mixed takes each claim by itself if the claims have no common instant.
	Mixed bool
}

// Pick is what one claim is restored from.
type Pick struct {
	Claim string
	// Point is nil for a claim that is to be empty.
	Point *Point
	Copy  backup.Backup
	// Inherited means that the copy is of an earlier claim of the name, and Current that it is of the claim's volume.
	Inherited, Current bool
}

// Choice is what some claims of one namespace are restored from.
type Choice struct {
	Namespace string
	Picks     []Pick
	// Notes are sentences for the plan, such as why a newer copy was passed over.
	Notes []string
}

// The reasons for which Choose finds nothing.
var (
	ErrNoCopy    = errors.New("no backup")
	ErrNoInstant = errors.New("no backup of one instant")
	ErrInherited = errors.New("only an earlier claim of the name, or one in another cluster, has a backup")
)

// Choose finds the newest Point that has an undamaged copy of every one of the claims.
// If it fails, the Choice still has its notes.
func (c *Catalog) Choose(ctx context.Context, namespace string, claims []string, want Criteria) (Choice, error) {
	lineages, err := c.lineages(ctx, namespace, claims)
	if err != nil {
		return Choice{}, err
	}
	choice, err := c.choose(lineages, want)
	if errors.Is(err, ErrNoInstant) && want.Mixed {
		choice, err = Choice{Notes: []string{"The claims get different instants, so the application may not start."}}, nil
		for _, l := range lineages {
			alone, failure := c.choose([]lineage{l}, want)
			choice.Add(alone)
			err = errors.Join(err, failure)
		}
	}
	choice.Namespace = namespace
	return choice, err
}

// Add appends another choice of the same namespace.
func (c *Choice) Add(other Choice) {
	c.Picks, c.Notes = append(c.Picks, other.Picks...), append(c.Notes, other.Notes...)
}

func (c *Catalog) choose(claims []lineage, want Criteria) (Choice, error) {
	own, err := c.newest(claims, want.At, false)
	inherited, none := c.newest(claims, want.At, true)
	switch {
	case want.Inherit && !errors.Is(none, ErrNoCopy): // the claims' own may be of empty volumes
		return inherited, none
	case none != nil:
	case errors.Is(err, ErrNoCopy) || errors.Is(err, ErrNoInstant) && !want.Mixed:
		return own, fmt.Errorf("%s: %w, of %s", namesOf(claims), ErrInherited, Stamp(inherited.Picks[0].Point.Time))
	case err == nil:
		own.Notes = append(own.Notes, fmt.Sprintf("If %s was made again empty: an earlier claim of that name has a "+
			"%s of %s, which restore --inherit takes.", namesOf(claims), inherited.Picks[0].Point.Kind,
			Stamp(inherited.Picks[0].Point.Time)))
	}
	return own, err
}

// newest looks either among the points that are all the claims' own, or among those that are not.
func (c *Catalog) newest(claims []lineage, at time.Time, inherited bool) (choice Choice, _ error) {
	var later *Point
	seen := map[string]bool{}
	for _, point := range c.pointsOf(claims...) {
		picks := picksIn(point, claims)
		if inherited != slices.ContainsFunc(picks, func(p Pick) bool { return p.Inherited }) {
			continue
		}
		unwanted := cmp.Or(whyUndone(picks, claims, at), c.whyTooLate(point, at))
		why := cmp.Or(unwanted, c.whyNot(point, picks, claims))
		switch {
		case point.isAfter(at):
			if why == "" {
				later = point
			}
			continue
		case point.unread && unwanted == "":
			return choice, fmt.Errorf("the newest backup of %s, of %s, cannot be checked: %w",
				picks[0].Claim, Stamp(point.Time), c.Unread)
		case why == "":
			choice.Picks = picks
		case len(choice.Notes) < maxSkipped:
			choice.Notes = append(choice.Notes, fmt.Sprintf("The %s of %s made at %s is passed over, since %s.",
				point.Kind, picks[0].Claim, Stamp(point.Time), why))
		}
		for _, pick := range picks {
			seen[pick.Claim] = seen[pick.Claim] || pick.Copy.Damage == "" && unwanted == ""
		}
		if why == "" {
			break
		}
	}
	if later != nil {
		choice.Notes = append(choice.Notes,
			fmt.Sprintf("The next %s of %s is of %s.", later.Kind, namesOf(claims), Stamp(later.Time)))
	}
	switch without := slices.DeleteFunc(slices.Clone(claims), func(l lineage) bool { return seen[l.name] }); {
	case choice.Picks != nil:
		return choice, nil
	case len(without) > 0:
		return choice, fmt.Errorf("there is %w of %s%s", ErrNoCopy, namesOf(without), c.caveat(at))
	}
	return choice, fmt.Errorf("there is %w of %s%s", ErrNoInstant, namesOf(claims), c.caveat(at))
}

func (p *Point) isAfter(at time.Time) bool {
	return !at.IsZero() && p.Time.Truncate(time.Second).After(at)
}

// maxSkipped bounds the notes on a claim whose every set is mixed.
const maxSkipped = 3

// pointsOf returns the points that have a copy of any of the claims, the newest first.
func (c *Catalog) pointsOf(claims ...lineage) (points []*Point) {
	for i := range c.Points {
		if point := &c.Points[i]; picksIn(point, claims) != nil {
			points = append(points, point)
		}
	}
	slices.SortStableFunc(points, func(a, b *Point) int { return b.Time.Compare(a.Time) })
	return points
}

func picksIn(point *Point, claims []lineage) (picks []Pick) {
	for _, l := range claims {
		if i := slices.IndexFunc(point.Members, l.isOf); i >= 0 {
			b := point.Members[i]
			picks = append(picks, Pick{l.name, point, b, !l.owns(b), l.isCurrent(b)})
		}
	}
	return picks
}

// whyUndone is like whyNot, for copies of writes that the claims had given up by the time that is wanted.
func whyUndone(picks []Pick, claims []lineage, at time.Time) string {
	for _, pick := range picks {
		l := claims[slices.IndexFunc(claims, func(l lineage) bool { return l.name == pick.Claim })]
		if when := l.undoneAt(pick); !pick.Inherited && !when.IsZero() && (at.IsZero() || at.After(when)) {
			return fmt.Sprintf("%s went back to older data at %s; restore --at %s takes it all the same",
				l.name, Stamp(when), Stamp(pick.Point.Time))
		}
	}
	return ""
}

// whyTooLate is like whyNot, for a copy that a node with a slow clock has dated before the time that is wanted.
func (c *Catalog) whyTooLate(point *Point, at time.Time) string {
	const slack = time.Minute // the contents of a group or a set may be made a little after its instant
	for _, member := range point.Members {
		if asked := c.asked[member.ID]; !at.IsZero() && asked.After(at) && asked.Sub(point.Time) > slack {
			return "it was asked for only at " + Stamp(asked) + ", so its node's clock may be slow"
		}
	}
	return ""
}

// whyNot completes the sentence "It is passed over, since", or returns "" if the claims can be restored from the picks.
func (c *Catalog) whyNot(point *Point, picks []Pick, claims []lineage) string {
	if i := slices.IndexFunc(picks, func(p Pick) bool { return p.Copy.Damage != "" }); i >= 0 {
		return fmt.Sprintf("the copy of %s is damaged: %s", picks[i].Claim, picks[i].Copy.Damage)
	} else if point.Time.After(c.Now.Add(ClockSlack)) {
		return "it is dated in the future"
	} else if slices.ContainsFunc(picks, func(p Pick) bool {
		return point.instants[p.Copy.Volume] != point.instants[picks[0].Copy.Volume]
	}) {
		return "its members have had no pass together, and so hold different instants"
	} else if len(picks) == len(claims) {
		return ""
	} else if set := picks[0].Copy.Set; set != nil && set.Mixed != "" {
		return "its set is mixed: " + set.Mixed
	}
	return "it was not taken with " + namesOf(slices.DeleteFunc(slices.Clone(claims), func(l lineage) bool {
		return slices.ContainsFunc(picks, func(p Pick) bool { return p.Claim == l.name })
	}))
}

func (c *Catalog) caveat(at time.Time) (text string) {
	if !at.IsZero() {
		text = " at or before " + Stamp(at)
	}
	if c.Unread != nil {
		text += ", in what could be read of the targets"
	}
	return text
}

func namesOf(claims []lineage) string {
	var names []string
	for _, l := range claims {
		names = append(names, l.name)
	}
	return strings.Join(names, " and ")
}
