package mounter

import (
	"math/rand/v2"
	"testing"
)

func TestNoiseIsNeverTakenForAFormat(t *testing.T) {
	head := make([]byte, 64<<10)
	for seed := range byte(200) {
		_, _ = rand.NewChaCha8([32]byte{seed}).Read(head)
		clear(head[:int(seed%8)*512]) // as a blanking that was cut short leaves it
		if written(head) {
			t.Fatalf("seed %d", seed)
		}
	}
	clear(head[ext4SuperOffset+4096+200:][:64])
	if !written(head) {
		t.Error("a header was taken for noise")
	}
}
