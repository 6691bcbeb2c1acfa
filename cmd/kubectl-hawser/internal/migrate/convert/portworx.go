package convert

import (
	"cmp"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

const tokenName, tokenNamespace = "openstorage.io/auth-secret-name", "openstorage.io/auth-secret-namespace"

// portworxParameters are the ones that Hawser takes under the same names.
var portworxParameters = []string{
	"fs", "repl", "block_size", "io_priority", "priority_io", "snap_interval", "aggregation_level", "ephemeral",
	"shared", "sharedv4", "sticky", "journal", "nodiscard", "io_profile", "secure", "secret_key", "nodes", "group",
	"snap_schedule", "io_throttle_rd_iops", "io_throttle_wr_iops", "io_throttle_rd_bw", "io_throttle_wr_bw", "labels",
}

// portworxSource points at the Service that the plugin used. Only a secured cluster has a token.
func portworxSource(token *corev1.SecretReference) source {
	store := &Store{
		Backend:  "portworx",
		Endpoint: "http://portworx-service.kube-system:9021",
		advice: []string{
			"the old objects have no address, so endpoint is Portworx's usual Service; fill in your own if it differs",
		},
	}
	if token != nil {
		store.secret = `a token under "auth-token", since unmounting needs one and Kubernetes sends none`
	}
	return source{store: store, secrets: secrets{controller: token, node: token}, sharing: manyWriters}
}

func (v *volume) portworx() (source, error) {
	s := v.pv.Spec.PortworxVolume
	token := &corev1.SecretReference{Name: v.pv.Annotations[tokenName], Namespace: v.pv.Annotations[tokenNamespace]}
	src := portworxSource(v.secret(token))
	src.name, src.fsType, src.readOnly = s.VolumeID, cmp.Or(s.FSType, "ext4"), s.ReadOnly
	return src, required("portworxVolume.volumeID", s.VolumeID)
}

func (c *class) portworx() (source, error) {
	p, others := c.parameters(append([]string{tokenName, tokenNamespace}, portworxParameters...)...)
	src := portworxSource(secretIn(p, tokenName, tokenNamespace, claimNamespace))
	src.attributes = map[string]string{}
	for _, key := range portworxParameters {
		src.attributes[key] = p.String(key, "")
	}
	src.attributes["repl"] = p.String("repl", "1")
	src.attributes["fs"] = p.Enum("fs", "ext4", "none", "ext4", "xfs")
	if src.attributes["fs"] != "none" {
		src.fsType = src.attributes["fs"]
	}
	labels := p.List("labels")
	for _, key := range others {
		if value := c.sc.Parameters[key]; strings.ContainsAny(key+value, ",=") {
			c.notef("the parameter %q is dropped: the plugin made a label of it, "+
				"and labels cannot hold a comma or an equals sign", key)
		} else {
			c.notef("the parameter %q moves into labels, since the plugin made a label of it", key)
			labels = append(labels, key+"="+value)
		}
	}
	src.attributes["labels"] = strings.Join(labels, ",")
	return src, p.Err()
}
