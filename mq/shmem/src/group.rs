//! The PEs of one collective call, and how they meet.
//!
//! They meet by dissemination: in round `k` each signals the member `2^k` places on, and waits for
//! the one that far back. A flag thus has one writer, who is never two meetings ahead.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use halyard::one_sided::Atomic;

use crate::call::{Call, FAILURE, SUCCESS};
use crate::condition::Watched;
use crate::constants::{SHMEM_SYNC_SIZE, SHMEM_SYNC_VALUE};
use crate::context::ContextHandle;
use crate::members::Members;
use crate::segment::{Place, Source};
use crate::team::{self, Team, TeamHandle};
use crate::transfer::{NONBLOCKING, Route};
use crate::watch::{Writer, wait};
use crate::world::World;

/// A flag for each round that a job of `int` PEs can need, and then the mailbox.
pub const FLAGS: usize = SHMEM_SYNC_SIZE as usize;
const MAILBOX: usize = FLAGS - 1;
const AT_REST: u64 = SHMEM_SYNC_VALUE as u64;

/// The deprecated way to name a collective's PEs, with flags that the program supplies.
#[derive(Clone, Copy)]
pub struct ActiveSet {
    start: c_int,
    log_stride: c_int,
    size: c_int,
    flags: *mut i64,
}

impl ActiveSet {
    /// The set with these `PE_start`, `logPE_stride`, `PE_size` and `pSync`.
    pub fn new(start: c_int, log_stride: c_int, size: c_int, flags: *mut i64) -> Self {
        Self { start, log_stride, size, flags }
    }

    fn group(self, call: Call) -> Group<'static> {
        let (Self { start, log_stride, size, .. }, world) = (self, call.world());
        let refuse = |problem: &str| -> ! {
            call.fail(format_args!(
                "PE_start {start}, logPE_stride {log_stride} and PE_size {size} {problem}"
            ))
        };
        let members = (0..31)
            .contains(&log_stride)
            .then(|| world.everyone.members.subset((start, 1 << log_stride, size)))
            .flatten()
            .unwrap_or_else(|| refuse(&format!("do not fit PEs 0 to {}", world.size - 1)));
        let me = members.index_of(world.me).unwrap_or_else(|| refuse("leave out the calling PE"));
        let flags = Flags::Lent(Place::of_words(call, "pSync", self.flags, FLAGS));
        Group { call, world, members, me, flags }
    }
}

/// The arguments that name a collective's PEs.
#[derive(Clone, Copy)]
pub enum Scope {
    Team(TeamHandle),
    ActiveSet(ActiveSet),
}

impl Scope {
    /// Runs a collective on these PEs, and returns its status.
    pub fn run(self, call: Call, collective: impl FnOnce(&Group)) -> c_int {
        let team;
        let group = match self {
            Self::Team(TeamHandle::WORLD) => Group::everyone(call),
            Self::Team(handle) => {
                let Some(found) = team::find(call, "team", handle) else { return FAILURE };
                team = found;
                Group::of_team(call, &team)
            }
            Self::ActiveSet(set) => set.group(call),
        };
        collective(&group);
        SUCCESS
    }
}

enum Flags<'a> {
    /// Each holds the number of the last meeting that its writer reached.
    Team(&'a Team),
    /// Each counts the signals not yet taken, so that it is at rest again after the call.
    Lent(Place),
}

/// The PEs of a collective call, as one of them sees it.
pub struct Group<'a> {
    pub call: Call,
    pub members: Members,
    /// This PE's number among them.
    pub me: usize,
    world: &'static World,
    flags: Flags<'a>,
}

impl<'a> Group<'a> {
    /// All the PEs.
    #[inline]
    pub fn everyone(call: Call) -> Self {
        Self::of_team(call, &call.world().everyone)
    }

    /// The members of `team`.
    #[inline]
    pub fn of_team(call: Call, team: &'a Team) -> Self {
        let flags = Flags::Team(team);
        Self { call, members: team.members, me: team.me, world: call.world(), flags }
    }

    /// The way to `member`.
    #[inline]
    pub fn route(&self, member: usize) -> Route {
        Route::to(self.call, self.members.pe(member))
    }

    /// Every member, from this one on, so that all do not turn to the same one at once.
    pub fn in_turn(&self) -> impl Iterator<Item = usize> {
        (self.me..self.members.size).chain(0..self.me)
    }

    #[inline]
    fn flag(&self, member: usize, number: usize) -> Place {
        match self.flags {
            Flags::Team(team) => team.flag(self.world, member, number),
            Flags::Lent(first) => first.plus(number * size_of::<u64>()),
        }
    }

    /// Completes this PE's operations on the default context, then waits for all the members.
    #[inline]
    pub fn barrier(&self) {
        ContextHandle::DEFAULT.settle(self.call);
        self.sync();
    }

    /// Waits for all the members. Each then sees what the others stored before.
    #[inline]
    pub fn sync(&self) {
        self.meet(Writer::Working);
    }

    /// As [`sync`](Self::sync), with `writer` saying what state the members may be in.
    #[inline]
    pub fn meet(&self, writer: impl Fn(usize) -> Writer) {
        let (signal, awaited) = match self.flags {
            Flags::Team(team) => {
                // One thread at a time uses a team, so this needs no locked instruction.
                let meeting = team.meetings.load(Relaxed) + 1;
                team.meetings.store(meeting, Relaxed);
                (Atomic::Swap(meeting), meeting)
            }
            Flags::Lent(_) => (Atomic::Add(1), AT_REST + 1),
        };
        let size = self.members.size;
        let wrapped = |member: usize| if member >= size { member - size } else { member };
        for round in 0..size.next_power_of_two().ilog2() as usize {
            let (to, from) =
                (wrapped(self.me + (1 << round)), wrapped(self.me + size - (1 << round)));
            self.route(to).update(self.flag(to, round), signal);
            let mine = self.flag(self.me, round);
            let address = mine.local().cast();
            // SAFETY: flags are symmetric and aligned.
            let seen = || unsafe { u64::load(address) };
            wait(self.call, writer(self.members.pe(from)), || seen() >= awaited);
            if let Flags::Lent(_) = self.flags
                && self.route(self.me).fetch(mine, Atomic::Add(u64::MAX)) > AT_REST + size as u64
            {
                self.call.fail("pSync was not filled with SHMEM_SYNC_VALUE before its first use");
            }
        }
    }

    /// Gives `word` to all the members, and returns what each gave.
    pub fn exchange(&self, word: u64) -> Vec<u64> {
        let post =
            |word| self.route(self.me).fetch(self.flag(self.me, MAILBOX), Atomic::Swap(word));
        post(word);
        self.sync();
        let mut words = vec![0u64; self.members.size];
        let first = words.as_mut_ptr();
        for member in self.in_turn() {
            let mailbox = Source::Variable(self.flag(member, MAILBOX));
            // SAFETY: there is a word for each member, and the barrier ends the loan.
            unsafe {
                let into = first.add(member).cast();
                self.route(member).get(mailbox, into, size_of::<u64>(), NONBLOCKING);
            }
        }
        self.barrier();
        post(AT_REST);
        words
    }
}
