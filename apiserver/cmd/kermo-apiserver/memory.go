package main

import (
	"os"
	"runtime/debug"
)

// ballast is never touched, so it takes no real memory. It keeps a small heap from being collected all the time.
// It comes in pieces because Go clears the whole of an allocation that begins in used memory.
var ballast [48][]byte

// tuneCollector lets garbage grow to half the live heap, not the whole. Most of a large heap is
// cached bytes, which hold no pointers and so cost next to nothing to collect more often.
func tuneCollector() {
	if os.Getenv("GOGC") == "" {
		for i := range ballast {
			ballast[i] = make([]byte, 512<<10)
		}
		debug.SetGCPercent(50)
	}
}
