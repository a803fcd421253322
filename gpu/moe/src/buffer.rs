//! A rank's buffer, and the kernels that each of its calls launches.
//!
//! Rounds are counted on the GPU, so a graph can be replayed. The host only chooses banks, and takes
//! the first that is not in flight, so ranks agree however they mix graphs with plain calls.

use std::ffi::c_void;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use halyard::{Error, ErrorKind, Result};
use halyard_device::{Communicator, Placement, Route};

use crate::arguments::address;
use crate::fault::Record;
use crate::kernels::{Kernel, Processor};
use crate::layout::{BANKS, Call, MAX_RANKS, Operation, RECEIVE, Regions, SEND, STATE_BYTES};
use crate::{Combine, Dispatch, Fault, Shape, Stream, invalid};

/// Between the first rounds of two resets. It is even, and not zero in the low word that stamps keep.
const ROUNDS_PER_RESET: u64 = (1 << 44) + (1 << 20);

/// A call whose send half has been launched. [`Buffer::receive`] launches the other.
#[derive(Debug)]
#[must_use]
pub struct Pending(pub(crate) u64);

/// One rank's side of dispatch and combine.
///
/// All ranks make the same calls in the same order. A rank's calls run one after another on its GPU:
/// use one stream, or order the streams with events. Two dispatches and two combines may be in flight.
///
/// While there is a [`Fault`], calls that would send return it and do nothing.
pub struct Buffer {
    /// First, since closing it waits for the kernels that write the record.
    communicator: Communicator,
    record: Record,
    processor: Processor,
    /// What every kernel is given.
    blank: Call,
    regions: Option<Regions>,
    /// By operation and bank.
    in_flight: [[Option<(u64, Call)>; BANKS]; 2],
    /// The bank whose outputs the caller has been given, for the next combine.
    lent: Option<usize>,
    resets: u64,
}

impl Buffer {
    /// Collective. `communicator` is from [`builder`](crate::builder), and `bytes` is at least
    /// [`Shape::buffer_bytes`]. The first call's shape settles how the bytes are divided.
    pub fn new(communicator: Communicator, bytes: usize) -> Result<Self> {
        if communicator.ranks() > MAX_RANKS || bytes < STATE_BYTES {
            return Err(invalid(format_args!(
                "a buffer has up to {MAX_RANKS} ranks and the bytes that its shape needs, not {} \
                 and {bytes}",
                communicator.ranks()
            )));
        }
        let processor = Processor::open(&communicator)?;
        let record = Record::new(processor)?;
        let window = communicator.allocate(bytes, Placement::Gpu)?;
        let blank = Call::new(communicator.handle(), window, record.address());
        let (regions, in_flight, lent) = Default::default();
        let mut buffer =
            Self { communicator, record, processor, blank, regions, in_flight, lent, resets: 0 };
        buffer.begin().map(|()| buffer)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.communicator.ranks()
    }

    /// The ordinal of this rank's GPU, if it has one.
    pub fn gpu(&self) -> Option<usize> {
        self.communicator.gpu()
    }

    /// How this rank reaches `rank`, if there is one.
    pub fn route(&self, rank: usize) -> Option<Route> {
        self.communicator.route(rank)
    }

