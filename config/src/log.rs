//! The logger behind [`error!`](crate::error!) to [`trace!`](crate::trace!).
//!
//! A message is one write to standard error, so the lines of different ranks never mix.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fmt, fs, process};

/// How severe a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
#[non_exhaustive]
pub enum Level {
    /// Something failed.
    Error,
    /// Something is slower than it could be, or is likely a mistake.
    Warn,
    /// What was chosen at start-up.
    Info,
    /// Connections and changes of state.
    Debug,
    /// Single messages.
    Trace,
}

impl Level {
    pub(crate) const NAMES: &[(&str, Self)] = &[
        ("error", Self::Error),
        ("warn", Self::Warn),
        ("info", Self::Info),
        ("debug", Self::Debug),
        ("trace", Self::Trace),
    ];
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

static WRITER: OnceLock<Writer> = OnceLock::new();

type Writer = Box<dyn Fn(Level, &str) + Send + Sync>;

/// Hands all later messages to `writer`, as a plugin does to its host. The first call wins.
pub fn redirect(writer: impl Fn(Level, &str) + Send + Sync + 'static) {
    WRITER.get_or_init(|| Box::new(writer));
}

/// Prints messages of `level` and above from now on.
pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Relaxed);
}

/// Whether messages of `level` are printed.
#[inline]
pub fn enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Relaxed)
}

/// This process's rank, if its launcher gave it one.
#[doc(hidden)]
pub fn rank() -> Option<u32> {
    ["HALYARD_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"]
        .iter()
        .find_map(|name| env::var(name).ok()?.parse().ok())
}

/// This machine's name.
#[doc(hidden)]
pub fn host() -> &'static str {
    static HOST: OnceLock<String> = OnceLock::new();
    HOST.get_or_init(|| {
        let name = fs::read_to_string("/proc/sys/kernel/hostname");
        name.as_deref().unwrap_or("localhost").trim().into()
    })
}

/// Prints `message`, whatever the level in force.
#[cold]
pub fn write(level: Level, message: fmt::Arguments<'_>) {
    if let Some(writer) = WRITER.get() {
        return writer(level, &message.to_string());
    }
    let who =
        rank().map_or_else(|| format!("pid {}", process::id()), |rank| format!("rank {rank}"));
    let line = format!("halyard {} [{} {who}] {message}\n", Level::NAMES[level as usize].0, host());
    // With standard error closed there is nobody to tell.
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Logs at the given [`Level`](crate::log::Level). The arguments are evaluated only if it is on.
#[macro_export]
macro_rules! log {
    ($level:expr, $($message:tt)+) => {
        if $crate::log::enabled($level) {
            $crate::log::write($level, format_args!($($message)+))
        }
    };
}

/// Logs a failure.
#[macro_export]
macro_rules! error {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Error, $($message)+) };
}

/// Logs a slow path or a likely mistake. A healthy run has none.
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Warn, $($message)+) };
}

/// Logs a choice made at start-up.
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Info, $($message)+) };
}

/// Logs a connection or a change of state.
#[macro_export]
macro_rules! debug {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Debug, $($message)+) };
}

/// Logs a single message's progress.
#[macro_export]
macro_rules! trace {
    ($($message:tt)+) => { $crate::log!($crate::log::Level::Trace, $($message)+) };
}

/// As [`warn!`], but only the first time that this process passes this place.
#[macro_export]
macro_rules! warn_once {
    ($($message:tt)+) => {{
        static WARNED: ::std::sync::Once = ::std::sync::Once::new();
        WARNED.call_once(|| $crate::warn!($($message)+));
    }};
}
