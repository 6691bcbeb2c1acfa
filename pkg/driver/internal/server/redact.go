package server

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/protosanitizer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/hawser-csi/hawser/internal/base/bounded"
)

const (
	hidden = "***"
	// Shorter texts turn up by chance, and hiding them there would spoil the message and show what they are.
	minSecretBytes    = 4
	minFlagValueBytes = 6
)

// longWord matches a key within a longer secret, such as a keyring, which a program may quote by itself.
var longWord = regexp.MustCompile(`[\w+/]{20,}=*`)

// redactor removes the secrets that a call has seen from whatever the call says.
type redactor struct {
	mu     sync.Mutex
	values map[string]bool
}

func (r *redactor) learn(values ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.values == nil {
		r.values = map[string]bool{}
	}
	for _, value := range values {
		if value = strings.TrimSpace(value); len(value) < minSecretBytes || r.values[value] {
			continue
		}
		quoted := strconv.Quote(value)
		for _, form := range append(longWord.FindAllString(value, -1), value, quoted[1:len(quoted)-1]) {
			r.values[form] = true
		}
	}
}

func (r *redactor) learnRequest(request any) {
	if carrier, ok := request.(interface{ GetSecrets() map[string]string }); ok {
		for _, value := range carrier.GetSecrets() {
			r.learn(value)
		}
	}
}

func (r *redactor) learnFlags(flags []string) {
	for _, flag := range flags {
		if _, value, _ := strings.Cut(flag, "="); len(value) >= minFlagValueBytes {
			r.learn(strings.Trim(value, `"`))
		}
	}
}

// redact makes a text fit to leave the driver: short, and without secrets.
func (r *redactor) redact(text string) string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return bounded.Excerpt(len(text), func(from, to int) string { return r.hide(text, from, to) })
}

// hide returns text[from:to] without secrets, also those that overlap each other or reach past its ends.
func (r *redactor) hide(text string, from, to int) string {
	secret := make([]bool, to-from)
	for value := range r.values {
		within := text[:min(len(text), to+len(value)-1)]
		for at := max(0, from-len(value)+1); ; {
			skipped := strings.Index(within[at:], value)
			if skipped < 0 {
				break
			}
			at += skipped + len(value)
			for i := max(from, at-len(value)); i < min(to, at); i++ {
				secret[i-from] = true
			}
		}
	}
	var shown strings.Builder
	for i := range secret {
		if !secret[i] {
			shown.WriteByte(text[from+i])
		} else if i == 0 || !secret[i-1] {
			shown.WriteString(hidden)
		}
	}
	return shown.String()[:min(shown.Len(), to-from)] // the stars may be longer than a secret's stump
}

// loggable prints a request. protosanitizer hides only the fields marked secret,
// so the others that may hold one are blanked first.
func loggable(request any) fmt.Stringer {
	message, ok := request.(proto.Message)
	if ok {
		message = proto.Clone(message)
		blank(message.ProtoReflect())
	}
	return protosanitizer.StripSecrets(message)
}

func blank(message protoreflect.Message) {
	if mount, ok := message.Interface().(*csi.VolumeCapability_MountVolume); ok && len(mount.MountFlags) > 0 {
		mount.MountFlags = []string{hidden}
	}
	message.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.IsMap():
			value.Map().Range(func(key protoreflect.MapKey, _ protoreflect.Value) bool {
				value.Map().Set(key, protoreflect.ValueOfString(hidden))
				return true
			})
		case field.Message() == nil:
		case field.IsList():
			for i := range value.List().Len() {
				blank(value.List().Get(i).Message())
			}
		default:
			blank(value.Message())
		}
		return true
	})
}
