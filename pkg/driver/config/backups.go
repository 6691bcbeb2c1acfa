package config

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/address"
	"github.com/hawser-csi/hawser/internal/data/backup"
	"github.com/hawser-csi/hawser/pkg/backends/params"
)

// BackupTargets checks the keys of the section "backups", and returns its targets by name.
func (c Config) BackupTargets() (map[string]backup.Target, error) {
	targets := map[string]backup.Target{}
	var errs []error
	for _, name := range slices.Sorted(maps.Keys(c.Backups)) {
		keys := params.New(c.Backups[name])
		targets[name] = readTarget(name, keys)
		if err := keys.Err(); err != nil {
			errs = append(errs, fmt.Errorf("backup target %q: %w", name, err))
		}
	}
	return targets, errors.Join(errs...)
}

var (
	bucketName = regexp.MustCompile(`^[A-Za-z0-9][\w.-]{1,61}[A-Za-z0-9]$`)
	prefixPart = regexp.MustCompile(`^[\w-][\w.=-]*$`)
)

func readTarget(name string, keys *params.Set) backup.Target {
	keys.Required("secretDir", "the directory with the passphrase")
	t := backup.Target{Name: name, SecretDir: filepath.Clean(keys.Path("secretDir", ""))}
	t.ReadOnly = keys.Bool("readOnly", false)
	if keys.Has("path") {
		t.Path = filepath.Clean(keys.Path("path", ""))
		return t
	}
	endpoint := readURL(keys, "endpoint", "the S3 server, such as https://s3.example; or give a directory as path")
	if strings.Trim(endpoint.Path, "/") != "" {
		keys.Fail("endpoint", "it must have no path; give the bucket and the prefix under those keys")
	}
	t.Host, t.PlainHTTP = endpoint.Host, endpoint.Scheme == "http"
	t.Bucket, t.Region = keys.Required("bucket", "the name of the S3 bucket"), keys.String("region", "")
	t.SkipVerify = keys.Bool("insecureSkipVerify", false)
	if t.Bucket != "" && !bucketName.MatchString(t.Bucket) {
		keys.Fail("bucket", "%q is not a bucket's name; put a path within it in prefix", t.Bucket)
	}
	t.Addressing, t.WebIdentity = readAddressing(keys, endpoint.Hostname(), t.Bucket), readWebIdentity(keys)
	for part := range strings.FieldsFuncSeq(keys.String("prefix", ""), func(r rune) bool { return r == '/' }) {
		t.Prefix += part + "/"
		if !prefixPart.MatchString(part) {
			keys.Fail("prefix", "%q must be letters, digits and . _ = -, and not start with a dot", part)
		}
	}
	return t
}

func readAddressing(keys *params.Set, host, bucket string) backup.Addressing {
	auto, virtual := string(backup.AutoAddressing), string(backup.VirtualAddressing)
	addressing := keys.Enum("addressing", auto, auto, string(backup.PathAddressing), virtual)
	if addressing == virtual && (net.ParseIP(host) != nil || bucket != strings.ToLower(bucket)) {
		keys.Fail("addressing", "virtual makes a host name of the bucket and the endpoint, "+
			"so it takes neither capital letters nor an IP address; use path")
	}
	return backup.Addressing(addressing)
}

func readWebIdentity(keys *params.Set) backup.WebIdentity {
	const endpoint, tokenFile = "webIdentity.endpoint", "webIdentity.tokenFile"
	identity := backup.WebIdentity{Role: keys.String("webIdentity.role", ""), TokenFile: keys.Path(tokenFile, "")}
	if keys.Has(endpoint) || identity != (backup.WebIdentity{}) {
		identity.Endpoint = readURL(keys, endpoint, "the STS server, such as https://sts.example").String()
		keys.Required(tokenFile, "the path of a projected service account token")
	}
	return identity
}

// readURL returns an empty URL after a mistake. It quotes no value, which may hold a password.
func readURL(keys *params.Set, key, wanted string) *url.URL {
	text := keys.Required(key, wanted)
	if text == "" {
		return &url.URL{}
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	parsed, err := url.Parse(text)
	if err != nil || parsed.Scheme != "https" && parsed.Scheme != "http" || parsed.Host == "" ||
		parsed.RawQuery != "" || parsed.User != nil {
		keys.Fail(key, "it must be https://HOST or http://HOST, with no query or password")
		return &url.URL{}
	}
	if err := address.CheckURL(parsed); err != nil {
		keys.Fail(key, "its host cannot be used: %v", err)
	}
	return parsed
}
