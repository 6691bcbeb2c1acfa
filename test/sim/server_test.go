package sim

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// spy notes a failure in place of failing.
type spy struct {
	testing.TB
	failed bool
}

func (s *spy) Errorf(string, ...any) { s.failed = true }

func TestSloppyRequestFailsTheTest(t *testing.T) {
	type body struct {
		Size int64 `json:"size,string"`
	}
	for text, sloppy := range map[string]bool{
		`{"size":"8"}`: false, `{"size":8}`: true, `{"Size":"8"}`: true, `{"size":"8","more":1}`: true, ``: true,
	} {
		watched, reply := &spy{TB: t}, httptest.NewRecorder()
		request := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(text))
		request.Header.Set("Content-Type", "application/json")
		Handle(NewServer(watched), func(*http.Request, body) Answer { return OK(None{}) })(reply, request)
		if watched.failed != sloppy || (reply.Code == http.StatusBadRequest) != sloppy {
			t.Errorf("%s: status %d, and the test failed is %v", text, reply.Code, watched.failed)
		}
	}
}
