// Gives messages that would live for ever a time to live. Up to a tenth is added at random, so that
// a burst does not reach the dead-letter queue all at once.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "plugin.h"

typedef exports_amqplug_plugin_messages_message_t message_t;
typedef exports_amqplug_plugin_messages_message_verdict_t verdict_t;
typedef exports_amqplug_plugin_messages_properties_t properties_t;

enum { MAX_SECONDS = 365 * 24 * 3600 };

static int64_t seconds = 3600;

// The generated function overlooks the body.
static void free_message(message_t *message) {
    plugin_option_list_u8_free(&message->body);
    message->body.is_some = false;
    exports_amqplug_plugin_messages_message_free(message);
}

bool exports_amqplug_plugin_lifecycle_configure(plugin_string_t *settings,
                                                exports_amqplug_plugin_lifecycle_subscriptions_t *subscriptions,
                                                plugin_string_t *error) {
    char *json = strndup((const char *)settings->ptr, settings->len);
    int end = 0;
    sscanf(json, "{\"seconds\":%" SCNd64 "}%n", &seconds, &end);
    bool understood = strcmp(json, "{}") == 0 || end > 0;
    free(json);
    plugin_string_free(settings);
    if (!understood || seconds < 1 || seconds > MAX_SECONDS) {
        plugin_string_dup(error, "the only setting is seconds, from 1 to a year's");
        return false;
    }
    printf("messages expire after %" PRId64 " s\n", seconds);
    fflush(stdout);
    *subscriptions = (exports_amqplug_plugin_lifecycle_subscriptions_t){
        .publishes = {.is_some = true, .val = {.properties = true, .body = false}},
    };
    return true;
}

void exports_amqplug_plugin_lifecycle_tick(void) {}

void exports_amqplug_plugin_messages_on_publish(message_t *message, verdict_t *verdict) {
    memset(verdict, 0, sizeof *verdict);
    properties_t *given = &message->metadata.val.properties;
    if (given->expiration.is_some) {
        verdict->tag = EXPORTS_AMQPLUG_PLUGIN_MESSAGES_MESSAGE_VERDICT_FORWARD;
    } else {
        verdict->tag = EXPORTS_AMQPLUG_PLUGIN_MESSAGES_MESSAGE_VERDICT_CHANGE;
        verdict->val.change.properties.is_some = true;
        // The verdict takes over the strings, and the bindings free them with it.
        properties_t *changed = &verdict->val.change.properties.val;
        *changed = *given;
        memset(given, 0, sizeof *given);

        char millis[24];
        snprintf(millis, sizeof millis, "%" PRId64, seconds * 1000 + arc4random_uniform(seconds * 100));
        changed->expiration.is_some = true;
        plugin_string_dup(&changed->expiration.val, millis);
        if (!changed->timestamp.is_some) {
            changed->timestamp.is_some = true;
            changed->timestamp.val = time(NULL);
        }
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
