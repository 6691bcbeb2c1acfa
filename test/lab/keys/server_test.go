//go:build lab

package keys_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

const vaultAddress = "http://" + lab.IP + ":8200"

type object = map[string]any

// operator holds what Vault gave out as it was initialised.
var operator struct {
	Keys  []string
	Token string `json:"root_token"`
}

func tryVault(path string, request object, reply any) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	call, err := http.NewRequest(http.MethodPost, vaultAddress+"/v1/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	call.Header.Set("X-Vault-Token", operator.Token)
	answer, err := http.DefaultClient.Do(call)
	if err != nil {
		return err
	}
	defer answer.Body.Close()
	switch body, err = io.ReadAll(answer.Body); {
	case answer.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s: %s: %s", path, answer.Status, body)
	case err != nil || reply == nil:
		return err
	}
	return json.Unmarshal(body, reply)
}

// administer makes a call as Vault's root.
func administer(t testing.TB, path string, request object) {
	t.Helper()
	harness.Eventually(t, func() error { return tryVault(path, request, nil) })
}

func unseal(t testing.TB) {
	t.Helper()
	lab.Vault.Start(t)
	fresh := operator.Token == ""
	if fresh {
		harness.Must(t, tryVault("sys/init", object{"secret_shares": 1, "secret_threshold": 1}, &operator))
	}
	administer(t, "sys/unseal", object{"key": operator.Keys[0]})
	if fresh {
		administer(t, "sys/mounts/transit", object{"type": "transit"})
	}
}

// A transitKey has a policy of the same name, which is the one that docs/tasks/encryption.md recommends.
type transitKey struct {
	name, token string
	secret      secretDir
}

func newTransitKey(t *testing.T) transitKey {
	t.Helper()
	unseal(t)
	k := transitKey{name: harness.NewName("key")}
	administer(t, "transit/keys/"+k.name, nil)
	k.allow(t, "encrypt", "decrypt")
	var reply struct {
		Auth struct {
			Token string `json:"client_token"`
		}
	}
	harness.Must(t, tryVault("auth/token/create", object{"policies": []string{k.name}}, &reply))
	k.token, k.secret = reply.Auth.Token, newSecretDir(t, entries{"token": reply.Auth.Token + "\n"})
	return k
}

func (k transitKey) allow(t *testing.T, verbs ...string) {
	policy := ""
	for _, verb := range verbs {
		policy += fmt.Sprintf("path \"transit/%s/%s\" { capabilities = [\"update\"] }\n", verb, k.name)
	}
	administer(t, "sys/policies/acl/"+k.name, object{"policy": policy})
}

func (k transitKey) setup(t *testing.T) harness.Setup {
	s := setup(t, "")
	s.Config += fmt.Sprintf("keyServices: {safe: {vault: {address: %q, key: %s}, secretDir: %s}}\n",
		vaultAddress, k.name, k.secret)
	s.Parameters["keyService"], s.Hidden = "safe", []string{k.token}
	return s
}
