package status

import (
	"fmt"
	"io"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/orphans"
	"github.com/hawser-csi/hawser/internal/base/bounded"
	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

// leftRows is how many of the volumes that have been left get a line, so that a large cluster fits a screen.
const leftRows = 20

// printLeft shows no problem, since a volume is kept on purpose until a person is sure of the new one.
func printLeft(table io.Writer, all []orphans.Left) {
	if len(all) > 0 {
		fmt.Fprintln(table, "\nOLD VOLUME\tOF\tSIZE\tAGE\tLEFT BY\tONCE YOU NEED NO WAY BACK")
	}
	for _, left := range all[:min(len(all), leftRows)] {
		advice := left.Delete
		if left.Kept != "" {
			advice = "keep it: " + left.Kept
		} else if left.By != cutover.Move && left.By != cutover.Drain {
			advice = "it has data that the claim's new volume never got; to discard that, " + advice
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n",
			left.Volume, left.Claim, bounded.Size(left.Size), age(left.Since), left.By, advice)
	}
	if more := len(all) - leftRows; more > 0 {
		fmt.Fprintf(table, "and %d newer ones, which -o json shows\n", more)
	}
}
