package repository

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

// Maintenance would take an empty listing of indexes to mean that no pack is needed.
func TestAPageThatIsNoListingIsNoEmptyBucket(t *testing.T) {
	t.Parallel()
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "<html><body>Back soon</body></html>")
	}))
	defer proxy.Close()
	target := &Target{
		Target: backup.Target{
			Host: strings.TrimPrefix(proxy.URL, "http://"), PlainHTTP: true, Bucket: "hawser", Region: "here",
			Addressing: backup.PathAddressing,
		},
		secrets: map[string]string{accessKey: "a", secretKey: "b"},
	}
	must(t, target.connect())
	if found, err := blob.ListAllBlobs(t.Context(), bucket{target: target, client: target.server.Core}, ""); err == nil {
		t.Errorf("the page lists %v", found)
	}
}
