package repository

import "runtime/debug"

// LimitMemory has the garbage collector keep the program near 200 MiB, and run seldom while it is far below that.
func LimitMemory() {
	debug.SetMemoryLimit(150 << 20)
	debug.SetGCPercent(400)
}
