//! An endpoint: its engine, all that is kept under the same lock, and its progress.

use std::sync::Arc;
use std::time::Duration;

use halyard::raw::{Engine, MatchedQueue, Shared};
use halyard::{Deadline, ErrorKind, Settings};

use crate::abi::{Counters, given};
use crate::active::Handlers;
use crate::error::{Code, Handler, Result, call};
use crate::lock::BiasedLock;
use crate::remote::Remotes;
use crate::request::Requests;
use crate::ticker::Ticker;

pub type Uuid = [u8; 16];

/// What a `psm2_ep_t` and a `psm2_mq_t` point to.
pub struct Endpoint {
    pub shared: Shared<State, BiasedLock>,
    pub handler: Handler,
    pub id: u64,
    pub uuid: Uuid,
    ticker: Ticker,
}

pub struct State {
    pub engine: Engine,
    pub requests: Requests,
    pub remotes: Remotes,
    pub handlers: Handlers,
    pub counters: Counters,
}

// SAFETY: its pointers lead to what the endpoint owns, and to the program's, which are only kept.
unsafe impl Send for State {}

impl AsMut<Engine> for State {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl Endpoint {
    pub fn open(settings: &Settings, uuid: Uuid) -> Result<Arc<Self>> {
        let engine = Engine::open_in_job(settings, uuid)?;
        let endpoint = Arc::<Self>::new_cyclic(|this| {
            let id = engine.address().short();
            let state = State {
                engine,
                requests: Requests::new(this.as_ptr()),
                remotes: Remotes::new(this.as_ptr()),
                handlers: Handlers::default(),
                counters: Counters::default(),
            };
            let shared = Shared::with_lock(BiasedLock::new(settings.lock), state);
            Self { shared, handler: Handler::inherited(), id, uuid, ticker: Ticker::default() }
        });
        if settings.psm2_receive_thread {
            let ticked = endpoint.clone();
            endpoint.ticker.start(move || ticked.advance())?;
        }
        Ok(endpoint)
    }

    /// Says whether what was accepted for sending got out within `limit`, or else the settings'.
    pub fn close(&self, limit: Option<Duration>) -> bool {
        self.ticker.stop();
        let engine = &mut self.shared.lock().engine;
        let limit = limit.unwrap_or(engine.settings().close_timeout);
        let Err(error) = engine.shut_down_within(limit) else { return true };
        if !limit.is_zero() {
            halyard_config::warn!("{error}");
        }
        error.kind() != ErrorKind::TimedOut
    }

    /// Makes progress once, calls `look`, and then runs the handlers that are due.
    #[inline(always)]
    pub fn poll<R>(&self, look: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        let mut due = false;
        let found = self.shared.poll(
            #[inline(always)]
            |state| {
                state.collect();
                due = state.handlers_are_due();
                look(state)
            },
        );
        if due {
            self.run_handlers();
        }
        found
    }

    /// Makes progress and runs handlers until `look` finds something.
    #[inline(always)]
    pub fn wait<R>(&self, mut look: impl FnMut(&mut State) -> Option<R>) -> R {
        loop {
            let (mut due, mut found) = (false, None);
            self.shared.wait(
                Deadline::NEVER,
                #[inline(always)]
                |state| {
                    state.collect();
                    (due, found) = (state.handlers_are_due(), look(state));
                    (due || found.is_some()).then_some(())
                },
            );
            if due {
                self.run_handlers();
            }
            if let Some(found) = found {
                return found;
            }
        }
    }

    /// Makes progress, and says whether anything happened.
    fn advance(&self) -> bool {
        let busy = self.shared.lock().engine.progress();
        self.poll(|_| busy.then_some(())).is_some()
    }
}

#[unsafe(no_mangle)]
extern "C" fn psm2_poll(endpoint: Option<&Endpoint>) -> Code {
    call(endpoint, || {
        Ok(if given(endpoint, "ep")?.advance() { Code::OK } else { Code::NO_PROGRESS })
    })
}
