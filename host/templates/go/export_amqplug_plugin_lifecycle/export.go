// The bindings look for these functions here.
package export_amqplug_plugin_lifecycle

import (
	"guest/filter"
	"guest/heap"
)

var Configure = filter.Configure

func Tick() {
	heap.Collect()
	filter.Tick()
}
