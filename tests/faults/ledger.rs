//! Random traffic of every kind, in which each byte and each message's place is checked.
//!
//! Both ends work out a message from its sender, receiver and number, so a receiver knows exactly
//! what must come next.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::LazyLock;
use std::time::Duration;

use halyard::one_sided::{Atomic, Context, Key, Notify, Options, Region, Remote};
use halyard::raw::Span;
use halyard::{Error, Outcome, Peer, Request, Result, Selector, SharedEndpoint, Tag};
use halyard_tests::Random;

use crate::talk::pattern;

/// A region is these bytes, then a counter and a scratch area for each talker.
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(512 << 10, 0));
const SCRATCH: usize = 16 << 10;
const TALKERS: usize = 8;
/// The most sends, receives or one-sided operations that are pending with one talker.
const WINDOW: usize = 6;
const GREETING: u8 = 1;
const NEVER_SENT: u8 = 2;

/// A range of [`BYTES`], mostly short, and now and then past every eager limit.
fn some_range(random: &mut Random) -> std::ops::Range<usize> {
    let limit = [48, 48, 48, 600, 5000, 5000, 70_000, 300_000][random.below(8)];
    let start = random.below(BYTES.len() - limit);
    start..start + random.below(limit)
}

fn counter_of(name: u8) -> usize {
    BYTES.len() + usize::from(name) * (8 + SCRATCH)
}

fn tag(from: u8, to: u8, number: u64) -> Tag {
    Tag::wide(number, u32::from_le_bytes([from, to, 0, 0]))
}

fn message(tag: Tag) -> &'static [u8] {
    &BYTES[some_range(&mut Random(tag.low() ^ u64::from(tag.high()) << 40))]
}

/// A one-sided operation's place for its result, and what must be there in the end.
struct Fetch {
    with: u8,
    into: Vec<u8>,
    expected: Vec<u8>,
}

/// One thread's part in the traffic. Several may share an endpoint.
pub struct Talker<'a> {
    endpoint: &'a SharedEndpoint,
    name: u8,
    /// How many messages go each way between two talkers.
    quota: u64,
    random: Random,
    /// Before what its pending operations use.
    context: Context,
    fetches: HashMap<u64, Fetch>,
    region: Region,
    _memory: Vec<u64>,
    pub conversations: BTreeMap<u8, Conversation>,
}

pub struct Conversation {
    pub peer: Peer,
    remote: Result<Remote>,
    sent: u64,
    posted: u64,
    pub received: u64,
    added: u64,
    sends: VecDeque<Request>,
    receives: VecDeque<Request>,
    fetching: usize,
    /// What ended it.
    pub errors: Vec<Error>,
}

impl Conversation {
    pub fn is_idle(&self) -> bool {
        self.sends.is_empty() && self.receives.is_empty() && self.fetching == 0
    }
}

impl<'a> Talker<'a> {
    /// An odd `seed` gives it a region of its own memory, which peers cannot map.
    pub fn new(endpoint: &'a SharedEndpoint, name: u8, seed: u64, quota: u64) -> Self {
        let (domain, length) = (endpoint.domain(), BYTES.len() + TALKERS * (8 + SCRATCH));
        let mut memory = vec![0; length / 8];
        let region = match seed % 2 {
            0 => domain.allocate(length, Options::default()),
            // SAFETY: the memory outlives the region, and nothing else uses it.
            _ => unsafe {
                domain.register(Span::new(memory.as_mut_ptr().cast(), length), Options::default())
            },
        };
        let region = region.unwrap();
        region.write(0, &BYTES).unwrap();
        Self {
            endpoint,
            name,
            quota,
            random: Random(seed << 40 | u64::from(name) << 32),
            context: domain.context(),
            fetches: HashMap::new(),
            region,
            _memory: memory,
            conversations: BTreeMap::new(),
        }
    }

    /// Gives our key to the talker `name` at `peer`, which then answers with its own.
    pub fn greet(&self, peer: Peer, name: u8) -> Result<()> {
        self.endpoint.send(
            peer,
            tag(self.name, name, 0).in_space(GREETING),
            &self.region.key().pack(),
        )
    }

    /// Whether it has exchanged its quota with each of `others` talkers.
    pub fn is_done(&self, others: usize) -> bool {
        let is_done = |it: &&Conversation| {
            assert!(it.errors.is_empty(), "{:?}", it.errors);
            it.is_idle() && (it.sent, it.received) == (self.quota, self.quota)
        };
        self.conversations.values().filter(is_done).count() == others
    }

    /// Begins a conversation if another talker has sent its key. Only a lower name answers.
    pub fn meet(&mut self) {
        let anyone = Selector::tag(tag(0, self.name, 0).in_space(GREETING)).ignoring(tag(!0, 0, 0));
        if self.endpoint.probe(anyone, Duration::ZERO).unwrap().is_none() {
            return;
        }
        let mut key = [0; Key::PACKED_BYTES];
        let Ok(greeting) = self.endpoint.receive(anyone, &mut key, Duration::ZERO) else { return };
        let (peer, name) = (greeting.peer, greeting.tag.high() as u8);
        if self.name < name {
            self.region.atomic(counter_of(name), Atomic::Swap(0u64)).unwrap();
        }
        let answered = if self.name < name { self.greet(peer, name) } else { Ok(()) };
        let remote = answered.and_then(|()| self.context.attach(peer, &Key::unpack(&key).unwrap()));
        let conversation = Conversation {
            peer,
            errors: Vec::from_iter(remote.clone().err()),
            remote,
            sent: 0,
            posted: 0,
            received: 0,
            added: 0,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            fetching: 0,
        };
        assert!(self.conversations.insert(name, conversation).is_none());
    }

