//! A rank's last words. MPICH's launcher drops what is still in a rank's pipes when that aborts.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::sys::stat::fstat;

/// The reader may be a pager, or may have gone.
const PATIENCE: Duration = Duration::from_secs(3);

/// Waits a while for what is in standard output and standard error to be read.
pub(crate) fn await_reader() {
    let (start, stdout, stderr) = (Instant::now(), io::stdout(), io::stderr());
    while [stdout.as_fd(), stderr.as_fd()].into_iter().any(is_unread_pipe)
        && start.elapsed() < PATIENCE
    {
        thread::sleep(Duration::from_millis(1));
    }
}

fn is_unread_pipe(stream: BorrowedFd<'_>) -> bool {
    let mut unread: libc::c_int = 0;
    fstat(stream).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFIFO)
        // SAFETY: this request writes one integer.
        && unsafe { libc::ioctl(stream.as_raw_fd(), libc::FIONREAD, &mut unread) } == 0
        && unread > 0
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use super::*;

    #[test]
    fn a_pipe_is_unread_until_its_last_byte_is_taken() {
        let (mut reader, mut writer) = io::pipe().unwrap();
        writer.write_all(b"no").unwrap();
        for _ in 0..2 {
            assert!(is_unread_pipe(writer.as_fd()));
            reader.read_exact(&mut [0]).unwrap();
        }
        assert!(!is_unread_pipe(writer.as_fd()));
    }
}
