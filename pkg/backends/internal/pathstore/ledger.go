package pathstore

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Ledger knows what the stores of one server have promised, so that stores on one filesystem do not promise the same
// room twice, and so that admitting a volume reads no other volume's record. The zero value is ready.
type Ledger struct {
	// stores does not change once the server runs.
	stores []*Store

	// mu guards the accounts of all the stores. It is held from the check of a promise until it is recorded.
	mu sync.Mutex
	// version counts the changes after which a measurement of the disks is out of date.
	version int
}

// Add adds a store. Each store must be in a ledger before its first call.
func (l *Ledger) Add(s *Store) {
	s.ledger, s.account.admitted = l, map[string]int64{}
	for i, other := range l.stores {
		if other.Where == s.Where {
			l.stores[i] = s
			return
		}
	}
	l.stores = append(l.stores, s)
}

// account is one store's part of the ledger. It is a cache of the records, which are the truth.
type account struct {
	// records is nil until they are first needed. stamp is that of the records directory when the map was complete.
	records map[string]*record
	stamp   stamp
	// promised is what the recorded volumes take when all are full.
	promised int64
	// admitted is the room given to calls that have not ended, by handle.
	admitted map[string]int64
	// changing counts this server's calls that may be writing records.
	changing int
	// measured is the last full measurement of the store's filesystem.
	measured *usage
}

// noteAdmitted notes the room that a call is going to take, where nothing is refused for the sake of promises.
func (s *Store) noteAdmitted(handle string, bytes int64) {
	s.ledger.mu.Lock()
	defer s.ledger.mu.Unlock()
	s.account.admitted[handle] = bytes
}

// stamp changes when a record is written or removed.
type stamp struct {
	inode   uint64
	changed unix.Timespec
}

func (s openStore) recordsStamp() stamp {
	stat, _ := s.top.Lstat(recordsDir) // a store that has made nothing has no records
	return stamp{stat.Ino, stat.Ctim}
}

// track keeps the account true through a call that may change a handle.
// The function that it returns frees the room that the call was given.
func (s openStore) track(handle string) (end func()) {
	l, a := s.ledger, &s.account
	l.mu.Lock()
	defer l.mu.Unlock()
	if a.records != nil && s.changedByOthers() {
		a.stamp = stamp{}
	}
	a.changing++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		a.changing--
		delete(a.admitted, handle)
		if a.records == nil {
			l.version++
			return
		}
		s.refresh(handle)
		if a.stamp != (stamp{}) {
			a.stamp = s.recordsStamp()
		}
	}
}

// changedByOthers notices another process, such as `hawser check`, unless this process is changing records too.
func (s openStore) changedByOthers() bool {
	a := &s.account
	return a.stamp == stamp{} || a.changing == 0 && a.stamp != s.recordsStamp()
}

// refresh rereads a handle's record into the account. A bad record is left out, so that it does not stop the store.
func (s openStore) refresh(handle string) {
	a := &s.account
	if old := a.records[handle]; old != nil {
		a.promised -= withIndex(old.Size)
		delete(a.records, handle)
	}
	r, err := s.read(handle)
	if err == nil {
		if e, err := s.checkData(r); err == nil {
			r.Size = e.Size // a growth may have been cut short before its record was written
		}
		a.promised += withIndex(r.Size)
		a.records[handle] = &r
	}
	if err != nil || r.isCopy() || r.FromImport != "" { // an empty volume takes no blocks and shares none
		s.ledger.version++
	}
}

// reconcile reads the records that the account lacks, and drops those that have gone.
func (s openStore) reconcile() error {
	a, now := &s.account, s.recordsStamp()
	handles, err := s.handles(volumeKind, snapshotKind, groupKind, standbyKind)
	if err != nil {
		return err
	}
	if a.records == nil {
		a.records = map[string]*record{}
	}
	listed := make(map[string]bool, len(handles))
	for _, handle := range handles {
		listed[handle] = true
		if _, admitted := a.admitted[handle]; a.records[handle] == nil && !admitted {
			s.refresh(handle)
		}
	}
	for handle := range a.records {
		if !listed[handle] {
			s.refresh(handle)
		}
	}
	a.stamp = now
	return nil
}

// isCopy reports whether the data was copied from within the store.
func (r *record) isCopy() bool {
	return len(r.Members) > 0 || r.FromVolume != "" || r.FromSnapshot != ""
}
