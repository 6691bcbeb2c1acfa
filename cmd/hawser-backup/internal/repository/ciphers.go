package repository

import (
	"crypto/cipher"
	"runtime/debug"
	"sync"
)

// knownCiphers has the cipher of each salt and passphrase that has been tried, since each repository asks again.
// Its lock also keeps two scrypts from taking their memory at once.
var knownCiphers = struct {
	sync.Mutex
	of map[[2]string]cipher.AEAD
}{of: map[[2]string]cipher.AEAD{}}

// knownCipher returns nil if there can be no such cipher.
func (c change) knownCipher(passphrase string) cipher.AEAD {
	knownCiphers.Lock()
	defer knownCiphers.Unlock()
	key := [2]string{c.Salt, passphrase}
	if knownCiphers.of[key] == nil {
		debug.FreeOSMemory() // scrypt takes 64 MiB at once, and would add that to all the garbage
		knownCiphers.of[key], _ = c.cipher(passphrase)
	}
	return knownCiphers.of[key]
}
