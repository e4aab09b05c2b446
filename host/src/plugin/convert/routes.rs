//! A batch as `batches.on-publishes` takes it.

use amqplug_core::batch::Batch;

pub struct Routes {
    pub names: String,
    pub counts: Vec<u8>,
    pub sizes: Vec<u32>,
}

impl Routes {
    /// Up to the first name that is not UTF-8 or has U+0000 in it. None if that leaves nothing.
    pub fn of(batch: &Batch) -> Option<Self> {
        let mut routes = Self { names: String::new(), counts: Vec::new(), sizes: Vec::with_capacity(batch.len()) };
        let mut last = None;
        for (publish, size) in batch.routes() {
            match (last.replace(publish) == Some(publish), routes.counts.last_mut()) {
                (true, Some(count)) => *count += 1,
                _ => {
                    let Some(route) = text(publish.exchange).zip(text(publish.routing_key)) else { break };
                    routes.names.extend([route.0, "\0", route.1, "\0"]);
                    routes.counts.push(1);
                }
            }
            routes.sizes.push(size);
        }
        (!routes.sizes.is_empty()).then_some(routes)
    }
}

fn text(name: &[u8]) -> Option<&str> {
    str::from_utf8(name).ok().filter(|_| !name.contains(&0))
}
