package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// rowsPerStore is how many of a store's healthy nodes get a line, so that a large cluster fits a screen.
const rowsPerStore = 6

func age(since time.Time) string { return duration.HumanDuration(time.Since(since)) }

func (s Store) room() int64 { return *cmp.Or(s.Room, new(int64(0))) }

// Print writes the report for a person.
func (r Report) Print(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "STORE\tBACKEND\tNODE\tROOM\tHEALTH")
	for _, s := range shortened(r.Stores) {
		room := "-"
		if s.Room != nil {
			room = bounded.Size(*s.Room)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", s.Name, s.Backend, cmp.Or(s.Node, "all"), room, s.Health)
	}
	if len(r.Work) > 0 {
		fmt.Fprintln(table, "\nIN PROGRESS\tOF\tNODE\tFOR\tPROGRESS")
	}
	for _, w := range r.Work {
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", w.What, w.About, cmp.Or(w.Node, "-"), age(w.Began),
			cmp.Or(w.Progress, "-"))
	}
	printBackups(table, r.Backups)
	printStandbys(table, r.Standbys)
	printLeft(table, r.Left)
	if err := table.Flush(); err != nil {
		return err
	}
	for _, p := range r.Problems {
		fmt.Fprintf(out, "\n%s\n", p)
	}
	if len(r.Problems) == 0 {
		fmt.Fprintln(out, "\nNo problems.")
	}
	return nil
}

// shortened sums up the healthy nodes of a store that have the most room. The stores are in order of their names.
func shortened(stores []Store) (rows []Store) {
	for len(stores) > 0 {
		var passing []Store
		for name := stores[0].Name; len(stores) > 0 && stores[0].Name == name; stores = stores[1:] {
			if stores[0].Health == healthy {
				passing = append(passing, stores[0])
			} else {
				rows = append(rows, stores[0])
			}
		}
		if len(passing) > rowsPerStore {
			slices.SortStableFunc(passing, func(a, b Store) int { return cmp.Compare(a.room(), b.room()) })
			rest, sum := passing[rowsPerStore-1:], int64(0)
			for _, s := range rest {
				sum += s.room()
			}
			rest[0].Node, rest[0].Room, passing = fmt.Sprint(len(rest), " more"), &sum, passing[:rowsPerStore]
		}
		rows = append(rows, passing...)
	}
	return rows
}
