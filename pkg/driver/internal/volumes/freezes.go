package volumes

import "github.com/hawser-csi/hawser/pkg/backends"

// Freezes reports whether the Pause of writers from LockForCopy may freeze a filesystem.
func Freezes(w backends.Writers) bool { return w.(interface{ Freezes() bool }).Freezes() }

func (w networkWriters) Freezes() bool { return w.store.Traits.Device }
