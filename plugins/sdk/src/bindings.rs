//! Generated bindings. Each exported interface has a world of its own, so a plugin exports only what it names.

pub mod base {
    wit_bindgen::generate!({
        path: "wit",
        // A component imports only what it calls.
        inline: "package sdk:base; world base {
            include amqplug:plugin/base@0.1.0;
            import amqplug:plugin/verdicts@0.1.0;
            import amqplug:plugin/batch-verdicts@0.1.0;
            import amqplug:plugin/headers@0.1.0;
            import amqplug:plugin/subscription@0.1.0;
            import amqplug:plugin/broker@0.1.0;
            import amqplug:plugin/http@0.1.0;
            import amqplug:plugin/hashes@0.1.0;
            import amqplug:plugin/names@0.1.0;
            import amqplug:plugin/passwords@0.1.0;
        }",
        generate_all,
        additional_derives: [PartialEq],
        generate_unused_types: true,
        pub_export_macro: true,
        export_macro_name: "export_lifecycle",
    });
}

macro_rules! optional_interface {
    ($module:ident, $export_macro:tt, $world:tt $(, $interface:tt => $shared:ident)?) => {
        pub mod $module {
            wit_bindgen::generate!({
                path: "wit",
                inline: $world,
                with: { "amqplug:plugin/types@0.1.0": crate::bindings::base::amqplug::plugin::types, $($interface: crate::bindings::base::amqplug::plugin::$shared,)? },
                generate_all,
                additional_derives: [PartialEq],
                pub_export_macro: true,
                export_macro_name: $export_macro,
            });
        }
    };
}

optional_interface!(
    clients,
    "export_clients",
    "package sdk:clients; world clients { export amqplug:plugin/clients@0.1.0; }"
);
optional_interface!(
    frames,
    "export_frames",
    "package sdk:frames; world frames { export amqplug:plugin/frames@0.1.0; }"
);
optional_interface!(
    messages,
    "export_messages",
    "package sdk:messages; world messages { export amqplug:plugin/messages@0.1.0; export amqplug:plugin/screening@0.1.0; export amqplug:plugin/batches@0.1.0; }"
);
optional_interface!(
    channels,
    "export_channels",
    "package sdk:channels; world channels { export amqplug:plugin/channels@0.1.0; }"
);
optional_interface!(
    outages,
    "export_outages",
    "package sdk:outages; world outages { export amqplug:plugin/outages@0.1.0; }"
);
optional_interface!(outcomes, "export_outcomes", "package sdk:outcomes; world outcomes { export amqplug:plugin/outcomes@0.1.0; }", "amqplug:plugin/calls@0.1.0" => calls);
optional_interface!(results, "export_results", "package sdk:results; world results { export amqplug:plugin/results@0.1.0; }", "amqplug:plugin/calls@0.1.0" => calls);
optional_interface!(links, "export_links", "package sdk:links; world links { export amqplug:plugin/links@0.1.0; }");
