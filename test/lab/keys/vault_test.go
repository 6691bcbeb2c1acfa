//go:build lab

package keys_test

import (
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/hawser-csi/hawser/test/conformance"
	"github.com/hawser-csi/hawser/test/harness"
	"github.com/hawser-csi/hawser/test/lab"
)

var wrapped = conformance.Backend{
	New: func(t *testing.T) harness.Setup { return newTransitKey(t).setup(t) },
	Features: conformance.RawBlock | conformance.OwnFilesystem | conformance.Snapshots | conformance.Growth |
		conformance.Encryption,
	OnlyEncrypted: true,
	Only:          []string{"ReaderOnlyMode", "Killed", "Growth", "Copies", "HawserCheck"},
}

func TestConformance(t *testing.T) { conformance.Run(t, wrapped) }

func TestStorm(t *testing.T) {
	restart := func(t testing.TB) {
		lab.Vault.Kill(t)
		unseal(t)
	}
	conformance.Storm(t, wrapped, conformance.Weather{
		Kills: 4, Users: 2, PowerCuts: true, Outages: []func(testing.TB){restart},
	})
}

func TestOnlyAFirstStageNeedsAVaultThatIsSealedOrDown(t *testing.T) {
	d := harness.Start(t, newTransitKey(t).setup(t))
	v, fresh := d.Volume(t, harness.Claim{}), d.Volume(t, harness.Claim{Block: true})
	for want, stop := range map[string]func(){
		"Vault is sealed": func() { administer(t, "sys/seal", nil) },
		"no answer":       func() { lab.Vault.Kill(t) },
	} {
		pod := v.Mount(t, d.Node)
		stop()
		d.Node.Restart(t)
		harness.Must(t, v.Stage(harness.Once(t.Context()), d.Node))
		pod.Write(t, want)
		pod.Unmount(t)
		for _, volume := range []*harness.Volume{v, fresh} {
			harness.WantCode(t, volume.Stage(harness.Once(t.Context()), d.Node), codes.Unavailable, `"safe"`, want)
		}
		unseal(t)
		v.Mount(t, d.Node).Want(t, want)
	}
	if blocks := onImage(t, d, fresh, `stat -c %b "$1"`); blocks != "0" {
		t.Errorf("stages that had no key wrote %s blocks", blocks)
	}
}

func TestAStageFollowsVaultsKeyAndASnapshotKeepsItsVersion(t *testing.T) {
	key := newTransitKey(t)
	d := harness.Start(t, key.setup(t))
	v := d.Volume(t, harness.Claim{Block: true})
	pod := v.Mount(t, d.Node)
	pod.Write(t, "kept")
	snapshot, err := v.Snapshot(t.Context(), "")
	harness.Must(t, err)
	pod.Unmount(t)

	administer(t, "transit/keys/"+key.name+"/rotate", nil)
	v.Mount(t, d.Node).Unmount(t)
	administer(t, "transit/keys/"+key.name+"/config", object{"min_decryption_version": 2})
	v.Mount(t, d.Node).Want(t, "kept")

	restored := d.Volume(t, harness.Claim{Block: true, FromSnapshot: snapshot.GetSnapshotId()})
	harness.WantCode(t, restored.Stage(t.Context(), d.Node), codes.FailedPrecondition, "too old", "version")
	administer(t, "transit/keys/"+key.name+"/config", object{"min_decryption_version": 1})
	restored.Mount(t, d.Node).Want(t, "kept")
}

func TestAFirstFormatWithoutItsTokenIsDoneAgainAndNoOther(t *testing.T) {
	d := harness.Start(t, newTransitKey(t).setup(t))
	v := d.Volume(t, harness.Claim{Block: true})
	killStage(t, d, v, "luksFormat*")
	killStage(t, d, v, "token*")
	header := headerOf(t, d, v)
	pod := v.Mount(t, d.Node)
	pod.Write(t, "kept")
	pod.Unmount(t)
	if headerOf(t, d, v) != header {
		t.Error("a header that had its token was replaced")
	}

	token := onImage(t, d, v, `cryptsetup token export --token-id 0 "$1"; cryptsetup token remove --token-id 0 "$1"`)
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.FailedPrecondition, "lost its token")
	onImage(t, d, v, `printf %s "$2" | cryptsetup token import "$1"`, token)
	v.Mount(t, d.Node).Want(t, "kept")
}

