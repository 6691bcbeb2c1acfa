package config

import (
	"strings"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/backup"
)

func TestTargetsAsPeopleWriteThem(t *testing.T) {
	read := func(keys Store) (backup.Target, error) {
		keys["secretDir"] = "/secret"
		targets, err := Config{Backups: map[string]Store{"t": keys}}.BackupTargets()
		return targets["t"], err
	}
	want := backup.Target{Name: "t", SecretDir: "/secret", Host: "s3.example:9000", Bucket: "hawser", Prefix: "a/b/", Addressing: "auto"}
	for _, keys := range []Store{
		{"endpoint": "https://s3.example:9000", "bucket": "hawser", "prefix": "a/b"},
		{"Endpoint": " HTTPS://s3.example:9000/ ", "bucket": "hawser", "prefix": "/a//b/"},
		{"endpoint": "s3.example:9000", "bucket": "hawser", "prefix": "a/b/"},
	} {
		if got, err := read(keys); got != want || err != nil {
			t.Errorf("%v: got %+v, error %v", keys, got, err)
		}
	}
	want.Addressing = backup.VirtualAddressing
	want.WebIdentity = backup.WebIdentity{Endpoint: "https://sts.example/a", Role: "arn:aws:iam::1:role/R", TokenFile: "/token"}
	if got, err := read(Store{
		"endpoint": "s3.example:9000", "bucket": "hawser", "prefix": "a/b", "addressing": " Virtual",
		"webidentity.endpoint": "sts.example/a", "webIdentity.role": "arn:aws:iam::1:role/R ", "webIdentity.tokenFile": "/token",
	}); got != want || err != nil {
		t.Errorf("got %+v, error %v", got, err)
	}
	for words, keys := range map[string]Store{
		"no query or password": {"endpoint": "https://me:canary@s3.example", "bucket": "hawser"},
		"in prefix":            {"endpoint": "s3.example", "bucket": "hawser/prod"},
		"start with a dot":     {"endpoint": "s3.example", "bucket": "hawser", "prefix": "../other"},
		"its host":             {"endpoint": "https://s3.example:", "bucket": "hawser"},
		"cannot be used":       {"endpoint": "https://s3.example:65536", "bucket": "hawser"},
		"must have no path":    {"endpoint": "s3.example/hawser", "bucket": "hawser"},
		"auto, path, virtual":  {"endpoint": "s3.example", "bucket": "hawser", "addressing": "dns"},
		"an IP address":        {"endpoint": "[::1]:9000", "bucket": "hawser", "addressing": "virtual"},
		"capital letters":      {"endpoint": "s3.example", "bucket": "Hawser", "addressing": "virtual"},
		"the STS server":       {"endpoint": "s3.example", "bucket": "hawser", "webIdentity.tokenFile": "/token"},
		"projected":            {"endpoint": "s3.example", "bucket": "hawser", "webIdentity.endpoint": "sts.example"},
		"absolute":             {"path": "backups"},
		"bucket":               {"path": "/backups", "bucket": "hawser"},
		"give a directory":     {},
	} {
		if _, err := read(keys); err == nil || !strings.Contains(err.Error(), words) || strings.Contains(err.Error(), "canary") {
			t.Errorf("%v: got %v, want %q", keys, err, words)
		}
	}
}
