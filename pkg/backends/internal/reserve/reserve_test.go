package reserve

import (
	"fmt"
	"testing"

	"pgregory.net/rapid"

	"github.com/hawser-csi/hawser/pkg/backends/params"
	"github.com/hawser-csi/hawser/test/property"
)

func read(text string) (int64, error) {
	keys := params.New(map[string]string{"reserve": text})
	return Read(keys).Of(1000), keys.Err()
}

func TestASizeOrAShareIsReadAsTyped(t *testing.T) {
	property.Check(t, func(t *rapid.T) {
		n := rapid.Int64Range(0, 999_999).Draw(t, "number")
		for unit, size := range map[string]int64{"Mi": 1 << 20, "Gi": 1 << 30, " Ti": 1 << 40, "%": 10} {
			got, err := read(fmt.Sprint(n, unit))
			if refused := unit == "%" && n >= 100; refused != (err != nil) || !refused && got != n*size {
				t.Fatalf("%d%s: got %d, %v", n, unit, got, err)
			}
		}
	})
	for _, text := range []string{"10", "10G", "1.5Gi", "-1Gi", "10,5%", "9999999Ti"} {
		if _, err := read(text); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}
