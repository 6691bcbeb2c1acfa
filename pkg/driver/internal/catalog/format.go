package catalog

import (
	"bytes"
	"context"
	"slices"
	"strings"

	"github.com/hawser-csi/hawser/internal/base/fault"
	"github.com/hawser-csi/hawser/pkg/backends"
	"github.com/hawser-csi/hawser/pkg/mounter"
)

// Format is what a class fixes about a volume's bytes. A copy has the format of its source.
type Format struct {
	Encrypted bool
	// Wrapped means that the volume's key is in its LUKS header, wrapped by a key service.
	Wrapped bool
	// Filesystem is empty for a raw block volume.
	Filesystem string
}

const formatVersion, encryptedWord, plainWord, wrappedWord = "v1", "luks", "plain", "wrapped"

// Encode gives v1.plain.ext4, v1.luks., v1.luks.xfs.wrapped and the like.
func (f Format) Encode() backends.Format {
	word := plainWord
	if f.Encrypted {
		word = encryptedWord
	}
	words := []string{formatVersion, word, f.Filesystem}
	if f.Wrapped {
		words = append(words, wrappedWord)
	}
	return backends.Format(strings.Join(words, "."))
}

// ParseFormat fails for the volumes of release 0.1.0, and for those of a store that keeps no format.
func ParseFormat(noted backends.Format) (f Format, known bool) {
	words := strings.Split(string(noted), ".")
	if len(words) < 3 || words[0] != formatVersion {
		return Format{}, false
	}
	wrapped := slices.Contains(words[3:], wrappedWord)
	return Format{Encrypted: words[1] == encryptedWord, Wrapped: wrapped, Filesystem: words[2]}, true
}

// Overhead returns how many of a volume's bytes on the backend are not part of its size.
func Overhead(noted backends.Format) int64 {
	if f, _ := ParseFormat(noted); f.Encrypted || noted == backends.WithHeader {
		return mounter.LUKSHeaderBytes
	}
	return 0
}

// SampleBytes is enough to include the first key slot's metadata in a LUKS header.
const SampleBytes = 8 << 10

// Sample returns the first bytes of a copy's source, or nil if the source is blank or the store cannot tell.
func (s *Store) Sample(ctx context.Context, origin backends.Origin) ([]byte, error) {
	sampler, ok := s.Adapter.(backends.Sampler)
	if !ok {
		return nil, nil
	}
	head := make([]byte, SampleBytes)
	if hasData, err := sampler.Sample(ctx, origin, head); err != nil || !hasData {
		return nil, err
	}
	return head, nil
}

// WithSample returns the format of a source whose first bytes are head, for a copy that is raw or not.
func (f Format) WithSample(known bool, head []byte, raw bool) (Format, error) {
	found := mounter.Sniff(head)
	// A pod may keep a LUKS header of its own on a raw volume. Hawser's headers have these Argon2 costs.
	ours := bytes.Contains(head, []byte(`"time":4,"memory":65536,`))
	switch {
	case known && f.Encrypted:
		return f, nil
	case mounter.HasWrappedKey(head) && (!raw || !known):
		return Format{Encrypted: true, Wrapped: true}, nil
	case found == mounter.LUKS:
		return Format{Encrypted: !raw || !known && ours}, nil
	case found == "" && !raw:
		return f, fault.Invalid.Errorf("its source holds data but neither ext4 nor xfs; ask for a raw block volume")
	}
	return Format{Filesystem: found}, nil
}

// Admits fails if a copy of a source in this format could not be used as want says. An empty filesystem matches any.
func (f Format) Admits(want Format) error {
	switch {
	case f.Encrypted && !want.Encrypted:
		return fault.Invalid.Errorf(`its source is encrypted; use a class with encrypted: ` +
			`"true" and the same passphrase`)
	case !f.Encrypted && want.Encrypted:
		return fault.Invalid.Errorf("its source is not encrypted, and a copy cannot become so; " +
			"use a class without encrypted")
	case f.Wrapped && !want.Wrapped:
		return fault.Invalid.Errorf("its source's key is wrapped by a key service; " +
			"use a class with the same keyService")
	case !f.Wrapped && want.Wrapped:
		return fault.Invalid.Errorf("its source is encrypted with a passphrase; use a class without keyService")
	case f.Filesystem != "" && want.Filesystem != "" && f.Filesystem != want.Filesystem:
		return fault.Invalid.Errorf("its source holds %s, not %s; use a class whose fsType is %[1]s",
			f.Filesystem, want.Filesystem)
	}
	return nil
}
