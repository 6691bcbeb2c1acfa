package backup

import "time"

// Verification says how lately a backup's data has been read back. Its times are by the target's clock.
type Verification struct {
	// Verified is a time since which all of the data has been read. It is zero while some has never been read. Backups
	// share data, so it may be earlier than the backup.
	Verified time.Time `json:"verified,omitzero"`
	// UnreadSince is the oldest time at which a part of the data was last read, or written if it has never been read.
	UnreadSince time.Time `json:"unreadSince,omitzero"`
}

// When is the column VERIFIED of a table.
func (v Verification) When() string {
	if v.Verified.IsZero() {
		return "never"
	}
	return v.Verified.UTC().Format(time.RFC3339)
}

// Reading is the output of `hawser-backup read-back`, which it also prints when it fails.
type Reading struct {
	// Bytes is about how much it fetched. More says that it stopped at a limit, with data still due.
	Bytes int64 `json:"bytes"`
	More  bool  `json:"more"`
	// Backups are those of the volume, as they are after the reading.
	Backups []Backup `json:"backups"`
}
