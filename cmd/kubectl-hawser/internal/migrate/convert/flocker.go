package convert

import (
	"cmp"
	"errors"

	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// flockerSource has no address or credentials: the plugin took them from kubelet's environment.
func flockerSource() source {
	return source{
		store: &Store{
			Backend:  "flocker",
			Endpoint: "https://" + blank + ".invalid:4523",
			advice: []string{
				"fill in endpoint, from kubelet's FLOCKER_CONTROL_SERVICE_HOST and FLOCKER_CONTROL_SERVICE_PORT",
			},
			secret: `"ca.crt", "tls.crt" and "tls.key", ` +
				`from cluster.crt, apiuser.crt and apiuser.key in the nodes' /etc/flocker`,
		},
		fsType:  "ext4",
		sharing: oneNode,
	}
}

func (v *volume) flocker() (source, error) {
	s, src := v.pv.Spec.Flocker, flockerSource()
	if s.DatasetUUID != "" && s.DatasetName != "" {
		return src, errors.New("it has both flocker.datasetUUID and flocker.datasetName; keep one")
	}
	src.name = cmp.Or(s.DatasetUUID, s.DatasetName)
	return src, required("flocker.datasetUUID or flocker.datasetName", src.name)
}

func (c *class) flocker() (source, error) {
	return flockerSource(), params.New(c.sc.Parameters).Err()
}
