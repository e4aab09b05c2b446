// The bindings look for these functions here.
package export_amqplug_plugin_messages

import (
	messages "guest/bindings/amqplug_plugin_messages"
	"guest/filter"
	"guest/heap"
)

func OnPublish(message messages.Message) messages.MessageVerdict {
	heap.Collect()
	return filter.OnPublish(message)
}

func OnDelivery(message messages.Message, delivery messages.Delivery) messages.MessageVerdict {
	heap.Collect()
	return filter.OnDelivery(message, delivery)
}
