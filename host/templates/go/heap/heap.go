// Package heap runs the garbage collector at the start of a call, and at no other time.
//
// The collector reads the wall clock. If it does so while the host allocates an argument or a result, the plugin traps.
package heap

import (
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

const slack = 4 << 20

var sample = []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
var collectAt uint64 = slack

func init() {
	debug.SetGCPercent(-1)
}

func used() uint64 {
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// Collect frees the garbage if the heap has doubled. Each handler of events has to call it.
func Collect() {
	if used() > collectAt {
		runtime.GC()
		collectAt = 2*used() + slack
	}
}
