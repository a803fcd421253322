//! Endpoints: their bindings, options and life.
//!
//! Its tables of transfers refuse every call until it is enabled, so transfers need no check.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::DerefMut;
use std::sync::{Arc, Mutex};

use halyard::raw::Shared;

use crate::abi::*;
use crate::address_vector::AddressVector;
use crate::boundary::*;
use crate::counter::Counter;
use crate::domain::Domain;
use crate::members::{Member, Members};
use crate::memory::Registry;
use crate::messages::{RECEIVE_DEFAULTS, TRANSMIT_DEFAULTS};
use crate::queue::Queue;
use crate::state::{Core, State};
use crate::{atomic, rma, tagged, untagged};

#[repr(C)]
pub struct Endpoint {
    head: fid_ep,
    pub core: Core,
    registry: Arc<Mutex<Registry>>,
    /// What the registry knows it by.
    number: usize,
    has_addresses: Cell<bool>,
    enabled: Cell<bool>,
}

pub extern "C" fn open(
    domain: &Domain,
    info: &fi_info,
    out: Out<Box<Endpoint>>,
    context: Context,
) -> c_int {
    const BASE: fi_ops =
        fi_ops { bind: bind as _, control: control as _, ..closable::<Endpoint>() };
    const CALLS: fi_ops_ep = fi_ops_ep {
        cancel: cancel as _,
        getopt: get_option as _,
        setopt: set_option as _,
        ..fi_ops_ep::refusing::<FI_ENOSYS>()
    };
    const CONNECTION: fi_ops_cm =
        fi_ops_cm { getname: name as _, ..fi_ops_cm::refusing::<FI_ENOSYS>() };
    status(|| {
        let transmit = info.tx_attr.map_or(0, |attributes| attributes.op_flags);
        let receive = info.rx_attr.map_or(0, |attributes| attributes.op_flags);
        allow(transmit, TRANSMIT_DEFAULTS).and(allow(receive, RECEIVE_DEFAULTS))?;
        let mut engine = halyard::Endpoint::builder().open_engine()?;
        engine.describe_tags_with(crate::messages::describe_tag);
        let mut state = State::new(engine);
        (state.transmit.defaults, state.receive.defaults) = (transmit, receive);
        state.directed = info.caps & FI_DIRECTED_RECV != 0;
        let number = locked(&domain.registry).join(state.engine.domain())?;
        let core = Arc::new(match domain.serialized {
            // SAFETY: the program serializes all calls on the domain's objects.
            true => unsafe { Shared::serialized(state) },
            false => Shared::concurrent(state),
        });
        let head = fid_ep {
            fid: fid { fclass: FI_CLASS_EP, context, ops: &BASE },
            ops: &CALLS,
            cm: &CONNECTION,
            msg: Cell::new(&const { fi_ops_msg::refusing::<FI_EOPBADSTATE>() }),
            rma: Cell::new(&const { fi_ops_rma::refusing::<FI_EOPBADSTATE>() }),
            tagged: Cell::new(&const { fi_ops_tagged::refusing::<FI_EOPBADSTATE>() }),
            atomic: Cell::new(&atomic::QUERIES),
            collective: &const { fi_ops_collective::refusing::<FI_ENOSYS>() },
        };
        let (registry, (has_addresses, enabled)) = (domain.registry.clone(), Default::default());
        hand_over(Endpoint { head, core, registry, number, has_addresses, enabled }, out)
    })
}

impl Endpoint {
    /// Locks the state, to start or cancel an operation.
    #[inline(always)]
    pub fn enter(&self) -> impl DerefMut<Target = State> {
        let mut state = self.core.lock();
        state.ring_bells();
        state
    }

    fn enable(&self) -> Result {
        require(self.has_addresses.get(), FI_ENOAV)?;
        let state = self.core.lock();
        let bound = state.transmit.is_bound() || state.receive.is_bound() || state.counted != 0;
        require(bound, FI_ENOCQ)?;
        self.head.msg.set(&untagged::CALLS);
        self.head.rma.set(&rma::CALLS);
        self.head.tagged.set(&tagged::CALLS);
        self.head.atomic.set(&atomic::CALLS);
        self.enabled.set(true);
        Ok(())
    }

    /// Where this endpoint's entries wait, if it is one of `members`.
    fn place_in(&self, members: &Members) -> Option<usize> {
        members.find(|member| Arc::ptr_eq(&member.core, &self.core).then_some(member.queue))
    }

