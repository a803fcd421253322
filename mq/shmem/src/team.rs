//! Teams, and the symmetric flags through which their members meet.
//!
//! Each member keeps a team's flags in a slot of its own choice, and the others learn which when
//! the team is made. A team's handle is that slot's number.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use halyard_hal::cpu::LINE;

use crate::call::{Call, FAILURE, SUCCESS};
use crate::constants::SHMEM_TEAM_NUM_CONTEXTS;
use crate::context;
use crate::group::{FLAGS, Group};
use crate::members::Members;
use crate::segment::Place;
use crate::world::{World, locked};

/// The first slot, with `SHMEM_TEAM_INVALID`'s number, serves the job's last meeting.
const SLOTS: usize = 1024 + 3;
/// Each flag has a cache line to itself, since each has another writer.
const SLOT_BYTES: usize = FLAGS * LINE;
/// The size of the segment that holds the slots, and then the [`finished_flag`].
pub const SEGMENT_BYTES: usize = SLOTS * SLOT_BYTES + LINE;

/// `shmem_team_t`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct TeamHandle(pub usize);

impl TeamHandle {
    /// `SHMEM_TEAM_INVALID`.
    pub const INVALID: Self = Self(0);
    /// `SHMEM_TEAM_WORLD`.
    pub const WORLD: Self = Self(1);
    /// `SHMEM_TEAM_SHARED`.
    pub const SHARED: Self = Self(2);
}

/// `shmem_team_config_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TeamConfig {
    contexts: c_int,
}

/// The arguments that ask for a team: a configuration, its mask, and the place for the handle.
type Request = (*const TeamConfig, i64, *mut TeamHandle);

/// A team that this PE is in.
pub struct Team {
    pub members: Members,
    /// This PE's number in it.
    pub me: usize,
    /// How many times its members have met.
    pub meetings: AtomicU64,
    slots: Box<[u16]>,
    config: TeamConfig,
}

impl Team {
    /// A team whose members all use the slot `handle`.
    pub fn predefined(handle: TeamHandle, members: Members, pe: usize) -> Self {
        let slots = vec![handle.0 as u16; members.size].into();
        Self::new(members, pe, slots, TeamConfig::default())
    }

    fn new(members: Members, pe: usize, slots: Box<[u16]>, config: TeamConfig) -> Self {
        let me = members.index_of(pe).expect("a PE keeps only the teams that it is in");
        Self { members, me, meetings: AtomicU64::new(0), slots, config }
    }

    /// Where `member` keeps the flag `number`.
    #[inline]
    pub fn flag(&self, world: &'static World, member: usize, number: usize) -> Place {
        slot_start(world, self.slots[member].into()).plus(number * LINE)
    }
}

#[inline]
fn slot_start(world: &'static World, slot: usize) -> Place {
    Place { segment: &world.flags, offset: slot * SLOT_BYTES }
}

/// The word that a PE sets when it has entered `shmem_finalize` and completed its operations.
pub fn finished_flag(world: &'static World) -> Place {
    slot_start(world, SLOTS)
}

enum Slot {
    Free,
    Reserved,
    Taken(Arc<Team>),
}

static TEAMS: Mutex<Vec<Slot>> = Mutex::new(Vec::new());

/// Makes the predefined teams known.
pub fn open(everyone: Arc<Team>, shared: Team) {
    *locked(&TEAMS) = vec![Slot::Reserved, Slot::Taken(everyone), Slot::Taken(Arc::new(shared))];
}

/// The team that the argument `name` stands for, or `None` for `SHMEM_TEAM_INVALID`.
pub fn find(call: Call, name: &str, handle: TeamHandle) -> Option<Arc<Team>> {
    call.world();
    match locked(&TEAMS).get(handle.0) {
        _ if handle == TeamHandle::INVALID => None,
        Some(Slot::Taken(team)) => Some(team.clone()),
        _ => call.fail(format_args!("{name} is {:#x}, not a team that exists", handle.0)),
    }
}

/// Takes a slot and clears its flags. No signal of its last team is late: each was awaited.
fn reserve(world: &'static World) -> Option<usize> {
    let mut teams = locked(&TEAMS);
    if !teams.iter().any(|slot| matches!(slot, Slot::Free)) && teams.len() < SLOTS {
        teams.push(Slot::Free);
    }
    let slot = teams.iter().position(|slot| matches!(slot, Slot::Free))?;
    teams[slot] = Slot::Reserved;
    // SAFETY: the slot is in the segment, and no other PE knows of it yet.
    unsafe { slot_start(world, slot).local().write_bytes(0, SLOT_BYTES) };
    Some(slot)
}

