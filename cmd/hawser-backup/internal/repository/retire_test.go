package repository

import (
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kopia/kopia/repo/blob"

	"github.com/hawser-csi/hawser/internal/base/fault"
)

// emptied returns a target whose one repository has had no backup for some days.
func (r rig) emptied() rig {
	r.backUp('a', chunks(1))
	must(r.t, r.Delete(r.t.Context(), idOf('a')))
	*r.ahead += 3 * day
	return r
}

// again returns another empty target, for a test that needs many.
func (r rig) again() rig {
	other := r.wrongBy(0)
	other.Path, other.dir = filepath.Join(r.Path, rand.Text()), filepath.Join(r.Path, rand.Text())
	must(r.t, os.Mkdir(other.Path, 0o700))
	return other
}

func (r rig) wantRetired() {
	r.t.Helper()
	left, _ := filepath.Glob(filepath.Join(r.Path, "*", volume+"*"))
	left = slices.DeleteFunc(left, func(file string) bool { return strings.Contains(file, volume+".0.") })
	if len(left) != 1 || !strings.Contains(left[0], retiredEntry) {
		r.t.Fatalf("the target has %q", left)
	}
}

func TestAnEmptyRepositoryIsRetired(t *testing.T) {
	for name, empty := range map[string]func(rig){
		"Emptied":      func(r rig) { r.emptied() },
		"NeverUsed":    func(rig) {},
		"FailedUpload": func(r rig) { r.failUpload('a') },
		"EarlierRelease": func(r rig) {
			each(r.t, r.emptied().blobs("hawser.[as]*"), os.Remove)
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := startInMemory(t)
			empty(r)
			must(t, r.maintainFor(4*day))
			r.wantRetired()
			r.wantListed("")
			must(t, r.Delete(t.Context(), idOf('a')))
			if _, err := r.Find(t.Context(), idOf('a')); fault.Of(err) != fault.NotFound {
				t.Errorf("a deleted backup gives %v", err)
			} else if requests := r.requestsOfADay(); requests > 12 { // each round lists the catalog
				t.Errorf("a day costs %d requests", requests)
			}
			r.backUp('b', chunks(1))
			must(t, r.maintainFor(4*day))
			r.want(idOf('b'), chunks(1))
		})
	}
}

func TestLostFilesDoNotMakeARepositoryLookEmpty(t *testing.T) {
	away := func(file string) error { return os.Rename(file, file+".away") }
	for name, c := range map[string]struct {
		pattern string
		harm    func(string) error
	}{"LostIndex": {"xn*", away}, "RottenIndex": {"xn*", flip}, "LostManifest": {"q*", away}, "RottenManifest": {"q*", flip}} {
		for _, release := range []string{"This", "Earlier"} {
			t.Run(name+"Of"+release+"Release", func(t *testing.T) {
				r := startInMemory(t)
				packs := r.added("p*", func() { r.backUp('a', chunks(1)) })
				if release == "Earlier" {
					each(t, r.blobs("hawser.[as]*"), os.Remove)
				}
				harmed := r.blobs(c.pattern)
				each(t, harmed, c.harm)
				if err := r.maintainFor(9 * day); !errors.Is(err, errLostManifests) || !slices.Equal(r.blobs("p*"), packs) {
					t.Fatalf("maintenance has left %q, error %v", r.blobs("p*"), err)
				}
				if strings.HasPrefix(name, "Lost") {
					each(t, harmed, func(file string) error { return os.Rename(file+".away", file) })
				}
				if name == "LostIndex" {
					r.want(idOf('a'), chunks(1))
				} else if release == "This" {
					must(t, r.Delete(t.Context(), idOf('a')))
					must(t, r.maintainFor(4*day))
					r.wantRetired()
				}
			})
		}
	}
}

// atRequest returns the same server, which runs event before its nth change to the target. If event fails, so does
// every later request.
func (r rig) atRequest(n int, event func() error) (_ rig, reached *atomic.Bool) {
	var mu sync.Mutex
	var failure error
	reached = new(atomic.Bool)
	server, _ := r.watching(func(verb string, _ blob.ID) error {
		mu.Lock()
		defer mu.Unlock()
		if verb == "put" || verb == "delete" {
			if n--; n == 0 {
				reached.Store(true)
				failure = event()
			}
		}
		return failure
	})
	return server, reached
}

// keepBackingUp tries as the driver does, and wants the backup to last from the first try that reports it.
func (r rig) keepBackingUp(first error) {
	r.t.Helper()
	if first != nil {
		earlier, err := r.Prepare(r.t.Context(), idOf('b'))
		must(r.t, err)
		if !has(earlier, idOf('b').String()) {
			must(r.t, r.store(idOf('b'), "", small, chunks(1).send))
		}
	}
	for range 3 {
		must(r.t, r.Maintain(r.t.Context()))
		*r.ahead += quietFor - time.Hour
	}
	r.want(idOf('b'), chunks(1))
	r.wantListed("b")
}