    fn bind_queue(&self, queue: &Queue, flags: u64) -> Result {
        allow(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        let state = self.core.lock();
        let bound = [(FI_SEND, state.transmit.is_bound()), (FI_RECV, state.receive.is_bound())];
        drop(state);
        let taken = bound.iter().any(|&(side, bound)| bound && flags & side != 0);
        require(flags & (FI_SEND | FI_RECV) != 0 && !taken, FI_EINVAL)?;
        let place = self.place_in(&queue.members);
        let index = place.unwrap_or(bound.iter().filter(|(_, bound)| *bound).count());
        if place.is_none() {
            queue.join(Member { core: self.core.clone(), queue: index })?;
        }
        let state = &mut *self.core.lock();
        for (flag, side) in [(FI_SEND, &mut state.transmit), (FI_RECV, &mut state.receive)] {
            if flags & flag != 0 {
                side.queue = index;
                side.forced = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
            }
        }
        Ok(())
    }

    fn bind_counter(&self, counter: &Counter, flags: u64) -> Result {
        allow(flags, FI_SEND | FI_RECV | FI_READ | FI_WRITE)?;
        if self.place_in(&counter.members).is_none() {
            counter.members.join(Member { core: self.core.clone(), queue: 0 });
        }
        self.core.lock().bind_counter(counter.counts.clone(), flags);
        Ok(())
    }

    fn bind_addresses(&self, addresses: &AddressVector) -> Result {
        require(!self.has_addresses.replace(true), FI_EINVAL)?;
        addresses.join(&self.core)
    }

    /// Gets or sets the default flags of the side that `flags` names.
    fn default_flags(&self, flags: &mut u64, set: bool) -> Result {
        let mut state = self.core.lock();
        let (side, allowed) = match *flags & (FI_SEND | FI_RECV) {
            FI_SEND => (&mut state.transmit, TRANSMIT_DEFAULTS),
            FI_RECV => (&mut state.receive, RECEIVE_DEFAULTS),
            _ => return Err(Errno(FI_EINVAL)),
        };
        if set {
            allow(*flags, allowed | FI_SEND | FI_RECV)?;
            side.defaults = *flags & allowed;
        } else {
            *flags = side.defaults;
        }
        Ok(())
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.core.lock().close();
        locked(&self.registry).leave(self.number);
    }
}

unsafe extern "C" fn bind(endpoint: &Endpoint, object: *const fid, flags: u64) -> c_int {
    // SAFETY: the object is open, and its class tells its type.
    status(|| unsafe {
        require(!endpoint.enabled.get(), FI_EOPBADSTATE)?;
        match (*object).fclass {
            FI_CLASS_AV => endpoint.bind_addresses(&*object.cast()),
            FI_CLASS_EQ => Ok(()),
            FI_CLASS_CQ => endpoint.bind_queue(&*object.cast(), flags),
            FI_CLASS_CNTR => endpoint.bind_counter(&*object.cast(), flags),
            _ => Err(Errno(FI_EINVAL)),
        }
    })
}

unsafe extern "C" fn control(endpoint: &Endpoint, command: c_int, argument: *mut u64) -> c_int {
    status(|| match command {
        FI_ENABLE => endpoint.enable(),
        FI_GETOPSFLAG | FI_SETOPSFLAG => {
            // SAFETY: the argument of these commands is a word of flags.
            endpoint.default_flags(unsafe { &mut *argument }, command == FI_SETOPSFLAG)
        }
        _ => Err(Errno(FI_ENOSYS)),
    })
}

unsafe extern "C" fn name(endpoint: &Endpoint, into: *mut u8, room: &mut usize) -> c_int {
    // SAFETY: the buffer has that room.
    status(|| unsafe { copy_out(&endpoint.core.lock().engine.address().to_bytes(), into, room) })
}

extern "C" fn cancel(endpoint: &Endpoint, context: Context) -> isize {
    status(|| endpoint.enter().cancel(context))
}

fn is_the_option(level: c_int, name: c_int) -> Result {
    require((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV), FI_ENOPROTOOPT)
}

unsafe extern "C" fn get_option(
    endpoint: &Endpoint,
    level: c_int,
    name: c_int,
    into: *mut u8,
    room: &mut usize,
) -> c_int {
    status(|| {
        is_the_option(level, name)?;
        let minimum = endpoint.core.lock().multi_receive.minimum;
        // SAFETY: the buffer has that room.
        unsafe { copy_out(&minimum.to_ne_bytes(), into, room) }
    })
}

unsafe extern "C" fn set_option(
    endpoint: &Endpoint,
    level: c_int,
    name: c_int,
    value: *const usize,
    length: usize,
) -> c_int {
    status(|| {
        is_the_option(level, name)?;
        require(length == size_of::<usize>(), FI_EINVAL)?;
        // SAFETY: the value has that length.
        endpoint.core.lock().multi_receive.minimum = unsafe { value.read_unaligned() };
        Ok(())
    })
}