/// Makes a team of `members`, whom different PEs of `parent` may choose differently. It fails at
/// every PE or at none.
unsafe fn split(
    call: Call,
    parent: &Team,
    members: Members,
    (config, mask, out): Request,
) -> c_int {
    const NO_SLOT: u64 = u64::MAX;
    let world = call.world();
    let mut chosen = TeamConfig::default();
    if mask & i64::from(SHMEM_TEAM_NUM_CONTEXTS) != 0 {
        call.require("config", config);
        // SAFETY: the program's promise.
        chosen = unsafe { *config };
    }
    let mine = members.index_of(world.me).map(|_| reserve(world));
    let word = mine.map_or(0, |slot| slot.map_or(NO_SLOT, |slot| slot as u64));
    let slots = Group::of_team(call, parent).exchange(word);
    let succeeded = !slots.contains(&NO_SLOT);
    if let Some(slot) = mine.flatten() {
        let indices = members.iter().filter_map(|pe| parent.members.index_of(pe));
        let team =
            Team::new(members, world.me, indices.map(|at| slots[at] as u16).collect(), chosen);
        locked(&TEAMS)[slot] = if succeeded { Slot::Taken(Arc::new(team)) } else { Slot::Free };
        // SAFETY: the program's promise; the callers have refused null.
        unsafe { *out = if succeeded { TeamHandle(slot) } else { TeamHandle::INVALID } };
    }
    if succeeded { SUCCESS } else { FAILURE }
}

/// `shmem_team_split_strided`.
pub unsafe fn split_strided(
    call: Call,
    parent: TeamHandle,
    triplet: (c_int, c_int, c_int),
    request: Request,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        call.store("new_team", request.2, TeamHandle::INVALID);
        let Some(parent) = find(call, "parent_team", parent) else { return FAILURE };
        parent.members.subset(triplet).map_or(FAILURE, |pes| split(call, &parent, pes, request))
    }
}

/// `shmem_team_split_2d`.
pub unsafe fn split_2d(
    call: Call,
    parent: TeamHandle,
    width: c_int,
    row: Request,
    column: Request,
) -> c_int {
    // SAFETY: the program's promise.
    unsafe {
        call.store("xaxis_team", row.2, TeamHandle::INVALID);
        call.store("yaxis_team", column.2, TeamHandle::INVALID);
        let Some(team) = find(call, "parent_team", parent).filter(|_| width > 0) else {
            return FAILURE;
        };
        let (me, size) = (team.me as c_int, team.members.size as c_int);
        let width = width.min(size);
        let x = me % width;
        if split_strided(call, parent, (me - x, 1, width.min(size - (me - x))), row) != SUCCESS {
            return FAILURE;
        }
        let status = split_strided(call, parent, (x, width, (size - x - 1) / width + 1), column);
        if status != SUCCESS {
            destroy(call, row.2.replace(TeamHandle::INVALID));
        }
        status
    }
}

/// `shmem_team_destroy`.
pub fn destroy(call: Call, handle: TeamHandle) {
    if matches!(handle, TeamHandle::WORLD | TeamHandle::SHARED) {
        call.fail("team is predefined, and cannot be destroyed");
    }
    if find(call, "team", handle).is_some() {
        context::close_all(call, Some(handle));
        locked(&TEAMS)[handle.0] = Slot::Free;
    }
}

/// `shmem_team_my_pe`.
pub fn my_pe(call: Call, handle: TeamHandle) -> c_int {
    find(call, "team", handle).map_or(FAILURE, |team| team.me as c_int)
}

/// `shmem_team_n_pes`.
pub fn n_pes(call: Call, handle: TeamHandle) -> c_int {
    find(call, "team", handle).map_or(FAILURE, |team| team.members.size as c_int)
}

/// `shmem_team_get_config`.
pub unsafe fn get_config(call: Call, handle: TeamHandle, mask: i64, out: *mut TeamConfig) -> c_int {
    let Some(team) = find(call, "team", handle) else { return FAILURE };
    if mask & i64::from(SHMEM_TEAM_NUM_CONTEXTS) != 0 {
        // SAFETY: the program's promise.
        unsafe { call.store("config", out, team.config) };
    }
    SUCCESS
}

/// `shmem_team_translate_pe`.
pub fn translate_pe(call: Call, from: TeamHandle, index: c_int, to: TeamHandle) -> c_int {
    let translated = || {
        let (from, to) = (find(call, "src_team", from)?, find(call, "dest_team", to)?);
        let index = usize::try_from(index).ok().filter(|&index| index < from.members.size)?;
        to.members.index_of(from.members.pe(index))
    };
    translated().map_or(FAILURE, |index| index as c_int)
}
