package recovery

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"k8s.io/apimachinery/pkg/util/duration"
)

// Stamp shows a time as `backup list` does.
func Stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// Print writes a table of what the claims get and how old that is, and then the notes.
func (c *Catalog) Print(out io.Writer, choices ...Choice) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	header := "NAMESPACE\tCLAIM\tFROM\tOF\tAGE\tID\n"
	for _, choice := range choices {
		for _, pick := range choice.Picks {
			fmt.Fprintf(table, "%s%s\t%s\t%s\n", header, choice.Namespace, pick.Claim, c.columns(pick))
			header = ""
		}
	}
	err := table.Flush()
	for _, choice := range choices {
		for _, note := range choice.Notes {
			fmt.Fprintln(out, note)
		}
	}
	return err
}

func (c *Catalog) columns(pick Pick) string {
	if pick.Point == nil {
		return "nothing: it will be empty\t-\t-\t-"
	}
	from := string(pick.Point.Kind)
	if made := pick.Copy.Cluster; pick.Inherited && made != "" && made != c.cluster {
		from += " from ANOTHER CLUSTER"
	} else if pick.Inherited {
		from += " of an earlier claim"
	} else if !pick.Current {
		from += " of an earlier volume"
	}
	age := duration.HumanDuration(max(0, c.Now.Sub(pick.Point.Time)))
	return strings.Join([]string{from, Stamp(pick.Point.Time), age, pick.Copy.ID}, "\t")
}
