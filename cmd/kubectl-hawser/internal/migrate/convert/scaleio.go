package convert

import (
	"cmp"
	"strings"

	"github.com/hawser-csi/hawser/pkg/backends/params"
)

const thin, thick = "ThinProvisioned", "ThickProvisioned"

// scaleIOStore reads the keys that a volume, a class and a store all have under the same names.
func scaleIOStore(p *params.Set) *Store {
	gateway := strings.TrimRight(p.Required("gateway", "the gateway's URL"), "/")
	s := &Store{
		Backend:          "scaleio",
		Gateway:          strings.TrimSuffix(gateway, "/api"),
		System:           p.Required("system", "the system's name"),
		ProtectionDomain: p.String("protectionDomain", blank),
		StoragePool:      p.String("storagePool", blank),
	}
	if strings.Contains(s.Gateway, "@") {
		p.Fail("gateway", "holds a user name, which belongs in the Secret")
	}
	if s.ProtectionDomain == blank || s.StoragePool == blank {
		s.advice = []string{"fill in protectionDomain and storagePool, which the old objects do not both name"}
	}
	return s
}

func (v *volume) scaleIO() (source, error) {
	s, class := v.pv.Spec.ScaleIO, cmp.Or(v.plan.classes[v.className()], params.New(nil))
	p := params.New(map[string]string{
		"gateway":          s.Gateway,
		"system":           s.System,
		"protectionDomain": cmp.Or(s.ProtectionDomain, class.String("protectionDomain", "")),
		"storagePool":      cmp.Or(s.StoragePool, class.String("storagePool", "")),
		"storageMode":      s.StorageMode,
	})
	store := scaleIOStore(p)
	store.InsecureSkipVerify = !s.SSLEnabled
	secret := v.secret(s.SecretRef)
	if secret == nil {
		p.Fail("secretRef", "is required: give the Secret with the gateway's username and password")
	}
	return source{
		store:      store,
		name:       s.VolumeName,
		attributes: map[string]string{"storageMode": p.Enum("storageMode", thin, thin, thick)},
		fsType:     cmp.Or(s.FSType, "xfs"),
		readOnly:   s.ReadOnly,
		secrets:    secrets{controller: secret, node: secret},
		sharing:    device,
	}, cmp.Or(required("scaleIO.volumeName", s.VolumeName), p.Err())
}

func (c *class) scaleIO() (source, error) {
	p, ignored := c.parameters("gateway", "system", "protectionDomain", "storagePool", "storageMode",
		"sslEnabled", "secretRef", "secretNamespace", "fsType", "readOnly")
	for _, key := range ignored {
		c.notef("the parameter %q is dropped, since it is none of the plugin's", key)
	}
	store := scaleIOStore(p)
	store.InsecureSkipVerify = !p.Bool("sslEnabled", false)
	p.Required("secretRef", "the Secret with the gateway's username and password")
	secret := secretIn(p, "secretRef", "secretNamespace", claimNamespace)
	return source{
		store: store,
		attributes: map[string]string{
			"storageMode":      p.Enum("storageMode", thin, thin, thick),
			"protectionDomain": p.String("protectionDomain", ""),
			"storagePool":      p.String("storagePool", ""),
		},
		fsType:   p.String("fsType", "xfs"),
		readOnly: p.Bool("readOnly", false),
		secrets:  secrets{controller: secret, node: secret},
	}, p.Err()
}
