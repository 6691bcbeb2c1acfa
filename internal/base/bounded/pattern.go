package bounded

import (
	"regexp"
	"unicode/utf8"
)

// Matcher accepts text that matches an expression and is not too long.
type Matcher struct {
	expression *regexp.Regexp
	longest    int
}

// Pattern takes the limit in characters apart from the expression, which would compile to a copy for each of them.
func Pattern(expression string, longest int) Matcher {
	return Matcher{regexp.MustCompile(expression), longest}
}

// MatchString is regexp's.
func (m Matcher) MatchString(text string) bool {
	return utf8.RuneCountInString(text) <= m.longest && m.expression.MatchString(text)
}
