package promises

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/harness"
)

func TestALimitThatCannotBeEnforcedIsNeverIgnored(t *testing.T) {
	r := start(t)
	r.Node.Env = append(r.Node.Env, "HAWSER_CGROUP="+r.bin)
	r.Node.Restart(t)
	for want, class := range map[string]map[string]string{
		"these are directories": {"layout": "directory", "bandwidthLimitInKbps": "1024"},
		"at least 2":            {"iopsLimit": "1"},
		"whole number":          {"iopsLimit": "1k"},
	} {
		_, err := r.Create(r.once, harness.Claim{Parameters: class})
		harness.WantCode(t, err, codes.InvalidArgument, want)
	}

	v := r.Volume(t, harness.Claim{Parameters: map[string]string{"iopsLimit": "100"}})
	harness.Must(t, v.Stage(t.Context(), r.Node))
	for uid, want := range map[string]string{"": "podInfoOnMount", "1-a": "not a cgroup v2"} {
		pod := v.Target(r.Node, harness.Pod{Context: map[string]string{"csi.storage.k8s.io/pod.uid": uid}})
		harness.WantCode(t, pod.Publish(r.once), codes.FailedPrecondition, "cannot be enforced", want)
		r.wantMounts(pod.Path, 0)
	}
}
