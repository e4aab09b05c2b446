//! The default of `limits.buffer_total`, which follows the memory that the process may have.

use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

const MIB: u64 = 1 << 20;
/// The program, its plugins and the kernel's buffers for its sockets.
const FIXED_COST: u64 = 64 * MIB;
const LEAST: u64 = 16 * MIB;

pub fn default_buffer_total(most: usize) -> usize {
    cgroup_limit().map_or(most, |cap| within(cap).min(most as u64) as usize)
}

/// What the container, or else the machine, leaves for buffers.
pub fn memory_for_buffers() -> Option<u64> {
    let machine =
        || System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    cgroup_limit().or_else(|| Some(machine().ok()?.total_memory())).map(|cap| cap.saturating_sub(FIXED_COST).max(LEAST))
}

/// Half, because one message as large as the limit may come on top of it.
fn within(cap: u64) -> u64 {
    (cap.saturating_sub(FIXED_COST) / 2).max(LEAST)
}

/// The machine's memory if that is less.
fn cgroup_limit() -> Option<u64> {
    let (pid, mut system) = (sysinfo::get_current_pid().ok()?, System::new().ok()?);
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    Some(system.process(pid)?.cgroup_limits()?.total_memory)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_and_one_message_of_its_size_fit_in_the_container() {
        assert_eq!([32, 128, 256, 1024].map(|cap| within(cap * MIB) / MIB), [16, 32, 96, 480]);
    }
}
