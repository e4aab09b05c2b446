//! Generated bindings. Each exported interface has a world of its own, so a plugin exports only what it names.

pub mod base {
    wit_bindgen::generate!({
        world: "base",
        additional_derives: [PartialEq],
        generate_unused_types: true,
        pub_export_macro: true,
        export_macro_name: "export_lifecycle",
    });
}

macro_rules! optional_interface {
    ($module:ident, $export_macro:tt, $world:tt) => {
        pub mod $module {
            wit_bindgen::generate!({
                path: "wit",
                inline: $world,
                with: { "amqplug:plugin/types@0.1.0": crate::bindings::base::amqplug::plugin::types },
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
    "package sdk:messages; world messages { export amqplug:plugin/messages@0.1.0; export amqplug:plugin/screening@0.1.0; }"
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
optional_interface!(links, "export_links", "package sdk:links; world links { export amqplug:plugin/links@0.1.0; }");
