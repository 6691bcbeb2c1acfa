package mounter

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
)

// luksHeader is the part of a LUKS2 header's metadata that Hawser reads.
type luksHeader struct {
	Keyslots map[string]struct{}
	// Tokens may be another program's, in any form.
	Tokens map[string]json.RawMessage
}

func readLUKSHeader(ctx context.Context, device string) (header luksHeader, err error) {
	out, err := cryptsetup(ctx, "", "luksDump", "--dump-json-metadata", device)
	if err != nil {
		return header, err
	}
	if err := json.Unmarshal(out, &header); err != nil {
		return header, fmt.Errorf("read the LUKS header of %s: %w", device, err)
	}
	return header, nil
}

// isLUKS2 tells from a device's first page whether it has the version that takes Argon2 and tokens.
func isLUKS2(head []byte) bool { return bytes.HasPrefix(head, []byte("LUKS\xba\xbe\x00\x02")) }
