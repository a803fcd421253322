//! Active messages. One travels as its arguments and then its data.
//!
//! Invariant: an endpoint's handlers run one at a time, in order of arrival, with no lock held.
//! So the acknowledgements that completion functions wait for come back in order too.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::{mem, ptr, slice};

use halyard::{ActiveMessage, Deadline, Peer};

use crate::abi::{Out, array, given, room};
use crate::endpoint::{Endpoint, State};
use crate::error::{Code, Result, bad, call, failure};
use crate::library::call_on;
use crate::remote::Remote;

pub const MAX_HANDLERS: u32 = 256;
pub const MAX_ARGUMENTS: u32 = 16;
pub const MAX_BYTES: u32 = 64 << 10;

/// The engine's handler number has the program's in its low byte, then the number of arguments,
/// then these flags.
const WANTS_ACKNOWLEDGEMENT: u8 = 1;
const IS_ACKNOWLEDGEMENT: u8 = 2;

/// Polls between two looks for lost peers, while an acknowledgement is awaited.
const POLLS_PER_LOOK: u32 = 4096;

/// A token is the remote that sent the message.
type Plain = unsafe extern "C" fn(*const Remote, *mut u64, c_int, *mut u8, u32) -> c_int;
type WithContext =
    unsafe extern "C" fn(*const Remote, *mut u64, c_int, *mut u8, u32, *mut c_void) -> c_int;
type CompletionFunction = unsafe extern "C" fn(*mut c_void);

#[derive(Clone, Copy)]
enum Function {
    Plain(Plain),
    WithContext(WithContext, *mut c_void),
}

#[derive(Default)]
pub struct Handlers {
    /// By number. Until the first registration it is empty, and messages wait.
    functions: Vec<Option<Function>>,
    running: bool,
    /// For each peer, the completions that await it, oldest first. None of the queues is empty.
    awaited: HashMap<Peer, VecDeque<(CompletionFunction, *mut c_void)>>,
    polls: u32,
    outgoing: Vec<u8>,
}

impl State {
    #[inline(always)]
    pub fn handlers_are_due(&mut self) -> bool {
        (self.engine.peek_active().is_some() || !self.handlers.awaited.is_empty())
            && self.handlers_may_run()
    }

    #[inline(never)]
    fn handlers_may_run(&mut self) -> bool {
        self.handlers.polls = self.handlers.polls.wrapping_add(1);
        let due = self.can_handle_next() || self.handlers.polls.is_multiple_of(POLLS_PER_LOOK);
        due && !self.handlers.running
    }

    fn can_handle_next(&self) -> bool {
        let registered = !self.handlers.functions.is_empty();
        self.engine.peek_active().is_some_and(|message| registered || is_acknowledgement(message))
    }

    fn next_awaited(&mut self, peer: Peer) -> Option<(CompletionFunction, *mut c_void)> {
        let queue = self.handlers.awaited.get_mut(&peer)?;
        let next = queue.pop_front();
        if queue.is_empty() {
            self.handlers.awaited.remove(&peer);
        }
        next
    }

    fn register(&mut self, functions: &[Function]) -> Result<Vec<c_int>> {
        let table = &mut self.handlers.functions;
        table.resize(MAX_HANDLERS as usize, None);
        let free: Vec<_> = (0..table.len()).filter(|&at| table[at].is_none()).collect();
        if free.len() < functions.len() {
            let (wanted, left) = (functions.len(), free.len());
            let text = format!("{wanted} handlers are to be registered, with room for {left}");
            return Err(failure(Code::NO_RESOURCES, text));
        }
        let place = |(at, &function): (usize, _)| {
            table[at] = Some(function);
            at as c_int
        };
        Ok(free.into_iter().zip(functions).map(place).collect())
    }
}

fn is_acknowledgement(message: &ActiveMessage) -> bool {
    message.handler.to_le_bytes()[2] == IS_ACKNOWLEDGEMENT
}

