//! Questions about the adapter. Halyard answers as one unit with one port, whatever its backends.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use halyard::raw::Engine;

use crate::abi::{Out, array, given};
use crate::error::{Code, call};
use crate::library::started;
use crate::remote::{Remote, THIS};

/// Only open files limit a machine's endpoints, but libfabric sizes its tables by this.
const CONTEXTS: u32 = 256;
/// `PSM2_INFO_QUERY_FEATURE_CUDA`.
const TAKES_CUDA_BUFFERS: u32 = 1;

/// `psm2_info_query_t`, each with the number of its arguments.
const QUERIES: [(Query, usize); 13] = [
    (Query::Units, 0),
    (Query::Ports, 0),
    (Query::UnitIsUp, 1),
    (Query::PortIsUp, 2),
    (Query::Contexts, 1),
    (Query::Contexts, 1),
    (Query::Transport, 2),
    (Query::Threshold, 3),
    (Query::Device, 3),
    (Query::Mtu, 2),
    (Query::Speed, 2),
    (Query::Network, 1),
    (Query::Features, 0),
];

#[derive(Clone, Copy)]
enum Query {
    Units,
    Ports,
    UnitIsUp,
    PortIsUp,
    Contexts,
    Transport,
    Threshold,
    Device,
    Mtu,
    Speed,
    Network,
    Features,
}

/// `psm2_info_query_arg_t`.
#[derive(Clone, Copy)]
#[repr(C)]
union Argument<'a> {
    number: u32,
    length: usize,
    remote: Option<&'a Remote>,
}

/// # Safety
/// There is room for `length` bytes.
unsafe fn write_text(text: &str, answer: NonNull<c_void>, length: usize) -> Code {
    let text = [text.as_bytes(), &[0]].concat();
    if text.len() > length {
        return Code::INTERNAL;
    }
    // SAFETY: the caller's promise.
    unsafe { answer.cast::<u8>().as_ptr().copy_from_nonoverlapping(text.as_ptr(), text.len()) };
    Code::OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn psm2_info_query(
    query: u32,
    answer: Option<NonNull<c_void>>,
    count: usize,
    arguments: *const Argument<'_>,
) -> Code {
    let Some(&(query, expected)) = QUERIES.get(query as usize) else { return Code::BAD_QUERY };
    if count != expected {
        return Code::PARAMETER;
    }
    // SAFETY: the header's contract, which gives the type of each query's arguments and answer.
    call(None, || unsafe {
        let (answer, arguments) =
            (given(answer, "out")?, array(arguments, count as c_int, "args")?);
        let remote = || given(arguments[1].remote, "epaddr");
        let number = match query {
            Query::Units | Query::Ports => 1,
            Query::UnitIsUp => u32::from(arguments[0].number == 0),
            Query::PortIsUp => u32::from((arguments[0].number, arguments[1].number) == (0, 1)),
            Query::Contexts => CONTEXTS,
            Query::Transport => match remote()? {
                Remote { peer: THIS, .. } => 1 << 2,
                Remote { local: true, .. } => 1 << 1,
                _ => 1 << 0,
            },
            // A backend has just one.
            Query::Threshold => {
                let mut state = remote()?.endpoint().shared.lock();
                state.engine.eager_limit(remote()?.peer).unwrap_or(0) as u32
            }
            Query::Device => {
                let mut state = remote()?.endpoint().shared.lock();
                let backend = state.engine.backend_of(remote()?.peer).unwrap_or("none");
                return Ok(write_text(backend, answer, arguments[2].length));
            }
            Query::Mtu => Engine::MAX_INJECT as u32,
            // Not known.
            Query::Speed => 0,
            Query::Network => return Ok(write_text("Halyard", answer, arguments[0].length)),
            Query::Features => TAKES_CUDA_BUFFERS,
        };
        answer.cast().write_unaligned(number);
        Ok(Code::OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn psm2_ep_num_devunits(units: Out<'_, u32>) -> Code {
    call(None, || {
        started()?;
        given(units, "num_units")?.write(1);
        Ok(Code::OK)
    })
}
