package repository

import (
	"os"
	"reflect"
	"testing"
	_ "unsafe" // for linkname

	"github.com/kopia/kopia/repo/format"

	"github.com/hawser-csi/hawser/test/harness"
)

//go:linkname keyDerivers github.com/kopia/kopia/internal/crypto.keyDerivers
var keyDerivers map[string]interface{ deriveKeyFromPassword() }

// These tests open repositories hundreds of times, and kopia has no option for the cost of its scrypt.
// The tests that run hawser-backup pay the real one.
func TestMain(m *testing.M) {
	if request := os.Getenv(maintainVariable); request != "" {
		maintainAsChild(request)
		return
	}
	cost := reflect.ValueOf(keyDerivers[format.DefaultKeyDerivationAlgorithm]).Elem().FieldByName("n")
	reflect.NewAt(cost.Type(), cost.Addr().UnsafePointer()).Elem().SetInt(16)
	scryptCost = 16
	harness.Main(m)
}
