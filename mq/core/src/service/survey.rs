//! What an endpoint waits for, and the JSON in which `halyard inspect` is told of it.
//!
//! It holds no payload and no secret.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use halyard_hal::{Error, Peer, Selector, Tag};
use serde_json::{Value, json};

use super::{Handle, OURSELVES, Shared};

/// How many entries of one kind, peer and state are listed. The last one counts the rest.
const LISTED: usize = 8;

/// An engine's account of itself.
#[derive(Default)]
pub(crate) struct Survey {
    /// A number that changes whenever the engine gets anywhere.
    pub activity: u64,
    pub describe_tag: Option<fn(Tag, Tag) -> String>,
    pub pending: Vec<Entry>,
    pub unexpected: Vec<Entry>,
    /// Senders, and what each has been asked to keep.
    pub held: Vec<(Peer, &'static str)>,
    pub lost: Vec<(Peer, Error)>,
}

/// An operation or an unexpected message.
pub(crate) struct Entry {
    pub kind: &'static str,
    pub selector: Selector,
    pub length: Option<usize>,
    pub state: &'static str,
    /// Orders it among those of its kind and state.
    pub number: u64,
    pub age: Duration,
}

/// A wait that no engine knows of.
pub(super) struct Wait {
    what: String,
    peer: Option<Peer>,
    pub since: Instant,
}

/// While this lives, `halyard inspect` shows a wait: see [`Domain::announce_wait`].
///
/// [`Domain::announce_wait`]: crate::one_sided::Domain::announce_wait
#[derive(Debug)]
pub struct AnnouncedWait {
    service: Handle,
    index: u32,
}

impl Handle {
    pub fn announce_wait(&self, what: String, peer: Option<Peer>) -> AnnouncedWait {
        let index = self.0.directory().waits.insert(Wait { what, peer, since: Instant::now() });
        AnnouncedWait { service: self.clone(), index: index.index() }
    }
}

impl Drop for AnnouncedWait {
    fn drop(&mut self) {
        self.service.0.directory().waits.remove(self.index);
    }
}

fn plain_tag(tag: Tag, ignore: Tag) -> String {
    match ignore {
        Tag::ALL => "any tag".into(),
        _ if ignore == Tag::default() => format!("tag {tag:?}"),
        _ => format!("tag {tag:?} ignoring {ignore:?}"),
    }
}

/// The report of an endpoint whose engine has given `survey`, or has not answered.
pub(super) fn report(shared: &Shared, survey: Option<Survey>) -> Value {
    let identify = |peer: Option<Peer>| peer.map(|peer| shared.directory().identify(peer));
    let (answered, survey) = (survey.is_some(), survey.unwrap_or_default());
    let list = |mut entries: Vec<Entry>| {
        entries.sort_by_key(|entry| (std::cmp::Reverse(entry.age), entry.number));
        let (mut listed, mut groups) = (Vec::<Value>::new(), HashMap::new());
        for Entry { kind, selector, length, state, age, .. } in entries {
            let (count, last) = groups.entry((kind, selector.source, state)).or_insert((0, 0));
            *count += 1;
            if *count > LISTED {
                listed[*last]["more"] = (*count - LISTED).into();
                continue;
            }
            *last = listed.len();
            listed.push(json!({
                "kind": kind,
                "peer": identify(selector.source),
                "what": survey.describe_tag.unwrap_or(plain_tag)(selector.tag, selector.ignore),
                "length": length,
                "state": state,
                "age": age.as_secs_f64(),
            }));
        }
        listed
    };
    let mut pending = list(survey.pending);
    let directory = shared.directory();
    for index in directory.waits.find_all(|_| true) {
        let Wait { what, peer, since } = &directory.waits[index];
        let (peer, age) = (peer.map(|it| directory.identify(it)), since.elapsed().as_secs_f64());
        pending.push(json!({"kind": "wait", "peer": peer, "what": what, "age": age}));
    }
    drop(directory);
    let held = survey.held.iter().map(|it| json!({"peer": identify(Some(it.0)), "keeps": it.1}));
    let lost = survey.lost.iter();
    let lost = lost.map(|it| json!({"peer": identify(Some(it.0)), "cause": it.1.to_string()}));
    json!({
        "self": identify(Some(OURSELVES)),
        "time": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        "answered": answered,
        "pending": pending,
        "unexpected": list(survey.unexpected),
        "held": Vec::from_iter(held),
        "lost": Vec::from_iter(lost),
    })
}
