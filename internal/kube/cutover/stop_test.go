package cutover_test

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/hawser-csi/hawser/internal/kube/cutover"
)

func TestNoEvictionErasesAClaimThatWasDeletedUnderThePod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := database(t, 1)
		c.Snapshots["data-db-0"] = "then"
		if err := c.Client().Claims("ns").Delete(t.Context(), "wal-db-0", metav1.DeleteOptions{}); err != nil {
			t.Fatal(err)
		}
		err := run(t.Context(), engine(c, io.Discard), cutover.Target{}, false, "data-db-0")
		if !strings.Contains(fmt.Sprint(err), "wal-db-0, which is deleted") {
			t.Error("the restore gave", err)
		}
	})
}
