package node

// Freezes reports whether Pause freezes a filesystem.
func (w writers) Freezes() bool { return len(w.filesystems) > 0 }
