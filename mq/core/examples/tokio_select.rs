//! An endpoint in an event loop: a task waits for messages and for a timer at once.

use std::error::Error;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use halyard::{Completed, Endpoint, Request, Selector};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// Waits for `request`. The endpoint owns the buffer, so this future may be dropped at any time.
async fn completion(endpoint: &AsyncFd<Endpoint>, request: Request) -> io::Result<Completed> {
    loop {
        if let Some(completed) = endpoint.get_ref().test(request).map_err(io::Error::other)? {
            return Ok(completed);
        }
        if endpoint.get_ref().arm() {
            endpoint.readable().await?.clear_ready();
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::builder().open()?;
    // SAFETY: an endpoint keeps one descriptor open for its whole life.
    let endpoint = unsafe { AsyncFd::register_with_interest(endpoint, Interest::READABLE) }?;
    let address = endpoint.get_ref().address();
    // The talker says a word at each tick.
    let (cue, cues) = mpsc::channel();
    let talker = thread::spawn(move || {
        let talker = Endpoint::builder().open()?;
        let listener = talker.add_peer(&address)?;
        for (word, ()) in ["one", "two", "three"].into_iter().zip(cues) {
            talker.send(listener, 0, word.as_bytes())?;
        }
        talker.close()
    });

    let mut ticks = tokio::time::interval(Duration::from_millis(50));
    for _ in 0..3 {
        let request = endpoint.get_ref().start_receive(Selector::ANY, vec![0; 16])?;
        let message = loop {
            tokio::select! {
                message = completion(&endpoint, request) => break message?,
                _ = ticks.tick() => {
                    println!("tick");
                    _ = cue.send(());
                }
            }
        };
        println!("{}", String::from_utf8_lossy(message.bytes()));
    }
    Ok(talker.join().expect("the talker does not panic")?)
}