    /// Checks what has ended, and starts one operation with each talker.
    pub fn step(&mut self) {
        self.meet();
        let mut conversations = std::mem::take(&mut self.conversations);
        self.context.progress();
        while let Some(completion) = self.context.next_completion() {
            let Fetch { with, into, expected } = self.fetches.remove(&completion.context).unwrap();
            let conversation = conversations.get_mut(&with).unwrap();
            conversation.fetching -= 1;
            assert!(completion.result.is_err() || into == expected, "a fetch gave wrong bytes");
            conversation.errors.extend(completion.result.err());
        }
        for (&name, conversation) in &mut conversations {
            self.collect(name, conversation);
            let is_open = conversation.sent.min(conversation.posted) < self.quota;
            if is_open && conversation.errors.is_empty() {
                let result = self.start(name, conversation);
                conversation.errors.extend(result.err());
            }
        }
        self.conversations = conversations;
    }

    fn collect(&self, name: u8, with: &mut Conversation) {
        let take = |requests: &mut VecDeque<Request>| {
            let completed = self.endpoint.test(*requests.front()?).unwrap()?;
            requests.pop_front().map(|_| completed)
        };
        while let Some(completed) = take(&mut with.sends) {
            match completed.outcome {
                Outcome::Done => {}
                Outcome::Failed(error) => with.errors.push(error),
                other => panic!("a send ended as {other:?}"),
            }
        }
        while let Some(completed) = take(&mut with.receives) {
            let due = tag(name, self.name, with.received);
            with.received += 1;
            if let Outcome::Failed(error) = completed.outcome {
                with.errors.push(error);
            } else {
                assert_eq!((completed.envelope.peer, completed.envelope.tag), (with.peer, due));
                assert!(completed.bytes() == message(due), "{due:?}: {:?}", completed.outcome);
            }
        }
    }

    fn start(&mut self, name: u8, with: &mut Conversation) -> Result<()> {
        let endpoint = self.endpoint;
        match self.random.below(16) {
            choice @ 0..6 if with.sent < self.quota && with.sends.len() < WINDOW => {
                let tag = tag(self.name, name, with.sent);
                let (peer, bytes) = (with.peer, message(tag));
                match choice {
                    0 => with.sends.push_back(endpoint.start_send_synchronous(
                        peer,
                        tag,
                        bytes.into(),
                    )?),
                    1 if bytes.len() <= 4096 && endpoint.inject(peer, tag, bytes)? => {}
                    _ => with.sends.push_back(endpoint.start_send(peer, tag, bytes.into())?),
                }
                with.sent += 1;
            }
            choice @ 6..12 if with.posted < self.quota && with.receives.len() < WINDOW => {
                let due = tag(name, self.name, with.posted);
                let room = vec![0; message(due).len()];
                let selector = Selector::tag(due).ignoring(u64::MAX).from(with.peer);
                let claim =
                    if choice == 6 { endpoint.claim(selector, Duration::ZERO)? } else { None };
                with.receives.push_back(match claim {
                    Some((claim, _)) => endpoint.start_receive_claimed(claim, room)?,
                    None => endpoint.start_receive(selector, room)?,
                });
                with.posted += 1;
            }
            12 => {
                let selector = Selector::tag(Tag::new(0).in_space(NEVER_SENT));
                let request = endpoint.start_receive(selector, Vec::new())?;
                endpoint.cancel(request);
                assert!(matches!(endpoint.test(request)?.unwrap().outcome, Outcome::Cancelled));
            }
            choice @ 13.. if with.fetching < WINDOW => self.start_one_sided(name, with, choice)?,
            _ => {}
        }
        Ok(())
    }

    fn start_one_sided(&mut self, name: u8, with: &mut Conversation, choice: usize) -> Result<()> {
        let (remote, word) = (with.remote.as_ref().unwrap(), self.random.word());
        let (own, range) = (counter_of(self.name), some_range(&mut self.random));
        let (place, expected) = match choice {
            13 => (own, with.added.to_ne_bytes().into()),
            // The scratch area is free once nothing is fetching.
            14 if with.fetching == 0 => {
                let bytes = &BYTES[range.start..range.end.min(range.start + SCRATCH)];
                self.context.put(remote.at(own + 8), bytes)?;
                self.context.quiet_peer(with.peer)?;
                (own + 8, bytes.into())
            }
            _ => (range.start, Vec::from(&BYTES[range])),
        };
        let mut into = vec![0xee; expected.len()];
        let (at, notify) = (remote.at(place), Notify::completion(word));
        // SAFETY: `fetches` keeps the vector until its completion, and the allocator aligns it.
        unsafe {
            if place == own {
                self.context.start_atomic(
                    at,
                    Atomic::Add(1u64),
                    into.as_mut_ptr().cast(),
                    notify,
                )?;
                with.added += 1;
            } else {
                self.context.start_get(at, Span::of_mut(&mut into), notify)?;
            }
        }
        with.fetching += 1;
        self.fetches.insert(word, Fetch { with: name, into, expected });
        Ok(())
    }
}
