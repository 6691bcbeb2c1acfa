package params

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Variable is a ${Name} that a parameter may hold.
type Variable struct {
	Name, Value string
	// Cure says what to do if Value is empty.
	Cure string
}

var reference = regexp.MustCompile(`\$\{[^}]*\}?`)

// Expand fills in the variables of a path's template. Each value must be a plain name.
func Expand(template string, variables ...Variable) (path string, err error) {
	var names []string
	for _, v := range variables {
		names = append(names, "${"+v.Name+"}")
	}
	path = reference.ReplaceAllStringFunc(template, func(name string) string {
		i := slices.Index(names, name)
		if i < 0 {
			err = fmt.Errorf("%q is not one of %s", name, strings.Join(names, ", "))
			return ""
		}
		switch value := variables[i].Value; {
		case value == "":
			err = fmt.Errorf("%s is unknown; %s", name, variables[i].Cure)
		case value == "." || strings.ContainsAny(value, "/$") || value != strings.TrimSpace(value):
			err = fmt.Errorf("%s is %q, which is not a plain name", name, value)
		}
		return variables[i].Value
	})
	return path, err
}
