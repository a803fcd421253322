//! A server and its clients, with no launcher. With no argument it serves, and prints its address.
//! With `ADDRESS TEXT` it asks that server for the text in capitals.

use std::time::Duration;

use halyard::{Deadline, Endpoint, Result, Selector};

const QUESTION: u64 = 1;
const ANSWER: u64 = 2;

fn main() -> Result<()> {
    let endpoint = Endpoint::builder().open()?;
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [address, text] => ask(&endpoint, address, text),
        _ => serve(&endpoint),
    }
}

fn serve(endpoint: &Endpoint) -> Result<()> {
    println!("serving at {}", endpoint.address());
    let mut text = [0; 4096];
    loop {
        let question = endpoint.receive(Selector::tag(QUESTION), &mut text, Deadline::NEVER)?;
        let answer = text[..question.length.min(text.len())].to_ascii_uppercase();
        if let Err(error) = endpoint.send(question.peer, ANSWER, &answer) {
            eprintln!("{error}");
        }
        for (client, _) in endpoint.lost_peers() {
            endpoint.remove_peer(client)?;
        }
    }
}

fn ask(endpoint: &Endpoint, address: &str, text: &str) -> Result<()> {
    let server = endpoint.add_peer(&address.parse()?)?;
    let answer = endpoint.start_receive(Selector::tag(ANSWER).from(server), vec![0; text.len()])?;
    endpoint.send(server, QUESTION, text.as_bytes())?;
    let answer = endpoint.wait(answer, Duration::from_secs(60))?;
    println!("{}", String::from_utf8_lossy(answer.bytes()));
    Ok(())
}
