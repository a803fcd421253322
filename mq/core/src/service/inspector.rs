//! The thread that answers `halyard inspect` and writes stall reports. It starts on first need.
//!
//! It puts its question where the engine looks for news, so an engine that makes no calls gives no
//! answer, and that is reported too.

use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use halyard_config::{Settings, log, warn_once};
use halyard_hal::Descriptor;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{MsgFlags, send};

use super::Shared;
use super::survey::{Survey, report};
use crate::file;

/// How long the engine has to answer.
const PATIENCE: Duration = Duration::from_secs(1);
/// The milliseconds for which a caller may leave its answer unread.
const CALLER_PATIENCE: u16 = 2000;
/// The looks at an engine within the time that counts as a stall, and the least time between two.
const LOOKS: u32 = 4;
const LEAST_PAUSE: Duration = Duration::from_millis(10);

/// What the engine is asked.
#[derive(Clone, Copy)]
pub(crate) enum Question {
    Everything,
    /// Only its activity, unless that is still this.
    EverythingIfStill(Option<u64>),
}

impl Question {
    pub fn wants_details(self, activity: u64) -> bool {
        !matches!(self, Self::EverythingIfStill(before) if before != Some(activity))
    }
}

/// What the engine is to do beside taking its news.
#[derive(Default)]
pub(crate) struct Summons {
    /// A second has passed. This alone wakes nobody.
    pub beat: bool,
    pub question: Option<Question>,
}

pub(super) enum Call {
    Caller(Arc<Descriptor>),
    Answer(Survey),
    Stop,
}

pub(super) struct Inspector {
    shared: Arc<Shared>,
    /// Until the thread has it.
    desk: Option<Desk>,
    thread: Option<JoinHandle<()>>,
}

impl Inspector {
    pub fn new(shared: Arc<Shared>, calls: Receiver<Call>, settings: &Settings) -> Self {
        let name = format!("{}-{:016x}.json", log::host(), shared.address.id());
        let watch = settings.stall_report.filter(|limit| !limit.is_zero()).map(|limit| {
            let file = settings.stall_dir.clone().unwrap_or_default().join(name);
            // The program may change its directory.
            let file = std::path::absolute(&file).unwrap_or(file);
            Watch { limit, file, activity: None, still_since: Instant::now(), written: None }
        });
        let desk = Desk { shared: shared.clone(), calls, callers: Vec::new(), watch };
        Self { shared, desk: Some(desk), thread: None }
    }

    /// Starts the thread if there are stalls to watch for. It inherits the caller's signal mask.
    pub fn watch(&mut self) -> io::Result<()> {
        if self.desk.as_ref().is_some_and(|desk| desk.watch.is_some()) {
            self.start()
        } else {
            Ok(())
        }
    }

    /// Has the thread write a report to `caller`.
    pub fn serve(&mut self, caller: Arc<Descriptor>) -> io::Result<()> {
        _ = self.shared.calls.send(Call::Caller(caller));
        self.start()
    }

    fn start(&mut self) -> io::Result<()> {
        if let Some(mut desk) = self.desk.take() {
            let builder = thread::Builder::new().name("halyard-inspect".into());
            self.thread = Some(builder.spawn(move || while desk.attend().is_some() {})?);
        }
        Ok(())
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        _ = self.shared.calls.send(Call::Stop);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

/// The thread's own state. Each method gives `None` once it is to stop.
struct Desk {
    shared: Arc<Shared>,
    calls: Receiver<Call>,
    callers: Vec<Arc<Descriptor>>,
    watch: Option<Watch>,
}

impl Desk {
    fn attend(&mut self) -> Option<()> {
        if self.callers.is_empty() {
            let pause = self.watch.as_ref().map(|watch| (watch.limit / LOOKS).max(LEAST_PAUSE));
            match self.calls.recv_timeout(pause.unwrap_or(Duration::MAX)) {
                Ok(Call::Caller(caller)) => self.callers.push(caller),
                Ok(Call::Answer(_)) => {}
                Err(RecvTimeoutError::Timeout) => self.look_for_a_stall()?,
                Ok(Call::Stop) | Err(_) => return None,
            }
            return Some(());
        }
        let survey = self.ask(Question::Everything)?;
        let text = report(&self.shared, survey).to_string();
        self.callers.drain(..).for_each(|caller| _ = write_all(&caller, text.as_bytes()));
        Some(())
    }

    fn ask(&mut self, question: Question) -> Option<Option<Survey>> {
        self.shared.update(|directory| directory.summons.question = Some(question));
        let mut until = Instant::now() + PATIENCE;
        loop {
            match self.calls.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Call::Answer(survey)) => return Some(Some(survey)),
                Ok(Call::Caller(caller)) => self.callers.push(caller),
                Err(RecvTimeoutError::Timeout) => {
                    if self.shared.update(|it| it.summons.question.take()).is_some() {
                        return Some(None);
                    }
                    // The engine has taken the question, so its answer is coming.
                    until += PATIENCE;
                }
                Ok(Call::Stop) | Err(_) => return None,
            }
        }
    }

    fn look_for_a_stall(&mut self) -> Option<()> {
        let watch = self.watch.as_ref()?;
        let (limit, is_due) = (watch.limit, watch.still_since.elapsed() >= watch.limit);
        let still = watch.activity.filter(|_| is_due);
        let survey = self.ask(Question::EverythingIfStill(still))?;
        let (watch, activity) = (self.watch.as_mut()?, survey.as_ref().map(|it| it.activity));
        if std::mem::replace(&mut watch.activity, activity) != activity {
            watch.still_since = Instant::now();
        }
        let holds_any = |it: &Survey| !it.pending.is_empty() || !it.unexpected.is_empty();
        let long_waits = self.shared.directory().waits.find_all(|it| it.since.elapsed() >= limit);
        if !survey.as_ref().is_some_and(holds_any) && long_waits.is_empty() {
            watch.withdraw();
        } else if watch.written.is_none_or(|written| written.elapsed() >= limit) {
            watch.write(&format!("{:#}\n", report(&self.shared, survey)));
        }
        Some(())
    }
}

/// What `HALYARD_STALL_REPORT` needs. Its file exists only while the stall lasts.
struct Watch {
    limit: Duration,
    file: PathBuf,
    /// The engine's last answer, and since when it has given that.
    activity: Option<u64>,
    still_since: Instant,
    written: Option<Instant>,
}

impl Watch {
    fn write(&mut self, text: &str) {
        self.written = Some(Instant::now());
        let (directory, limit) = (self.file.parent().unwrap_or(&self.file).display(), self.limit);
        match file::publish(&self.file, text) {
            Ok(()) => {
                warn_once!("stalled for {limit:?}; see why with: halyard inspect {directory}")
            }
            Err(cause) => warn_once!(
                "stalled for {limit:?}, and cannot write a report in {directory}: {cause}; \
                 set HALYARD_STALL_DIR"
            ),
        }
    }

    fn withdraw(&mut self) {
        if self.written.take().is_some() {
            _ = fs::remove_file(&self.file);
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.withdraw();
    }
}

fn write_all(socket: &Descriptor, mut bytes: &[u8]) -> nix::Result<()> {
    while !bytes.is_empty() {
        if poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], CALLER_PATIENCE)? == 0 {
            return Err(Errno::ETIMEDOUT);
        }
        bytes = &bytes[send(socket.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL)?..];
    }
    Ok(())
}
