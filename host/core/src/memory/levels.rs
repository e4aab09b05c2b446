//! What may still be taken, given how much all workers hold.
//!
//! State comes off the limit first, and the rest is the room for buffers. Each use of it stops at a level of its own,
//! so that those which free memory go on when those which fill it have stopped.

use crate::charge::Held;
use crate::message::Unfinished;
use crate::settings::Limits;

// In sixteenths of the room.
const AMPLE: usize = 2;
const COPIES: usize = 4;
const UNRATIONED: usize = 8;
const WAITING_PUBLISHES: usize = 10;
/// By `Use`, then by size. A message that is under way gets one more.
const TURNS: [[usize; 3]; 4] = [[12, 11, 11], [13, 12, 11], [13, 12, 11], [14, 14, 13]];
/// A broker may block at any publish, and then only deliveries end the alarm. So publishes that are not small stay
/// this far below their levels, whatever else is held.
const LEFT_FOR_DELIVERIES: usize = 2;
/// With no more than this of others, a publish of any size is read.
const FEW_PUBLISHES: usize = 3;
/// The lowest of `TURNS`.
const EVERY_TURN: usize = 11;
/// For one message at a time that is under way. A crowd's shares can fill the sixteenth that it was left.
const LAST_TURN: usize = 15;
/// In sixteenths of the limit. State that cannot be refused has taken it there.
const STATE_OVERRUN: usize = 14;

const SMALL_MESSAGE: usize = 64 * 1024;
const MEDIUM_MESSAGE: usize = 1024 * 1024;
const LEAST_SHARE: usize = 512;
/// Shorter reads cost a system call for every few messages.
const LEAST_FAST_READ: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Ample,
    /// Clients that do not read are sent less, and large messages need turns, so that their parts do not fill the room.
    Moderate,
    /// A socket may hold its share, and needs a turn for more.
    Tight,
    /// Only turns are read, and links that cannot fill the memory further.
    Full,
}

/// Who asks for more state. The value is where that is refused, in sixteenths of the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    /// The proxy can do without it.
    Optional = 6,
    /// A client that has much already.
    Large = 10,
    Modest = 12,
}

impl Growth {
    /// For a client that has this many channels, consumers or declares.
    pub fn at(count: usize) -> Self {
        if count < 16 { Self::Modest } else { Self::Large }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Login,
    Publish,
    /// Of a client that has output waiting, which it may not read until its write is through.
    PublishBeforeRead,
    Delivery,
}

/// What a socket waits for. No line holds up another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    /// Any memory at all.
    Share,
    Turn {
        of: Use,
        size: u8,
        /// It holds more than its share already. Such parts can fill the memory, and free it only by being finished.
        is_under_way: bool,
    },
    /// A turn for a publish that would then wait for a broker.
    Blocked,
    /// The end of rationing, since it has commands or answers waiting.
    Backlog,
}

impl Line {
    /// Those go by how little they lack. The last to have had a turn still fits, so the first of them does.
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Turn { is_under_way: true, .. })
    }

    pub fn is_for_publishes(self) -> bool {
        matches!(self, Self::Blocked | Self::Turn { of: Use::Publish | Use::PublishBeforeRead, .. })
    }

    /// The others wait for a broker as well, and nobody is closed for them.
    pub fn is_for_memory_alone(self) -> bool {
        !matches!(self, Self::Blocked | Self::Backlog)
    }
}

/// What it takes to finish the messages that a socket has begun.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Need(pub Unfinished);

impl Need {
    /// With the frames around the bytes, at the smallest frame_max.
    pub fn to_read(self) -> usize {
        let missing = self.0.missing;
        if missing == 0 { 0 } else { missing.saturating_add(missing / 500 + 16) }
    }

    /// With a frame that is copied on its way.
    pub fn to_reserve(self) -> usize {
        self.to_read().saturating_add(2 * self.0.missing.min(crate::buffer::LARGE))
    }

    pub fn in_all(self) -> usize {
        self.0.held.saturating_add(self.to_reserve())
    }

    /// More than reading a share at a time can have left it with.
    pub fn is_under_way(self, share: usize) -> bool {
        self.0.held.saturating_sub(2 * LEAST_SHARE) / 2 > share
    }

    pub fn is_large(self) -> bool {
        self.0.missing > 0 && self.0.held.saturating_add(self.0.missing) > MEDIUM_MESSAGE
    }

