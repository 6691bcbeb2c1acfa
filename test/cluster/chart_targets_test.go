//go:build cluster

package cluster

import (
	"path"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/hawser-csi/hawser/pkg/driver/config"
)

func TestChartProjectsATokenWhereverATargetIsRead(t *testing.T) {
	const stores = `
snapshots: {enabled: true}
stores: {disk: {backend: local, path: /disk}, ceph: {backend: rbd, monitors: [192.0.2.1], secretName: c}}
backups:
  keyed: {endpoint: "https://s3.example", bucket: hawser, secretName: a}
  cloud: {endpoint: "https://s3.example", bucket: hawser, secretName: b, addressing: virtual, webIdentity: `
	const identity = `{endpoint: "https://sts.example", role: "arn:aws:iam::1:role/r"`
	for more, audience := range map[string]string{"}}": "sts.amazonaws.com", ", audience: rgw}}": "rgw"} {
		objects := render(t, stores+identity+more)
		file, err := config.Parse([]byte(find(objects, "ConfigMap", "hawser-local").Data["config.yaml"]))
		check(t, err)
		targets, err := file.BackupTargets()
		check(t, err)
		cloud := targets["cloud"]
		expect(t, "the target", string(cloud.Addressing)+" "+cloud.WebIdentity.Endpoint+" "+cloud.WebIdentity.Role,
			"virtual https://sts.example arn:aws:iam::1:role/r")
		var readers []string
		for _, o := range objects {
			pod := o.Spec.Template.Spec
			for _, container := range pod.Containers {
				for _, mount := range container.VolumeMounts {
					i := slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })
					if mount.MountPath != path.Dir(cloud.WebIdentity.TokenFile) {
						continue
					}
					token := pod.Volumes[i].Projected.Sources[0].ServiceAccountToken
					expect(t, "the token", token.Audience+" "+token.Path, audience+" "+path.Base(cloud.WebIdentity.TokenFile))
					readers = append(readers, pod.ServiceAccountName+"/"+container.Name)
				}
			}
		}
		slices.Sort(readers)
		expect(t, "the containers with the token", strings.Join(readers, " "),
			"hawser-controller/network hawser-node/local hawser-operator/operator")
	}
}

// A server would not start with these.
func TestChartRefusesTargetsThatCannotWork(t *testing.T) {
	for keys, named := range map[string]string{
		`endpoint: "https://s3.example", bucket: hawser, webIdentity: {role: r}`: "webIdentity",
		`endpoint: "https://s3.example", bucket: hawser/prod`:                    "bucket",
		`endpoint: "https://s3.example", bucket: Hawser, addressing: virtual`:    "bucket",
		`endpoint: "https://192.0.2.1", bucket: hawser, addressing: virtual`:     "endpoint",
	} {
		_, err := template("snapshots: {enabled: true}\nbackups: {t: {secretName: s, " + keys + "}}")
		if err == nil || !strings.Contains(err.Error(), "/backups/t/"+named) {
			t.Errorf("%s gave %v", keys, err)
		}
	}
}
