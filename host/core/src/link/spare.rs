//! A lane opened ahead of need. The broker takes longer to start a channel than to handle a
//! short-lived publisher's one message, so while such publishers come and go, one is kept ready.

use std::time::Duration;

use super::{Class, LinkState, Role};
use crate::timers::Timer;
use crate::{Core, LaneId, LinkId, Policy};

/// Two closes this near together foretell another client, for whom a spare then waits this long.
const SPARE_FOR: Duration = Duration::from_millis(250);

impl<P: Policy> Core<P> {
    /// Follows the close of a client's lane, so a spare never raises the link's count of channels.
    pub(super) fn keep_spare(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        let is_busy = self.now < std::mem::replace(&mut link.spare_until, self.now + SPARE_FOR);
        let is_wanted = is_busy && link.spare.is_none() && !self.stopping;
        // An idle link is taken to have room, even while its spare is being closed.
        let is_roomy = link.lane_count + 1 < link.capacity(self.settings.pool.max_channels);
        let is_fit = link.state == LinkState::Open
            && matches!(link.role, Role::Shared(Class::Publishers) | Role::Idle)
            && link.is_calm(self.now)
            && link.pool.is_some_and(|pool| !self.pools[pool].has_met_channel_limit());
        if is_wanted && is_roomy && is_fit {
            let lane = self.open_spare(id);
            self.timers.arm(Timer::Lane(lane), self.now + SPARE_FOR);
        }
    }

    pub(super) fn expire_spare(&mut self, id: LaneId) {
        let link = &mut self.links[self.lanes[id].link];
        if link.spare == Some(id) && self.now < link.spare_until {
            self.timers.arm(Timer::Lane(id), link.spare_until);
        } else if link.spare == Some(id) {
            link.take_spare();
            self.retire_lane(id, Vec::new(), false);
        }
    }
}
