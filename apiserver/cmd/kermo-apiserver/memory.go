package main

import (
	"os"
	"runtime/debug"
)

// ballast is never touched, so it takes no real memory. It keeps a small heap from being collected all the time.
var ballast []byte //nolint:unused // it only has to stay reachable

// tuneCollector lets garbage grow to half the live heap, not the whole. Most of a large heap is
// cached bytes, which hold no pointers and so cost next to nothing to collect more often.
func tuneCollector() {
	if os.Getenv("GOGC") == "" {
		ballast = make([]byte, 24<<20)
		debug.SetGCPercent(50)
	}
}