func TestMistakesWithAKeyServiceAreNamed(t *testing.T) {
	key := newTransitKey(t)
	d := harness.Start(t, key.setup(t))
	_, err := d.Create(t.Context(), harness.Claim{Parameters: entries{"keyService": "save"}})
	harness.WantCode(t, err, codes.InvalidArgument, "keyServices: safe")

	v := d.Volume(t, harness.Claim{Block: true})
	key.allow(t, "encrypt")
	harness.WantCode(t, v.Stage(t.Context(), d.Node), codes.Unauthenticated, "transit/decrypt", "policy")
	key.allow(t, "encrypt", "decrypt")
	v.Mount(t, d.Node).Unmount(t)

	byPassphrase := harness.Claim{
		Block: true, Parameters: entries{"keyService": ""}, Secrets: entries{"passphrase": first},
	}
	other := d.Volume(t, byPassphrase)
	other.Mount(t, d.Node).Unmount(t)
	_, err = d.Create(t.Context(), harness.Claim{Block: true, FromVolume: other.ID})
	harness.WantCode(t, err, codes.InvalidArgument, "class without keyService")
	err = d.Static(other.ID, v.Context, v.Claim).Stage(t.Context(), d.Node)
	harness.WantCode(t, err, codes.FailedPrecondition, "without keyService")
	err = d.Static(v.ID, other.Context, other.Claim).Stage(t.Context(), d.Node)
	harness.WantCode(t, err, codes.FailedPrecondition, "with the parameter keyService")
	byPassphrase.FromVolume = v.ID
	_, err = d.Create(t.Context(), byPassphrase)
	harness.WantCode(t, err, codes.InvalidArgument, "same keyService")
}

// Vault's own Kubernetes auth runs here. The API server that it asks to review the token is a stand-in.
func TestKubernetesAuthLogsInAgainWhenItsTokenEnds(t *testing.T) {
	encode := func(text string) string { return base64.RawURLEncoding.EncodeToString([]byte(text)) }
	const account = "system:serviceaccount:kube-system:hawser-node"
	const claims = `{"sub":"` + account + `","aud":["vault"],"iat":1,"nbf":1,"exp":4102444800,
		"kubernetes.io":{"namespace":"kube-system","serviceaccount":{"name":"hawser-node","uid":"1"}}}`
	jwt := encode(`{"alg":"RS256"}`) + "." + encode(claims) + "." + encode("signed")
	var reviews atomic.Int32
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		review, _ := io.ReadAll(r.Body)
		reviews.Add(1)
		fmt.Fprintf(w, `{"status":{"authenticated":%t,"audiences":["vault"],"user":{"username":%q,"uid":"1"}}}`,
			strings.Contains(string(review), jwt), account)
	}))
	defer api.Close()

	key := newTransitKey(t)
	administer(t, "sys/auth/"+key.name, object{"type": "kubernetes"})
	administer(t, "auth/"+key.name+"/config", object{"kubernetes_host": api.URL, "disable_local_ca_jwt": true})
	administer(t, "auth/"+key.name+"/role/node", object{
		"bound_service_account_names": "hawser-node", "bound_service_account_namespaces": "kube-system",
		"token_policies": key.name,
	})
	s := setup(t, "")
	s.Config += fmt.Sprintf("keyServices: {safe: {vault: {address: %q, key: %s, role: node, authMount: %[2]s, "+
		"tokenFile: %s/token}}}", vaultAddress, key.name, newSecretDir(t, entries{"token": jwt}))
	s.Parameters["keyService"], s.Hidden = "safe", []string{jwt, "hvs."}
	d := harness.Start(t, s)
	v := d.Volume(t, harness.Claim{Block: true})
	pod := v.Mount(t, d.Node)
	pod.Write(t, "kept")
	pod.Unmount(t)
	administer(t, "sys/leases/revoke-prefix/auth/"+key.name, object{"sync": true})
	v.Mount(t, d.Node).Want(t, "kept")
	if got := reviews.Load(); got != 2 {
		t.Errorf("the driver logged in %d times, not at first and once more", got)
	}
}