impl Endpoint {
    /// Handles the messages that have arrived, but none that come meanwhile.
    #[inline(never)]
    pub fn run_handlers(&self) {
        let mut state = self.shared.lock();
        if mem::replace(&mut state.handlers.running, true) {
            return;
        }
        let count = state.engine.active_count();
        for _ in 0..count {
            let next = state.can_handle_next().then(|| state.engine.next_active());
            let Some(mut message) = next.flatten() else { break };
            let [number, arguments, flags, _] = message.handler.to_le_bytes();
            let source = message.source;
            if is_acknowledgement(&message) {
                let awaited = state.next_awaited(source);
                drop(state);
                // SAFETY: the program gave the two together.
                awaited.inspect(|&(function, context)| unsafe { function(context) });
            } else {
                let function = state.handlers.functions.get(usize::from(number)).copied().flatten();
                let remote = ptr::from_ref(state.remote(source));
                drop(state);
                if function.and_then(|it| it.run(remote, arguments, &mut message.payload)).is_none()
                {
                    halyard_config::warn_once!(
                        "PSM2: dropped an active message for handler {number}, which is not registered"
                    );
                }
            }
            state = self.shared.lock();
            if flags == WANTS_ACKNOWLEDGEMENT {
                // A sender that has gone needs none.
                let number = u32::from_le_bytes([0, 0, IS_ACKNOWLEDGEMENT, 0]);
                _ = state.engine.send_active(source, number, &[]);
            }
            state.engine.recycle(message);
        }
        state.handlers.running = false;
        drop(state);
        if count == 0 {
            self.complete_for_lost_peer();
        }
    }

    /// Raises the loss of a peer that owes acknowledgements, and stops the program's wait for them.
    fn complete_for_lost_peer(&self) {
        let mut state = self.shared.lock();
        let owing = |(peer, _): &(Peer, _)| state.handlers.awaited.contains_key(peer);
        let lost = state.engine.lost_peers().find(owing).map(|(peer, cause)| (peer, cause.clone()));
        let Some((peer, cause)) = lost.filter(|_| state.engine.active_count() == 0) else { return };
        let awaited = state.handlers.awaited.remove(&peer).unwrap_or_default();
        drop(state);
        let text =
            format_args!("{} active messages may not have been handled: {cause}", awaited.len());
        failure(Code::from(&cause), text).raise(Some(self));
        // SAFETY: the program gave the two together.
        awaited.into_iter().for_each(|(function, context)| unsafe { function(context) });
    }
}

impl Function {
    /// `None` if the payload cannot hold that many arguments.
    fn run(self, remote: *const Remote, count: u8, payload: &mut [u8]) -> Option<c_int> {
        let (words, data) = payload.split_at_mut_checked(usize::from(count) * size_of::<u64>())?;
        let mut arguments = [0; MAX_ARGUMENTS as usize];
        for (argument, word) in
            arguments.get_mut(..count.into())?.iter_mut().zip(words.as_chunks().0)
        {
            *argument = u64::from_ne_bytes(*word);
        }
        let (arguments, count) = (arguments.as_mut_ptr(), count.into());
        let (data, length) = (data.as_mut_ptr(), data.len() as u32);
        // SAFETY: the program registered it as a function of this type.
        Some(unsafe {
            match self {
                Self::Plain(function) => function(remote, arguments, count, data, length),
                Self::WithContext(function, context) => {
                    function(remote, arguments, count, data, length, context)
                }
            }
        })
    }
}

