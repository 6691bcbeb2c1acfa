package repository

import (
	"io"
	"os"
	"reflect"
	"testing"

	"github.com/hawser-csi/hawser/internal/data/transfer"
)

// wantSummarized fails if List opens the repository, or differs from one that does.
func (r rig) wantSummarized() {
	r.t.Helper()
	server, counts := r.counting()
	server.Name = "renamed"
	got, err := server.List(r.t.Context())
	must(r.t, err)
	if counts.requests.Load() > 5 { // three of them are the target's
		r.t.Errorf("the list took %d requests", counts.requests.Load())
	}
	want, err := server.list(r.t.Context(), volume)
	if !reflect.DeepEqual(got, want) || err != nil {
		r.t.Errorf("the summary has\n%+v\nand the repository\n%+v\nerror %v", got, want, err)
	}
}

func TestListOpensNoRepositoryThatIsAsItsWriterLeftIt(t *testing.T) {
	r := startInMemory(t)
	for _, letter := range "abcdefghijklmnopqr" { // kopia compacts its manifests at 16
		r.backUp(letter, chunks(1))
		r.wantSummarized()
	}
	must(t, r.Delete(t.Context(), idOf('a')))
	r.wantSummarized()
	must(t, transfer.Write(io.Discard, func(to *transfer.Writer) error { return r.Verify(t.Context(), idOf('b'), to) }))
	r.wantSummarized()
	_, err := r.ReadBack(t.Context(), volume, Turn{Bytes: 1 << 30, For: day})
	must(t, err)
	r.wantSummarized()
	each(t, r.blobs(summaryBlob), flip)
	r.wantListed("bcdefghijklmnopqr")
	for range 3 {
		must(t, r.maintainFor(day))
		r.wantSummarized()
	}
}

func TestASummaryHidesNoChange(t *testing.T) {
	r := startInMemory(t)
	r.backUp('a', chunks(1))
	file := r.blobs(summaryBlob)[0]
	stale, err := os.ReadFile(file)
	must(t, err)
	packs := r.added("p*", func() { r.backUp('b', chunks(2)) })
	current, err := os.ReadFile(file)
	must(t, err)
	must(t, os.WriteFile(file, stale, 0o600)) // as a late write would
	r.wantListed("ab")
	must(t, os.WriteFile(file, current, 0o600))
	each(t, packs, halve)
	r.wantListed("Ba")
	r.secrets[passphraseKey] = "mistyped"
	if all, err := r.List(t.Context()); len(all) > 0 || err == nil {
		t.Errorf("another passphrase lists %v", all)
	}
}

func TestRotThatAReaderHasMetEndsTheSummary(t *testing.T) {
	for _, pattern := range []string{"xn*", "q*"} {
		for name, read := range map[string]func(rig){
			"ReadBack": func(r rig) { _, _ = r.ReadBack(r.t.Context(), volume, Turn{Bytes: 1 << 30, For: day}) },
			"Restore":  func(r rig) { _ = r.read(idOf('a'), func(*transfer.Reader) error { return nil }) },
		} {
			t.Run(name+pattern, func(t *testing.T) {
				r := startInMemory(t)
				r.backUp('a', chunks(1))
				each(t, r.blobs(pattern), flipUnseen)
				read(r)
				if all, _ := r.List(t.Context()); len(all) > 0 && all[0].Damage == "" {
					t.Errorf("the target lists %+v", all)
				}
			})
		}
	}
}
