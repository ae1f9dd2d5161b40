// Package sim tests the controllers in their real shell, on one goroutine and a simulated clock.
//
// A small model of the apiserver stands behind api.Server, and the tests decide when each cache hears of
// each change, which writes fail or go unanswered, and when the process dies. The transcripts in testdata
// show the writes of one controller at a time; `go test -update` rewrites them. The simulation runs all
// controllers under random faults; `go test -run Simulation -seeds 1000` runs it for longer.
package sim