    pub fn line(self, of: Use, share: usize) -> Line {
        let size = u8::from(self.0.held.saturating_add(self.0.missing) > SMALL_MESSAGE) + u8::from(self.is_large());
        Line::Turn { of, size, is_under_way: self.is_under_way(share) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Harmless {
    pub stuck: usize,
    /// In publishes whose senders have stopped.
    pub unfinished: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Levels {
    held: Held,
    limit: usize,
    room: usize,
    /// The largest message that has had a turn since rationing began. It comes on top of the room.
    largest: usize,
}

impl Levels {
    #[inline]
    pub fn new(mut held: Held, largest: usize, limits: &Limits) -> Self {
        held.state = held.state.saturating_sub(limits.uncounted_state);
        let limit = limits.buffer_total;
        let least_room = (limit / 16).max(limits.uncounted_state / 4);
        Self {
            held,
            limit,
            room: (limit - Self::for_spares(limits)).saturating_sub(held.state).max(least_room),
            largest,
        }
    }

    /// Spare buffers have no charge, and stay within this.
    pub fn for_spares(limits: &Limits) -> usize {
        limits.buffer_total / 16
    }

    #[inline]
    fn level(&self, sixteenths: usize) -> usize {
        self.room / 16 * sixteenths
    }

    #[inline]
    pub fn pressure(&self) -> Pressure {
        match self.held.buffers {
            bytes if bytes <= self.level(AMPLE) => Pressure::Ample,
            bytes if bytes <= self.level(UNRATIONED) => Pressure::Moderate,
            bytes if bytes <= self.room.saturating_add(self.largest) => Pressure::Tight,
            // Commands that wait are freed by reading: answers, and the acks that end an alarm.
            bytes if bytes.saturating_sub(self.held.to_broker) <= self.level(AMPLE) => Pressure::Tight,
            _ => Pressure::Full,
        }
    }

    /// Small commands take several times their length once they wait.
    #[inline]
    pub fn longest_read(&self) -> usize {
        (self.level(1) / 2).max(LEAST_SHARE)
    }

    /// What every socket could be read for at once, into a buffer that is half empty.
    pub fn share(&self, sockets: usize) -> usize {
        (self.level(1) / 2 / sockets.max(1)).max(LEAST_SHARE)
    }

    /// What may wait for a client before its deliveries are left at the broker.
    pub fn delivery_window(&self, sockets: usize) -> usize {
        self.share(sockets).max(if self.pressure() == Pressure::Moderate { LEAST_FAST_READ } else { 0 })
    }

    /// Whether the first of a line may go on. `is_alone` if no other has a turn.
    pub fn serves(&self, line: Line, need: Need, is_alone: bool) -> bool {
        let after = self.held.buffers.saturating_add(need.to_reserve());
        let fits = |level| after <= self.level(level).saturating_add(self.largest.max(need.in_all()));
        match line {
            Line::Share => self.pressure() < Pressure::Full,
            Line::Turn { of: Use::Publish | Use::PublishBeforeRead, size: size @ 1.., is_under_way }
                if !self.leaves_room_for_deliveries(need, size, is_under_way, is_alone) =>
            {
                false
            }
            Line::Turn { of: Use::PublishBeforeRead, .. } if is_alone => fits(16),
            // What comes on top is left for the publish that a worker makes before it reads on, if these can do without.
            Line::Turn { of: Use::Delivery, size: 2, is_under_way } => {
                let [usual, least] =
                    [TURNS[Use::Delivery as usize][2], EVERY_TURN].map(|it| self.level(it + usize::from(is_under_way)));
                after <= usual + self.largest.min(self.held.to_broker) || after <= least.saturating_add(need.in_all())
            }
            Line::Turn { is_under_way: true, .. } if is_alone => fits(LAST_TURN),
            Line::Turn { of, size, is_under_way } => {
                fits(TURNS[of as usize][usize::from(size)] + usize::from(is_under_way))
            }
            Line::Blocked => after <= self.level(WAITING_PUBLISHES),
            Line::Backlog => self.pressure() < Pressure::Tight,
        }
    }

    fn leaves_room_for_deliveries(&self, need: Need, size: u8, is_under_way: bool, is_alone: bool) -> bool {
        let level = |sixteenths| self.level(sixteenths + usize::from(is_under_way));
        let most = level(TURNS[Use::Publish as usize][usize::from(size)] - LEFT_FOR_DELIVERIES);
        self.held.to_broker.saturating_add(need.to_reserve()) <= most
            || self.held.to_broker.saturating_sub(need.0.held) <= level(FEW_PUBLISHES)
            || (is_under_way && is_alone && (!need.is_large() || need.to_reserve() <= need.0.held / 8))
    }

    #[inline]
    pub fn has_room_for_copy(&self, bytes: usize, is_within_share: impl FnOnce() -> bool) -> bool {
        let after = self.held.buffers + bytes;
        after <= self.level(COPIES)
            || (after <= self.level(LAST_TURN).saturating_add(self.largest) && is_within_share())
    }

    /// Any more publishes that wait for a broker would take what consumers need.
    pub fn is_full_of_publishes(&self) -> bool {
        self.held.to_broker > self.level(EVERY_TURN).saturating_add(self.largest)
    }

    /// More state leaves less room, of which the publishes that wait must not come to fill all.
    #[inline]
    pub fn admits(&self, growth: Growth) -> bool {
        self.held.state == 0
            || (self.held.state <= self.limit / 16 * growth as usize
                && self.held.to_broker <= self.level(EVERY_TURN + 1).saturating_add(self.largest))
    }

    /// One that is not admitted is kept for long enough to be told so.
    pub fn admits_socket(&self) -> bool {
        self.held.state <= self.limit / 16 * (STATE_OVERRUN - 1)
    }

    /// How much memory may stay where it is without keeping anyone from a turn.
    pub fn harmless(&self) -> Harmless {
        Harmless { stuck: self.level(EVERY_TURN), unfinished: self.level(FEW_PUBLISHES) }
    }

    pub fn excess_buffers(&self) -> usize {
        self.held.buffers.saturating_sub(self.level(UNRATIONED))
    }

    pub fn state(&self) -> usize {
        self.held.state
    }

    /// `inherited` was there before the limit was lowered, and may stay.
    pub fn excess_state(&self, inherited: usize) -> usize {
        self.held
            .state
            .saturating_sub((self.limit / 16 * STATE_OVERRUN).max(inherited + self.limit / 16 * (16 - STATE_OVERRUN)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn levels(buffers: usize, state: usize, largest: usize) -> Levels {
        let limits = Limits { buffer_total: 64 * MIB, uncounted_state: 0, ..Limits::default() };
        Levels::new(Held { buffers: buffers * MIB, state: state * MIB, to_broker: 0 }, largest * MIB, &limits)
    }

    fn need(missing: usize) -> Need {
        Need(Unfinished { held: 0, missing })
    }

    #[test]
    fn state_leaves_less_room_for_buffers() {
        let pressures =
            [levels(7, 0, 0), levels(30, 0, 0), levels(30, 20, 0), levels(30, 40, 0)].map(|it| it.pressure());
        assert_eq!(pressures, [Pressure::Ample, Pressure::Moderate, Pressure::Tight, Pressure::Full]);
    }

    #[test]
    fn one_message_of_any_size_gets_a_turn_and_small_ones_pass_it() {
        let serves = |levels: Levels, of, bytes| levels.serves(need(bytes).line(of, 0), need(bytes), true);
        assert!(serves(levels(41, 0, 0), Use::Publish, 200 * MIB));
        let during = levels(242, 0, 201);
        assert!(!serves(during, Use::Publish, 2 * MIB));
        assert!(serves(during, Use::Delivery, MIB) && serves(during, Use::Publish, 50_000));
        let in_alarm = Levels { held: Held { to_broker: 200 * MIB, ..during.held }, ..during };
        assert!(serves(in_alarm, Use::Delivery, 2 * MIB));
        assert_eq!(during.pressure(), Pressure::Tight);
    }

    #[test]
    fn large_deliveries_leave_memory_for_a_worker_that_publishes_before_it_reads_on() {
        let serves = |buffers, of| levels(buffers, 0, 9).serves(need(8 * MIB).line(of, 0), need(8 * MIB), true);
        let fullest = (0..100).rfind(|&buffers| serves(buffers, Use::Delivery)).unwrap() + 9;
        assert!(!serves(fullest, Use::Publish) && serves(fullest, Use::PublishBeforeRead));
    }

    #[test]
    fn publishes_of_up_to_half_the_room_leave_memory_for_a_delivery_of_any_size() {
        for size in [1, 2, 10, 20, 26] {
            let with = |held: usize| {
                let levels = levels(held, 0, size);
                Levels { held: Held { to_broker: held * MIB, ..levels.held }, ..levels }
            };
            let serves = |held, of, size| with(held).serves(need(size * MIB).line(of, 0), need(size * MIB), true);
            let fullest = (0..100).rfind(|&held| serves(held, Use::Publish, size)).unwrap() + size;
            assert!(serves(fullest, Use::Delivery, 100), "{fullest} MiB of publishes of {size} MiB");
        }
    }

    #[test]
    fn a_publish_that_would_wait_for_a_broker_never_comes_on_top_of_the_room() {
        assert!(levels(31, 0, 0).serves(Line::Blocked, need(MIB), true));
        assert!(!levels(31, 0, 30).serves(Line::Blocked, need(10 * MIB), true));
    }

    #[test]
    fn large_clients_are_refused_while_modest_ones_get_in() {
        let admits = |state| [Growth::Optional, Growth::Large, Growth::Modest].map(|it| levels(0, state, 0).admits(it));
        assert_eq!([30, 45, 49].map(admits), [[false, true, true], [false, false, true], [false; 3]]);
    }
}
