//! Buffers that take many untagged messages, end to end.
//!
//! The free part of the oldest buffer is posted as one ordinary receive, and posted anew after each
//! message. So buffers fill in order, and a poll that finds nothing costs no more for them.

use std::collections::VecDeque;

use halyard::raw::Span;

use crate::abi::*;
use crate::boundary::Result;
use crate::entries::{Entry, Failure};
use crate::messages::Label;
use crate::state::State;

pub struct Buffers {
    /// A buffer is released when fewer bytes than this are free.
    pub minimum: usize,
    waiting: VecDeque<Waiting>,
}

struct Waiting {
    free: Span,
    context: Context,
    flags: u64,
    cancelled: bool,
}

impl Default for Buffers {
    fn default() -> Self {
        Self { minimum: 64, waiting: VecDeque::new() }
    }
}

impl State {
    /// # Safety
    /// The span is writable until an entry with `FI_MULTI_RECV` releases it.
    pub unsafe fn post_multi_receive(
        &mut self,
        free: Span,
        context: Context,
        flags: u64,
    ) -> Result {
        let flags = flags | FI_MULTI_RECV;
        self.multi_receive.waiting.push_back(Waiting { free, context, flags, cancelled: false });
        if self.multi_receive.waiting.len() == 1 { self.post_oldest() } else { Ok(()) }
    }

    fn post_oldest(&mut self) -> Result {
        let Some(&Waiting { free, context, flags, .. }) = self.multi_receive.waiting.front() else {
            return Ok(());
        };
        // SAFETY: the buffer has not been released.
        unsafe { self.post(Label::UNTAGGED.selector(0), free.into(), context, flags) }
    }

    /// Accounts for the receive that `entry` ends, and has it say whether the buffer is released.
    pub fn advance_multi_receive(&mut self, entry: &mut Entry) {
        let Buffers { minimum, waiting } = &mut self.multi_receive;
        let oldest = &mut waiting[0];
        entry.buffer = oldest.free.address().addr();
        oldest.free = oldest.free.part(entry.length, usize::MAX);
        if oldest.cancelled || oldest.free.len() < (*minimum).max(1) {
            // Even under selective completion, the program must learn that it has the buffer back.
            entry.flags |= FI_COMPLETION;
            waiting.pop_front();
        } else {
            entry.flags &= !FI_MULTI_RECV;
        }
        // Only a receive that names its source can be refused.
        _ = self.post_oldest();
    }

    /// Cancels the buffer with this context. Says whether the engine may still have its receive.
    pub fn withdraw_multi_receive(&mut self, context: Context) -> bool {
        let waiting = &mut self.multi_receive.waiting;
        match waiting.iter().position(|buffer| buffer.context == context) {
            None => {}
            Some(0) => waiting[0].cancelled = true,
            Some(later) => {
                let entry = Entry::new(context, waiting[later].flags | FI_RECV);
                waiting.remove(later);
                self.fail(entry, Failure::new(FI_ECANCELED));
                return false;
            }
        }
        true
    }
}