/// # Safety
/// There is room for a number for each function.
unsafe fn register(endpoint: &Endpoint, functions: &[Function], numbers: *mut c_int) -> Result {
    // SAFETY: the caller's promise.
    let places = unsafe { room(numbers, functions.len() as c_int, "handlers_idx") }?;
    for (place, number) in places.iter_mut().zip(endpoint.shared.lock().register(functions)?) {
        place.write(number);
    }
    Ok(Code::OK)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_am_register_handlers(
    handle: *const Endpoint,
    functions: *const Option<Plain>,
    count: c_int,
    numbers: *mut c_int,
) -> Code {
    // SAFETY: the header's contract.
    call_on(handle, |endpoint| unsafe {
        let functions = array(functions, count, "handlers")?.iter();
        let functions = functions.map(|&it| Ok(Function::Plain(given(it, "handlers[]")?)));
        register(endpoint, &functions.collect::<Result<Vec<_>>>()?, numbers)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_am_register_handlers_2(
    handle: *const Endpoint,
    functions: *const Option<WithContext>,
    count: c_int,
    contexts: *const *mut c_void,
    numbers: *mut c_int,
) -> Code {
    // SAFETY: the header's contract.
    call_on(handle, |endpoint| unsafe {
        let pairs =
            array(functions, count, "handlers")?.iter().zip(array(contexts, count, "hctx")?);
        let pair = |(&it, &context)| Ok(Function::WithContext(given(it, "handlers[]")?, context));
        register(endpoint, &pairs.map(pair).collect::<Result<Vec<_>>>()?, numbers)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_am_unregister_handlers(handle: *const Endpoint) {
    call_on(handle, |endpoint| {
        endpoint.shared.lock().handlers.functions.fill(None);
        Ok(Code::OK)
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_am_request_short(
    remote: Option<&Remote>,
    handler: u32,
    arguments: *const [u8; size_of::<u64>()],
    count: c_int,
    data: *const u8,
    length: usize,
    _flags: c_int,
    completion: Option<CompletionFunction>,
    context: *mut c_void,
) -> Code {
    call(remote.map(Remote::endpoint), || {
        let remote = given(remote, "epaddr")?;
        if handler >= MAX_HANDLERS || count as u32 > MAX_ARGUMENTS || length > MAX_BYTES as usize {
            return Err(bad(format_args!(
                "an active message for handler {handler} has {count} arguments and {length} bytes; \
                 the limits are {MAX_HANDLERS} handlers, {MAX_ARGUMENTS} and {MAX_BYTES}"
            )));
        }
        // SAFETY: the header's contract.
        let parts = unsafe {
            [array(arguments, count, "args")?.as_flattened(), array(data, length as c_int, "src")?]
        };
        let flags = if completion.is_some() { WANTS_ACKNOWLEDGEMENT } else { 0 };
        let number = u32::from_le_bytes([handler as u8, count as u8, flags, 0]);
        let (shared, peer) = (&remote.endpoint().shared, remote.peer);
        let mut state = shared.lock();
        let State { engine, handlers, .. } = &mut *state;
        handlers.outgoing.clear();
        parts.into_iter().for_each(|part| handlers.outgoing.extend_from_slice(part));
        engine.send_active(peer, number, &handlers.outgoing)?;
        if let Some(function) = completion {
            handlers.awaited.entry(peer).or_default().push_back((function, context));
        }
        // The program may make no further call, and must not outrun the receiver without bound.
        if engine.has_queued_active(peer) {
            drop(state);
            shared.wait(Deadline::NEVER, |it| (!it.engine.has_queued_active(peer)).then_some(()));
            shared.lock().collect();
        }
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_am_reply_short(
    token: Option<&Remote>,
    handler: u32,
    arguments: *const [u8; size_of::<u64>()],
    count: c_int,
    data: *const u8,
    length: usize,
    flags: c_int,
    done: Option<CompletionFunction>,
    context: *mut c_void,
) -> Code {
    // SAFETY: the two have one contract.
    unsafe {
        psm2_am_request_short(token, handler, arguments, count, data, length, flags, done, context)
    }
}

#[unsafe(no_mangle)]
extern "C" fn psm2_am_get_source(token: Option<&Remote>, source: Out<'_, *const Remote>) -> Code {
    call(None, || {
        given(source, "epaddr_out")?.write(given(token, "token")?);
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_am_get_parameters(
    _endpoint: *const Endpoint,
    parameters: Option<ptr::NonNull<u8>>,
    size: usize,
    filled: Out<'_, usize>,
) -> Code {
    call(None, || {
        let (parameters, filled) = (given(parameters, "parameters")?, given(filled, "sizeof_out")?);
        let values = [MAX_HANDLERS, MAX_ARGUMENTS, MAX_BYTES, MAX_BYTES].map(u32::to_ne_bytes);
        let length = *filled.write(size.min(size_of_val(&values)));
        // SAFETY: the header's contract.
        let parameters = unsafe {
            parameters.write_bytes(0, size);
            slice::from_raw_parts_mut(parameters.as_ptr(), length)
        };
        parameters.copy_from_slice(&values.as_flattened()[..length]);
        Ok(Code::OK)
    })
}
