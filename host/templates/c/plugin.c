// Free the arguments of each call. Whatever is returned must come from malloc: the bindings free it.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

typedef exports_amqplug_plugin_messages_message_t message_t;
typedef exports_amqplug_plugin_messages_message_verdict_t verdict_t;

static uint64_t max_size = 1 << 20;

// The generated function overlooks the body.
static void free_message(message_t *message) {
    plugin_option_list_u8_free(&message->body);
    message->body.is_some = false;
    exports_amqplug_plugin_messages_message_free(message);
}

bool exports_amqplug_plugin_lifecycle_configure(plugin_string_t *settings,
                                                exports_amqplug_plugin_lifecycle_subscriptions_t *subscriptions,
                                                plugin_string_t *error) {
    // Enough for one number. For more, add a JSON parser: every .c file in this folder is built.
    char *json = strndup((const char *)settings->ptr, settings->len);
    int end = 0;
    sscanf(json, "{\"max_size\":%" SCNu64 "}%n", &max_size, &end);
    bool understood = strcmp(json, "{}") == 0 || (end > 0 && !strchr(json, '-'));
    free(json);
    plugin_string_free(settings);
    if (!understood) {
        plugin_string_dup(error, "the only setting is max_size, a whole number");
        return false;
    }
    *subscriptions = (exports_amqplug_plugin_lifecycle_subscriptions_t){
        .publishes = {.is_some = true, .val = {.properties = false, .body = false}},
    };
    return true;
}

void exports_amqplug_plugin_lifecycle_tick(void) {}

void exports_amqplug_plugin_messages_on_publish(message_t *message, verdict_t *verdict) {
    memset(verdict, 0, sizeof *verdict);
    if (message->size > max_size) {
        printf("rejected %" PRIu64 " bytes for %.*s\n", message->size, (int)message->routing_key.len,
               (const char *)message->routing_key.ptr);
        fflush(stdout);
        verdict->tag = EXPORTS_AMQPLUG_PLUGIN_MESSAGES_MESSAGE_VERDICT_REJECT;
        verdict->val.reject.reply.code = 406;
        plugin_string_dup(&verdict->val.reject.reply.text, "the message is too large");
    } else {
        amqplug_plugin_types_field_t *mark = malloc(sizeof *mark);
        plugin_string_dup(&mark->name, "checked-by");
        mark->value.tag = AMQPLUG_PLUGIN_TYPES_VALUE_TEXT;
        plugin_string_dup(&mark->value.val.text, "{{name}}");
        verdict->tag = EXPORTS_AMQPLUG_PLUGIN_MESSAGES_MESSAGE_VERDICT_CHANGE;
        verdict->val.change.set_headers.ptr = mark;
        verdict->val.change.set_headers.len = 1;
    }
    free_message(message);
}

void exports_amqplug_plugin_messages_on_delivery(message_t *message,
                                                 exports_amqplug_plugin_messages_delivery_t *delivery,
                                                 verdict_t *verdict) {
    verdict->tag = EXPORTS_AMQPLUG_PLUGIN_MESSAGES_MESSAGE_VERDICT_FORWARD;
    free_message(message);
    exports_amqplug_plugin_messages_delivery_free(delivery);
}
