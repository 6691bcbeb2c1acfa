package keys

import (
	"slices"
	"strings"
	"testing"
)

func TestTheStoresPassphraseNeverStandsInForOneThatWasMeant(t *testing.T) {
	store := map[string]string{"passphrase": "store's"}
	for _, c := range []struct {
		key, value  string
		credentials bool
		current     string
		former      bool
	}{
		{key: "passphrase", value: "own", current: "own"},
		{key: "passPhrase", value: "own", current: "own", former: true},
		{key: "pass_phrase", value: "own", credentials: true, current: "own", former: true},
		{key: "passphrase", value: "", credentials: true},
		{key: "encryptionPassphrase", value: "own", credentials: true, former: true},
		{key: "passphrse", value: "own", credentials: true, former: true},
		{key: "password", value: "own", former: true},
		{key: "password", value: "the adapter's", credentials: true, current: "store's"},
	} {
		got := FromSecrets(map[string]string{c.key: c.value}, store, c.credentials)
		named := got.Missing != nil && strings.Contains(got.Missing.Error(), c.key)
		if got.Current != c.current || slices.Contains(got.Former, "store's") != c.former || named != (c.current == "") {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
	if got := FromSecrets(nil, store, false); got.Current != "store's" {
		t.Errorf("with no Secret: got %+v", got)
	}
	if got := FromSecrets(nil, nil, false); got.Missing == nil {
		t.Errorf("with nothing: got %+v", got)
	}
}

func TestPreviousPassphrasesComeWithTheCurrentOne(t *testing.T) {
	store := map[string]string{"passphrase": "store's", "previousPassphrase": "store's old"}
	for _, c := range []struct {
		request map[string]string
		want    []string
	}{
		{nil, []string{"store's old"}},
		{map[string]string{"key": "the adapter's"}, []string{"store's old"}},
		{map[string]string{"passphrase": "own"}, nil},
		{map[string]string{"passphrase": "own", "previous_passphrase": "own"}, nil},
		{
			map[string]string{"passphrase": "own", "previousPassphrase": " a \r\n\nown\nb"},
			[]string{" a ", "b", " a \r\n\nown\nb"},
		},
	} {
		if got := FromSecrets(c.request, store, true); !slices.Equal(got.Previous, c.want) || got.Check() != nil {
			t.Errorf("%q: got %+v", c.request, got)
		}
	}
	for lines, refused := range map[int]bool{maxPrevious: false, maxPrevious + 1: true} {
		request := map[string]string{"passphrase": "own", "previousPassphrase": strings.Repeat("old\n", lines)}
		if err := FromSecrets(request, nil, true).Check(); (err != nil) != refused {
			t.Errorf("%d lines: got %v", lines, err)
		}
	}
}