// To the maintainer nothing looks recent. In an emptied repository, the backup reuses a chunk of the deleted one.
func TestARetirementAtAnyStepOfABackupLosesNothing(t *testing.T) {
	for name, empty := range map[string]func(rig) rig{"Emptied": rig.emptied, "New": func(r rig) rig { return r }} {
		t.Run(name, func(t *testing.T) {
			first, refused := startInMemory(t), 0
			for n := 1; ; n++ {
				r := empty(first.again())
				writer, reached := r.atRequest(n, func() error {
					_ = r.wrongBy(3*day).maintain(t.Context(), volume) // it reports a note whose backup is not saved yet
					return nil
				})
				must(t, r.prepare())
				err := writer.store(idOf('b'), "", small, chunks(1).send)
				if err != nil {
					refused++
				}
				if r.keepBackingUp(err); !reached.Load() {
					break
				}
			}
			if refused == 0 {
				t.Error("no backup met a retirement")
			}
		})
	}
}

// The maintainer stalls, which is the same as a request that arrives late, or is killed.
func TestABackupAtAnyStepOfARetirementLosesNothing(t *testing.T) {
	for name, fate := range map[string]error{"Stalled": nil, "Killed": fault.Denied.Errorf("killed")} {
		t.Run(name, func(t *testing.T) {
			first := startInMemory(t)
			for n := 1; ; n++ {
				r := first.again().emptied()
				maintainer, reached := r.atRequest(n, func() error {
					if err := errors.Join(r.prepare(), r.store(idOf('b'), "", small, chunks(1).send)); err != nil {
						t.Errorf("before change %d: %v", n, err)
					}
					return fate
				})
				if err := maintainer.maintain(t.Context(), volume); !reached.Load() {
					must(t, err)
					r.wantRetired()
					return
				}
				r.keepBackingUp(nil)
				if _, err := os.Stat(filepath.Join(r.Path, dirOf(volume+".0.1"))); err == nil {
					must(t, r.maintainFor(3*day))
					r.wantRetired()
				}
			}
		})
	}
}

// The backup passes its last look at the catalog, and then stalls while the maintainer closes the repository.
func TestABackupThatIsAboutToBeSavedStopsARetirement(t *testing.T) {
	r := startInMemory(t).emptied()
	admitted, retired, stored := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	var noted atomic.Bool
	stall := sync.OnceFunc(func() { close(admitted); <-retired })
	writer, _ := r.watching(func(verb string, id blob.ID) error {
		if verb == "put" && noted.Load() {
			stall()
		}
		noted.CompareAndSwap(false, strings.HasPrefix(string(id), savingNote))
		return nil
	})
	maintainer, _ := r.atRequest(1, func() error {
		go func() { stored <- writer.store(idOf('b'), "", small, chunks(1).send) }()
		<-admitted
		return nil
	})
	must(t, maintainer.maintain(t.Context(), volume))
	close(retired)
	must(t, <-stored)
	r.keepBackingUp(nil)
}

func TestARepositoryThatAnEarlierReleaseMakesAgainIsKept(t *testing.T) {
	r := startInMemory(t)
	r.backUp('a', chunks(1))
	must(t, os.WriteFile(filepath.Join(r.Path, catalogDir, volume+retiredEntry+blobSuffix), nil, 0o600))
	must(t, r.maintainFor(4*day))
	r.wantListed("a")
	r.want(idOf('a'), chunks(1))
}

func TestARetiredRepositoryThatIsPutBackIsKept(t *testing.T) {
	r := startInMemory(t)
	r.backUp('a', chunks(1))
	dir := filepath.Join(r.Path, dirOf(volume))
	must(t, os.CopyFS(filepath.Join(r.Path, "versions"), os.DirFS(dir)))
	must(t, errors.Join(r.Delete(t.Context(), idOf('a')), r.maintainFor(4*day)))
	r.wantRetired()
	must(t, os.Rename(filepath.Join(r.Path, "versions"), dir))
	if all, err := r.List(t.Context()); len(all) != 1 || err != nil {
		t.Errorf("the target lists %v, error %v", all, err)
	}
	must(t, r.maintainFor(4*day))
	r.want(idOf('a'), chunks(1))
}

// Two first backups at once leave a second repository, and some servers go on listing an empty directory.
func TestWhatIsLeftOfALaterRepositoryStopsNoBackup(t *testing.T) {
	r := startInMemory(t)
	must(t, os.Mkdir(filepath.Join(r.Path, dirOf(volume+".0.1")), 0o700))
	must(t, os.WriteFile(filepath.Join(r.Path, catalogDir, volume+".0.1"+retiredEntry+blobSuffix), nil, 0o600))
	r.backUp('a', chunks(1))
	_, err := r.ReadBack(t.Context(), volume, Turn{Bytes: 1 << 30, For: day})
	must(t, err)
}

func TestABackupThatIsKilledJustBeforeItIsSavedKeepsNoSpace(t *testing.T) {
	r := startInMemory(t)
	var noted atomic.Bool
	writer, _ := r.watching(func(verb string, id blob.ID) error {
		if verb == "put" && noted.Load() {
			return fault.Denied.Errorf("killed")
		}
		noted.CompareAndSwap(false, strings.HasPrefix(string(id), savingNote))
		return nil
	})
	if writer.store(idOf('a'), "", small, chunks(1).send) == nil {
		t.Fatal("the backup was saved")
	}
	if err := r.maintainFor(9 * day); err != nil || len(r.blobs("p*")) > 0 {
		t.Fatalf("maintenance has left %q, error %v", r.blobs("p*"), err)
	}
	*r.ahead += settledFor
	must(t, r.maintainFor(4*day))
	r.wantRetired()
}
