//! The headers' structures, and the shapes of their pointer arguments.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use halyard::Tag;

use crate::error::{Code, Failure, Result, bad};
use crate::remote::Remote;

/// Where a function leaves a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// An argument that may not be null.
#[inline(always)]
pub fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(move || null(name))
}

#[cold]
pub fn null(name: &str) -> Box<Failure> {
    bad(format_args!("the argument `{name}` is null"))
}

/// # Safety
/// `first` is null, or points to `count` items that nobody changes meanwhile.
pub unsafe fn array<'a, T>(first: *const T, count: c_int, name: &str) -> Result<&'a [T]> {
    match usize::try_from(count) {
        Ok(0) => Ok(&[]),
        // SAFETY: the caller's promise.
        Ok(count) if !first.is_null() => Ok(unsafe { slice::from_raw_parts(first, count) }),
        _ => Err(bad(format_args!("the array `{name}` is null, or has a count of {count}"))),
    }
}

/// # Safety
/// `first` is null, or points to room for `count` items that nothing else refers to.
pub unsafe fn room<'a, T>(
    first: *mut T,
    count: c_int,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    let first = first.cast::<MaybeUninit<T>>();
    // SAFETY: the caller's promise.
    unsafe {
        Ok(match array(first, count, name)?.len() {
            0 => &mut [],
            count => slice::from_raw_parts_mut(first, count),
        })
    }
}

/// The part of a `psm2_mq_tag_t` that counts.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub struct Tag96 {
    pub low: u64,
    pub high: u32,
}

impl Tag96 {
    /// A tag of the 64-bit calls. As a selector, it leaves the upper bits free.
    #[inline(always)]
    pub fn narrow(low: u64) -> Self {
        Self { low, high: 0 }
    }
}

impl From<Tag96> for Tag {
    #[inline(always)]
    fn from(tag: Tag96) -> Self {
        Self::wide(tag.low, tag.high)
    }
}

/// A `psm2_mq_tag_t` inside another structure.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct HeldTag([u64; 2]);

impl From<Tag> for HeldTag {
    #[inline(always)]
    fn from(tag: Tag) -> Self {
        Self([tag.low(), tag.high().into()])
    }
}

impl From<HeldTag> for Tag {
    fn from(HeldTag([low, high]): HeldTag) -> Self {
        Self::wide(low, high as u32)
    }
}

/// `struct psm2_mq_req_user`. Programs cast a request to it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Record {
    pub remote: *const Remote,
    pub tag: HeldTag,
    pub selector: HeldTag,
    pub buffer: *const u8,
    pub capacity: u32,
    pub code: Code,
    pub received: u32,
    pub length: u32,
    pub context: *mut c_void,
}

/// A record, with the room that the header leaves to the program.
#[repr(C)]
pub struct UserRequest(pub Record, pub [u64; 4]);

const _: () = assert!(size_of::<UserRequest>() == 112);

impl Default for Record {
    fn default() -> Self {
        Self {
            remote: ptr::null(),
            tag: HeldTag::default(),
            selector: HeldTag::default(),
            buffer: ptr::null(),
            capacity: 0,
            code: Code::OK,
            received: 0,
            length: 0,
            context: ptr::null_mut(),
        }
    }
}

/// What both kinds of status end with.
#[repr(C)]
struct Ending {
    length: u32,
    received: u32,
    code: Code,
    context: *mut c_void,
}

/// `psm2_mq_status_t`.
#[repr(C)]
pub struct Status(u64, Ending);

/// `psm2_mq_status2_t`.
#[repr(C)]
pub struct Status2(*const Remote, HeldTag, Ending);

/// A kind of status.
pub trait FromRecord: Sized {
    fn from_record(record: &Record) -> Self;

    #[inline(always)]
    fn fill(status: &mut Out<'_, Self>, record: &Record) {
        if let Some(status) = status {
            status.write(Self::from_record(record));
        }
    }
}

impl FromRecord for Ending {
    #[inline(always)]
    fn from_record(&Record { length, received, code, context, .. }: &Record) -> Self {
        Self { length, received, code, context }
    }
}

impl FromRecord for Status {
    #[inline(always)]
    fn from_record(record: &Record) -> Self {
        Self(record.tag.0[0], Ending::from_record(record))
    }
}

impl FromRecord for Status2 {
    #[inline(always)]
    fn from_record(record: &Record) -> Self {
        Self(record.remote, record.tag, Ending::from_record(record))
    }
}

/// `struct psm2_mq_stats`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Counters {
    pub posted_bytes: u64,
    pub posted: u64,
    pub unexpected_bytes: u64,
    pub unexpected: u64,
    pub sent: u64,
    pub eager: u64,
    pub eager_bytes: u64,
    pub rendezvous: u64,
    pub rendezvous_bytes: u64,
    pub sent_locally: u64,
    pub received_locally: u64,
    pub buffers: u64,
    pub buffer_bytes: u64,
    reserved: [u64; 16],
}

/// `struct psm2_ep_open_opts`.
#[repr(C)]
pub struct OpenOptions {
    timeout: i64,
    unit: c_int,
    affinity: c_int,
    shared_megabytes: c_int,
    send_buffers: c_int,
    partition_key: u64,
    port: c_int,
    pub service_level: c_int,
    service_id: u64,
    path_resolution: c_int,
    send_descriptors: c_int,
    immediate_size: c_int,
}

impl OpenOptions {
    /// Those of the real library, since programs print them and compute with them.
    pub const DEFAULT: Self = Self {
        timeout: 30_000_000_000,
        unit: -1,
        affinity: 1,
        shared_megabytes: 0,
        send_buffers: 1024,
        partition_key: 0x8001,
        port: 0,
        service_level: 0,
        service_id: 0x1000_1175_0000_0000,
        path_resolution: 0,
        send_descriptors: 4096,
        immediate_size: 128,
    };
}
