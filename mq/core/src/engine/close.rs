//! Closing: what was accepted for sending is seen out, within a time limit.

use std::time::Duration;

use halyard_hal::{Envelope, Error, ErrorKind, MatchedQueue, Peer, Result};

use super::Engine;
use super::wire::Frame;
use crate::wait::{Deadline, Wait};

impl Engine {
    /// Whether every send is complete, and would arrive even if this process ended now.
    pub fn is_flushed(&mut self) -> bool {
        if self.state.sends.len() > 0 {
            return false;
        }
        self.state.flushing = self.unflushed_peer().is_some();
        !self.state.flushing
    }

    /// A peer for which frames of completed operations have yet to leave.
    fn unflushed_peer(&mut self) -> Option<Peer> {
        // Of our own frames, only a confirmation completes anything at the other end.
        let confirms = |frame: &Frame| matches!(frame, Frame::Done(_));
        let unflushed = self.state.links.iter().find(|&(peer, link)| {
            link.notices.iter().any(confirms)
                || link.route.is_some_and(|route| !self.backends.flushed(route.lane, peer))
        });
        unflushed.map(|(peer, _)| peer)
    }

    /// Waits up to `HALYARD_CLOSE_TIMEOUT` for pending sends, writes the statistics, and closes.
    /// Pending receives are dropped. The error tells of sends that did not get out.
    pub fn close(mut self) -> Result<()> {
        self.see_out()
    }

    /// Like [`Engine::close`], for an engine that others still hold. Every operation has its
    /// completion when this returns, and every peer counts as lost.
    pub fn shut_down(&mut self) -> Result<()> {
        let result = self.see_out();
        if self.process == std::process::id() {
            // A peer that was let in from now on would wait for an engine that receives nothing.
            self.state.service.stop();
            self.take_news();
            self.state.abandon_all_receives();
            for peer in self.state.links.iter().map(|(peer, _)| peer).collect::<Vec<_>>() {
                self.state.fail(peer, closed());
            }
            self.detach_failed();
            self.state.await_landings();
        }
        result
    }

    /// [`Engine::shut_down`], with `limit` in place of `HALYARD_CLOSE_TIMEOUT`.
    #[doc(hidden)]
    pub fn shut_down_within(&mut self, limit: Duration) -> Result<()> {
        self.settings.close_timeout = limit;
        self.shut_down()
    }

    fn see_out(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.state.closing, true) || self.process != std::process::id() {
            return Ok(());
        }
        // A sender waits to hear that we have read its GPU.
        self.state.await_landings();
        let result = match self.is_flushed() || self.linger() {
            true => self.state.failure_in_closing.take().map_or(Ok(()), Err),
            false => Err(self.unsent()),
        };
        if let Some(directory) = &self.settings.stats {
            self.statistics().record(directory);
        }
        // Before any buffer is freed, so that a peer which reads one knows not to trust it.
        for (peer, _) in self.state.links.iter() {
            self.state.service.hang_up(peer);
        }
        result
    }

    fn linger(&mut self) -> bool {
        // Two endpoints that close with offers to each other must not wait for each other.
        self.state.abandon_all_receives();
        let linked = self.state.links.iter().filter(|(_, link)| link.dialled);
        for peer in linked.map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.state.notify(peer, Frame::Goodbye);
        }
        let mut deadline = Deadline::from(self.settings.close_timeout);
        let mut wait = Wait::new(self.settings.spin_time, &mut deadline);
        loop {
            let busy = self.progress();
            if self.is_flushed() {
                return true;
            }
            if !wait.pause(busy, |until| {
                if self.arm() {
                    self.sleeper.sleep(until);
                }
            }) {
                return false;
            }
        }
    }

    fn unsent(&mut self) -> Error {
        let example = match self.state.sends.find_all(|_| true).first() {
            Some(&index) => {
                let Envelope { peer, tag, .. } = self.state.sends[index].envelope;
                format!(", such as tag {tag:?} to {}", self.state.service.describe(peer))
            }
            None => self.unflushed_peer().map_or(String::new(), |peer| {
                format!(", such as the last to {}", self.state.service.describe(peer))
            }),
        };
        let message = format_args!(
            "closed with messages that were not received within HALYARD_CLOSE_TIMEOUT ({:?}){example}",
            self.settings.close_timeout
        );
        Error::new(ErrorKind::TimedOut, message)
    }
}

/// Why no peer can be reached after closing.
pub fn closed() -> Error {
    Error::new(ErrorKind::PeerLost, "this endpoint has closed")
}

impl Drop for Engine {
    fn drop(&mut self) {
        if let Err(error) = self.see_out() {
            halyard_config::warn!("{error}");
        }
    }
}