    /// Sends each token to its experts, and receives this rank's.
    ///
    /// # Safety
    /// Each pointer is as its field says, in the memory of this rank's GPU, and the stream is that
    /// GPU's. They stay so, and nothing else writes there, until the stream has passed the call.
    pub unsafe fn dispatch(&mut self, dispatch: &Dispatch, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_tokens(dispatch, SEND | RECEIVE, stream) }.map(drop)
    }

    /// The send half alone.
    ///
    /// # Safety
    /// As for [`Buffer::dispatch`]. All but `input` and `ids` last until the receive half is over.
    pub unsafe fn start_dispatch(
        &mut self,
        dispatch: &Dispatch,
        stream: Stream,
    ) -> Result<Pending> {
        // SAFETY: the caller's promise.
        unsafe { self.send_tokens(dispatch, SEND, stream) }.map(|call| self.hold(call))
    }

    /// Where the experts may write their outputs for the next combine, which spares it a copy. What
    /// follows on `stream` may write there, until that combine. It counts as a collective call.
    ///
    /// # Safety
    /// The stream is the GPU's.
    pub unsafe fn outputs(&mut self, shape: Shape, stream: Stream) -> Result<*mut c_void> {
        let call = self.place(Operation::Combine, shape, Ok)?;
        if self.lent.is_none() {
            // SAFETY: the caller's promise.
            unsafe { self.processor.launch(Kernel::Claim, &call, stream) }?;
            self.lent = Some(call.bank as usize);
        }
        Ok(call.outputs_address() as *mut c_void)
    }

    /// Returns the experts' outputs to their tokens' ranks, and sums this rank's.
    ///
    /// # Safety
    /// As for [`Buffer::dispatch`].
    pub unsafe fn combine(&mut self, combine: &Combine, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.send_outputs(combine, SEND | RECEIVE, stream) }.map(drop)
    }

    /// The send half alone.
    ///
    /// # Safety
    /// As for [`Buffer::dispatch`]. All but `input` and `routing` last until the receive half is over.
    pub unsafe fn start_combine(&mut self, combine: &Combine, stream: Stream) -> Result<Pending> {
        // SAFETY: the caller's promise.
        unsafe { self.send_outputs(combine, SEND, stream) }.map(|call| self.hold(call))
    }

    /// Launches the receive half. If there is a fault already, it does so and then returns that.
    ///
    /// # Safety
    /// The stream is the GPU's.
    pub unsafe fn receive(&mut self, Pending(serial): Pending, stream: Stream) -> Result<()> {
        let mut banks = self.in_flight.iter_mut().flatten();
        let held = banks.find_map(|bank| bank.take_if(|(held, _)| *held == serial));
        let (_, call) = held.ok_or_else(|| invalid("this call is not in flight on this buffer"))?;
        let earlier = self.check();
        // SAFETY: the caller's promise, and that of the send half.
        unsafe { self.exchange(&Call { halves: RECEIVE, ..call }, stream) }.and(earlier)
    }

    /// From this point of the stream on, a masked rank is neither sent to nor waited for, and adds
    /// nothing. `None` stands for all ranks. Masking the rank that a fault names clears the fault.
    ///
    /// # Safety
    /// The stream is the GPU's.
    pub unsafe fn mask(&mut self, rank: Option<usize>, masked: bool, stream: Stream) -> Result<()> {
        let (first, end) = rank.map_or((0, self.ranks()), |rank| (rank, rank.saturating_add(1)));
        if end > self.ranks() {
            return Err(invalid(format_args!("there is no rank {first} of {}", self.ranks())));
        }
        if masked && rank.is_some() && self.fault().is_some_and(|fault| fault.rank() == rank) {
            self.clear_fault();
        }
        let call = Call { argument: (end << 32 | first) as u64, ..self.blank };
        let kernel = if masked { Kernel::Mask } else { Kernel::Unmask };
        // SAFETY: the caller's promise.
        unsafe { self.processor.launch(kernel, &call, stream) }
    }

    /// Writes 1 for each masked rank, and 0 for each other.
    ///
    /// # Safety
    /// The stream is the GPU's, and `masks` is its memory, with room for every rank.
    pub unsafe fn read_masks(&self, masks: *mut i32, stream: Stream) -> Result<()> {
        let call = Call { counts: address("masks", masks, 4, true)?, ..self.blank };
        // SAFETY: the caller's promise.
        unsafe { self.processor.launch(Kernel::ReadMasks, &call, stream) }
    }

    /// Replaces `HALYARD_DEVICE_TIMEOUT` at once, also for kernels that are running or in a graph.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        self.communicator.set_timeout(timeout)
    }

    /// What first went wrong in the kernels that have run so far. It does not wait for the GPU.
    pub fn fault(&self) -> Option<Fault> {
        self.record.read()
    }

    /// The same as an error.
    pub fn check(&self) -> Result<()> {
        let Some(fault) = self.fault() else { return Ok(()) };
        Err(match (fault.kind(), self.communicator.check()) {
            (ErrorKind::System, Err(why)) => Error::new(why.kind(), format!("{fault}: {why}")),
            (kind, _) => Error::new(kind, fault),
        })
    }

    /// Forgets the fault. Masks stay as they are.
    pub fn clear_fault(&mut self) {
        self.record.clear();
    }

    /// Collective, masked ranks included. Waits for the GPU, drops the calls in flight, the fault and
    /// the masks, and puts the ranks back in step. Graphs stay valid.
    pub fn reset(&mut self) -> Result<()> {
        self.processor.synchronize()?;
        self.communicator.barrier()?;
        self.communicator.recover()?;
        self.clear_fault();
        (self.in_flight, self.lent) = Default::default();
        self.begin()
    }

    /// Waits for the GPU, and closes the communicator. Dropping the buffer aborts its waits instead.
    pub fn close(self) -> Result<()> {
        // Closing aborts waits, which would cut short the calls that are still on a stream.
        let finished = self.processor.synchronize();
        self.communicator.close().and(finished)
    }

    fn begin(&mut self) -> Result<()> {
        self.resets += 1;
        let argument = self.resets.wrapping_mul(ROUNDS_PER_RESET);
        let call = Call { operation: Operation::Begin, argument, ..self.blank };
        // SAFETY: the call has no pointer of a caller's.
        unsafe { self.processor.launch(Kernel::Begin, &call, null_mut()) }?;
        self.processor.synchronize()?;
        // SAFETY: the window starts with that word of the kernels' state.
        self.processor.all_direct =
            unsafe { self.processor.read(call.window.local().cast()) }? == 0;
        self.check()
    }

    /// Says where a call happens, and has `fill` add the rest. A refused call changes nothing.
    fn place(
        &mut self,
        operation: Operation,
        shape: Shape,
        fill: impl FnOnce(Call) -> Result<Call>,
    ) -> Result<Call> {
        self.check()?;
        shape.check(self.ranks())?;
        let free = self.in_flight[operation as usize].iter().position(Option::is_none);
        let bank = self.lent.filter(|_| operation == Operation::Combine).or(free);
        let bank = bank.ok_or_else(|| {
            let message =
                format_args!("{BANKS} calls of this kind are in flight; receive one first");
            Error::new(ErrorKind::Limit, message)
        })?;
        let regions = Regions::divide(self.regions, self.blank.window.size(), shape, self.ranks())?;
        let call = fill(self.blank.placed(operation, bank, shape, self.ranks(), regions))?;
        self.regions = Some(regions);
        Ok(call)
    }

    fn hold(&mut self, call: Call) -> Pending {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let serial = SERIAL.fetch_add(1, Relaxed);
        self.in_flight[call.operation as usize][call.bank as usize] = Some((serial, call));
        Pending(serial)
    }

    unsafe fn send_tokens(&mut self, given: &Dispatch, halves: u32, on: Stream) -> Result<Call> {
        let call =
            Call { halves, ..self.place(Operation::Dispatch, given.shape, |it| given.fill(it))? };
        // SAFETY: the caller's promise.
        unsafe { self.exchange(&call, on) }.map(|()| call)
    }

    unsafe fn send_outputs(&mut self, given: &Combine, halves: u32, on: Stream) -> Result<Call> {
        let call =
            Call { halves, ..self.place(Operation::Combine, given.shape, |it| given.fill(it))? };
        self.lent = None;
        // SAFETY: the caller's promise.
        unsafe {
            if call.input != call.outputs_address() {
                self.processor.launch(Kernel::Claim, &call, on)?;
                if halves & RECEIVE != 0 && self.processor.all_direct {
                    return self.processor.launch(Kernel::Relay, &call, on).map(|()| call);
                }
                self.processor.launch(Kernel::Stage, &call, on)?;
            }
            self.exchange(&call, on).map(|()| call)
        }
    }

    /// Meets the other ranks, and in a receive half takes what they have.
    unsafe fn exchange(&self, call: &Call, stream: Stream) -> Result<()> {
        let (meet, take) = match call.operation {
            Operation::Dispatch if self.processor.all_direct => (Kernel::ExchangeTokens, None),
            Operation::Dispatch => (Kernel::ExchangeTokens, Some(Kernel::Gather)),
            _ => (Kernel::ExchangeOutputs, Some(Kernel::Reduce)),
        };
        let take = take.filter(|_| call.halves & RECEIVE != 0);
        // SAFETY: the caller's promise.
        let launch = |kernel| unsafe { self.processor.launch(kernel, call, stream) };
        launch(meet)?;
        take.map_or(Ok(()), launch)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Buffer");
        fields.field("communicator", &self.communicator).finish_non_exhaustive()
    }
}
