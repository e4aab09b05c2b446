package filter

import (
	"encoding/json"
	"fmt"
	"strings"

	wit "go.bytecodealliance.org/pkg/wit/types"

	lifecycle "guest/bindings/amqplug_plugin_lifecycle"
	messages "guest/bindings/amqplug_plugin_messages"
	types "guest/bindings/amqplug_plugin_types"
)

var settings = struct {
	MaxSize uint64 `json:"max_size"`
}{MaxSize: 1 << 20}

func Configure(config string) wit.Result[lifecycle.Subscriptions, string] {
	decoder := json.NewDecoder(strings.NewReader(config))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&settings); err != nil {
		return wit.Err[lifecycle.Subscriptions](err.Error())
	}
	route := lifecycle.MessageParts{Properties: false, Body: false}
	return wit.Ok[lifecycle.Subscriptions, string](lifecycle.Subscriptions{Publishes: wit.Some(route)})
}

func Tick() {}

func OnPublish(message messages.Message) messages.MessageVerdict {
	if message.Size > settings.MaxSize {
		fmt.Printf("rejected %d bytes for %s\n", message.Size, message.RoutingKey)
		reply := types.Reply{Code: 406, Text: "the message is too large"}
		return messages.MakeMessageVerdictReject(messages.Rejection{Reply: reply})
	}
	mark := types.Field{Name: "checked-by", Value: types.MakeValueText("{{name}}")}
	return messages.MakeMessageVerdictChange(messages.Change{SetHeaders: []types.Field{mark}})
}

func OnDelivery(message messages.Message, delivery messages.Delivery) messages.MessageVerdict {
	return messages.MakeMessageVerdictForward()
}
