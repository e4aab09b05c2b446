//! A batch as `batches.on-publishes` takes it.

use amqplug_core::batch::{Batch, Places};

pub struct Routes {
    pub places: Places,
    pub names: String,
    pub counts: Vec<u8>,
    pub sizes: Vec<u32>,
}

impl Routes {
    /// Of the runs that are `wanted`, up to the first name that is not UTF-8 or has U+0000 in it. None if that leaves nothing.
    pub fn of(batch: &Batch, wanted: Places) -> Option<Self> {
        let (mut places, mut names, mut counts) = (0, String::new(), Vec::new());
        for (publish, run) in batch.runs().filter(|(_, run)| run & wanted != 0) {
            let Some(route) = text(publish.exchange).zip(text(publish.routing_key)) else { break };
            names.extend([route.0, "\0", route.1, "\0"]);
            counts.push(run.count_ones() as u8);
            places |= run;
        }
        let mut sizes = Vec::with_capacity(batch.len());
        sizes.extend(batch.sizes(places));
        (places != 0).then_some(Self { places, names, counts, sizes })
    }
}

fn text(name: &[u8]) -> Option<&str> {
    str::from_utf8(name).ok().filter(|_| !name.contains(&0))
}
