package convert

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"

	"sigs.k8s.io/yaml"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

// Values returns the Helm values that the installation lacks. Their stores also suit the driver's config file.
func (p *Plan) Values() ([]byte, error) {
	static := p.static
	static.LocalPaths = p.installed.localPaths(static.LocalPaths)
	type chartStore struct {
		*Store
		StorageClass map[string]bool `json:"storageClass,omitempty"`
	}
	stores := map[string]chartStore{}
	for name, s := range p.stores {
		stores[name] = chartStore{Store: s}
		// Its volumes and classes name their own Secrets, which a class of the chart's would not.
		if s.SecretDir == "" && (s.Backend == "rbd" || s.Backend == "scaleio") {
			stores[name] = chartStore{s, map[string]bool{"create": false}}
		}
	}
	return yaml.Marshal(struct {
		Stores map[string]chartStore `json:"stores"`
		Static Static                `json:"static,omitzero"`
	}{stores, static})
}

// Report says what converts, what changes on the way, and what is left for the user to do. It ends with the Values.
func (p *Plan) Report() (string, error) {
	var report strings.Builder
	section := func(title string, lines []string) {
		if len(lines) > 0 {
			fmt.Fprintf(&report, "\n%s:\n", title)
		}
		for _, line := range lines {
			fmt.Fprintf(&report, "  %s\n", bounded.Text(line))
		}
	}
	var notes, failures, leftAlone []string
	for _, o := range p.outcomes() {
		if o.Err != nil {
			failures = append(failures, o.Name+": "+o.Err.Error())
			continue
		}
		for _, note := range o.notes {
			notes = append(notes, o.Name+": "+note)
		}
	}
	for _, kind := range slices.Sorted(maps.Keys(p.leftAlone)) {
		leftAlone = append(leftAlone, fmt.Sprint(p.leftAlone[kind], " ", kind))
	}
	report.WriteString(p.table())
	section("Cannot be converted", failures)
	section("Notes", notes)
	section("Inline volumes, each of which needs a PV and a PVC in its place", p.inline)
	section("Left alone", leftAlone)
	section("Before you install the stores", p.advice())
	section("Before you swap", p.warnings())
	if len(p.stores) == 0 && !p.static.NFS && !p.static.ISCSI && len(p.static.LocalPaths) == 0 {
		return report.String(), nil
	}
	values, err := p.Values()
	report.WriteString("\n# Helm values to add to the release; --values-file writes them to a file.\n")
	return report.String() + string(values), err
}

func (p *Plan) table() string {
	outcomes := p.outcomes()
	if len(outcomes) == 0 {
		return "There are no in-tree volumes or classes to convert.\n"
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, "OBJECT\tPLUGIN\tRESULT\tPOINTS AT")
	for _, o := range outcomes {
		result := "converts\t" + bounded.Text(o.target)
		if o.Err != nil {
			result = "refused\t-"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\n", o.Name, o.plugin, result)
	}
	_ = table.Flush() // a strings.Builder cannot fail
	return text.String()
}

func (p *Plan) advice() []string {
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(p.stores)) {
		store := p.stores[name]
		for _, advice := range store.advice {
			lines = append(lines, name+": "+advice)
		}
		if store.secret != "" {
			const format = "%s: create the Secret %[1]q in the release's namespace, with %s"
			lines = append(lines, fmt.Sprintf(format, name, store.secret))
		}
		if store.InsecureSkipVerify {
			lines = append(lines,
				name+": insecureSkipVerify is on, which is what sslEnabled: false meant; turn it off if you can")
		}
	}
	return lines
}

func (p *Plan) warnings() []string {
	var lines []string
	for _, user := range slices.Sorted(maps.Keys(p.fencers)) {
		lines = append(lines, fenceAdvice(user))
	}
	if !haveDriver {
		lines = append(lines, "run this once on Linux, where it also puts each result through the driver's own checks")
	}
	return lines
}
