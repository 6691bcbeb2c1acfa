package status

import (
	"fmt"
	"io"

	"github.com/hawser-csi/hawser/cmd/kubectl-hawser/internal/orphans"
	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// leftRows is how many of the volumes that have been left get a line, so that a large cluster fits a screen.
const leftRows = 20

// keepLeft withholds the command that deletes an old volume while its claim has a problem with the new one.
func (s *collector) keepLeft() {
	reasons := map[string]string{}
	for _, p := range s.Problems {
		reasons[subjectOf(p)] = p.Reason
	}
	for i, left := range s.Left {
		if reason := reasons["claim "+left.Claim]; reason != "" && left.Kept == "" {
			s.Left[i].Kept, s.Left[i].Delete = "first cure its claim's "+reason, ""
		}
	}
}

// printLeft shows no problem, since a volume is kept on purpose until a person is sure of the new one.
func printLeft(table io.Writer, all []orphans.Left) {
	if len(all) > 0 {
		fmt.Fprintln(table, "\nOLD VOLUME\tOF\tSIZE\tAGE\tLEFT BY\tONCE YOU NEED NO WAY BACK")
	}
	for _, left := range all[:min(len(all), leftRows)] {
		advice := left.Delete
		if left.Kept != "" {
			advice = "keep it: " + left.Kept
		} else if !left.Copied {
			advice = "it has data that the claim's new volume never got; to discard that, " + advice
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n",
			left.Volume, left.Claim, bounded.Size(left.Size), age(left.Since), left.By, advice)
	}
	if more := len(all) - leftRows; more > 0 {
		fmt.Fprintf(table, "and %d newer ones, which -o json shows\n", more)
	}
}
