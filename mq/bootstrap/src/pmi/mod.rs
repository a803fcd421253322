//! Version 1 of the PMI wire protocol: lines of `name=value` words over an inherited socket.
//!
//! A rank sends one request and reads one reply; the launcher never speaks first.

mod client;
mod server;

pub(crate) use client::{Client, is_connected, is_offered};
pub(crate) use server::{Event, Server};

/// The longest line that either side accepts.
const LINE_LIMIT: usize = 4096;

/// The longest value, with its terminator, that every launcher can carry.
const VALUE_LIMIT: usize = 1024;

/// The value of the word `name` in `line`.
fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_ascii_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// Writes all of `line` with no SIGPIPE if the other side has gone.
fn send(socket: &impl std::os::fd::AsRawFd, line: &str) -> nix::Result<()> {
    use nix::sys::socket::{MsgFlags, send};
    let line = format!("{line}\n");
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match send(socket.as_raw_fd(), rest, MsgFlags::MSG_NOSIGNAL) {
            Ok(sent) => rest = &rest[sent..],
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::field;

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        let line = "cmd=put keylen=3 key=a=b value=\n";
        assert_eq!(field(line, "key"), Some("a=b"));
        assert_eq!(field(line, "value"), Some(""));
        assert_eq!(field(line, "val"), None);
    }
}
