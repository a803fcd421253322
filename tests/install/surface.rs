//! What programs rely on, against the record in `surface/`: one sorted line for each fact.
//!
//! A recorded line must stay true for ever. `RECORD=1 make test SUITE=install` adds new ones.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::process::Command;
use std::time::Instant;
use std::{env, fs, iter};

use halyard::{Endpoint, Selector};
use halyard_tests::{
    DEADLINE, Run, Scratch, Stats, again, halyard, repository, role, staged, standin, target,
};

use serde_json::Value;

use crate::shell;

type Facts = BTreeSet<String>;

const HEADERS: [&str; 4] = ["halyard.h", "halyard/device.h", "halyard/moe.h", "shmem.h"];
/// Symbols that are exported only as a side effect, or for Halyard's own parts.
const PRIVATE: [&str; 3] = [
    "libhalyard_backend_mlx5.so HALYARD_QUEUES",
    "libhalyard_moe.so.0 halyard_device_",
    "libhalyard_shmem.so halyard_long_double_",
];

fn compare(name: &str, today: Facts) {
    let file = repository(&format!("tests/install/surface/{name}.txt"));
    let recorded: Facts =
        fs::read_to_string(&file).unwrap_or_default().lines().map(String::from).collect();
    let lost = Vec::from_iter(recorded.difference(&today));
    assert!(lost.is_empty(), "programs rely on these, which are gone or changed: {lost:#?}");
    if env::var_os("RECORD").is_some() {
        return fs::write(file, String::from_iter(today.iter().map(|it| format!("{it}\n"))))
            .unwrap();
    }
    let new = Vec::from_iter(today.difference(&recorded));
    assert!(new.is_empty(), "if these are meant to be public, run with RECORD=1: {new:#?}");
}

fn is_ours(name: &str) -> bool {
    ["halyard", "shmem"]
        .iter()
        .any(|ours| name.trim_start_matches('_').to_lowercase().starts_with(ours))
}

/// Compiles the public headers with `options`, and gives what `then` prints of the result.
fn compiled(options: &str, then: &str) -> String {
    let scratch = Scratch::new();
    fs::write(scratch.join("all.c"), HEADERS.map(|it| format!("#include <{it}>\n")).concat())
        .unwrap();
    let include = [staged("include"), target("moe/include")];
    let include = include.map(|it| format!("-I'{}'", it.display())).join(" ");
    shell(&scratch, &format!("gcc {include} {options} all.c && {then}")).stdout
}

#[test]
fn c_symbols_stay() {
    let mut facts = Facts::new();
    let found = shell(&staged("lib"), "find . -type f -name '*.so*' ! -name 'mca_*'").stdout;
    let libraries = found.lines().map(|library| staged("lib").join(library));
    for library in libraries.chain([target("moe/lib/libhalyard_moe.so.0")]) {
        let mut nm = Command::new("nm");
        let listing = nm.args(["-Dj", "--defined-only"]).arg(&library).run().succeeded().stdout;
        let name = library.file_name().unwrap().display();
        // The profiling twins of OpenSHMEM's calls come from the same table.
        let symbols = listing.lines().filter(|symbol| !symbol.starts_with("pshmem"));
        facts.extend(symbols.map(|symbol| format!("{name} {symbol}")));
    }
    facts.retain(|fact| !PRIVATE.iter().any(|private| fact.starts_with(private)));
    compare("symbols", facts);
}

#[test]
fn c_prototypes_and_constants_stay() {
    let prototypes = compiled("-fsyntax-only -aux-info all.txt", "cat all.txt");
    let prototypes = prototypes.lines().filter_map(|line| line.split_once("*/ extern "));
    // The standard fixes those of OpenSHMEM.
    let prototypes = prototypes.map(|(_, it)| it).filter(|it| it.contains("halyard_"));

    let macros = compiled("-E -dM -o all.txt", "cat all.txt");
    let constant = |line: &&str| {
        let name = line.split(' ').nth(1).unwrap();
        is_ours(name)
            && !name.contains('(')
            && !name.contains("VERSION")
            && !name.contains("VENDOR")
    };
    let constants = macros.lines().filter(constant).map(str::trim_end);
    compare("declarations", prototypes.chain(constants).map(String::from).collect());
}

/// Members by offset, enumerators by value, and the size of each structure that does not begin
/// with its own, and so cannot grow.
#[test]
fn c_layouts_stay() {
    let dump =
        compiled("-c -g -fno-eliminate-unused-debug-types", "readelf --debug-dump=info all.o");
    let entries = Vec::from_iter(dump.split(">: Abbrev Number").skip(1));
    let attribute = |entry: &str, name: &str| {
        let line = entry.lines().find(|line| line.contains(&format!("DW_AT_{name}")))?;
        Some(line.rsplit(": ").next()?.trim().to_owned())
    };
    let (mut facts, mut members, mut structure) = (Facts::new(), Vec::new(), None);
    let mut size = String::new();
    for entry in entries {
        let name = attribute(entry, "name");
        if entry.contains("DW_TAG_member") {
            let offset = attribute(entry, "data_member_location").unwrap_or("0".into());
            members.push(format!(".{} at {offset}", name.unwrap_or_default()));
        } else if entry.contains("DW_TAG_enumerator") {
            let value = attribute(entry, "const_value").unwrap();
            facts.extend(name.filter(|name| is_ours(name)).map(|name| format!("{name} = {value}")));
        } else if entry.contains("DW_TAG_structure_type") || entry.contains("DW_TAG_union_type") {
            (members, structure) = (Vec::new(), name);
            size = attribute(entry, "byte_size").unwrap_or_default();
        } else if !members.is_empty() {
            // An unnamed structure goes by the typedef that follows it.
            if structure.is_none() && entry.contains("DW_TAG_typedef") {
                structure = name;
            }
            if let Some(owner) = structure.as_ref() {
                if members[0] != ".size at 0" {
                    members.push(format!(" has {size} bytes"));
                }
                let members = members.drain(..).filter(|_| is_ours(owner));
                facts.extend(members.map(|member| format!("{owner}{member}")));
            }
        }
    }
    compare("layouts", facts);
}

/// Which keys appear depends on what the machine has, so this one has no GPU.
fn json(arguments: &str) -> Value {
    json_with(arguments, ("CUDA_VISIBLE_DEVICES", ""))
}

fn json_with(arguments: &str, variable: (&str, impl AsRef<OsStr>)) -> Value {
    let mut command = halyard();
    command.args(arguments.split(' ')).env("HALYARD_BACKENDS", "self,shm,tcp");
    command.env("HALYARD_TCP_INTERFACES", "lo").envs([variable]);
    serde_json::from_str(&command.run().succeeded().stdout).unwrap()
}

#[test]
fn settings_and_options_stay() {
    let mut facts = Facts::from_iter(json("config --json").as_object().unwrap().keys().cloned());
    let help = |command: &[&str]| halyard().args(command).arg("-h").run().succeeded().stdout;
    let overview = help(&[]);
    let commands = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        let text = help(&[command]);
        let heads = text.lines().filter_map(|line| line.trim_start().split("  ").next());
        let words =
            heads.filter(|head| head.starts_with('-')).flat_map(|head| head.split([' ', ',']));
        let options = words.filter(|word| word.starts_with('-'));
        facts.extend(options.map(|option| format!("halyard {command} {option}")));
    }
    compare("settings", facts);
}

fn add_keys(facts: &mut Facts, path: String, value: &Value) {
    match value {
        Value::Object(members) => {
            members.iter().for_each(|(key, value)| add_keys(facts, format!("{path}.{key}"), value));
        }
        Value::Array(items) => items.iter().for_each(|it| add_keys(facts, format!("{path}[]"), it)),
        _ => _ = facts.insert(path),
    }
}

/// Waits with something of each kind that `halyard inspect` lists.
fn hang() {
    let builder = Endpoint::builder().set("BACKENDS", "self,shm").set("UNEXPECTED_HEADERS", 20);
    let [endpoint, sender, gone] = [(); 3].map(|()| builder.open().unwrap());
    let [to, _] = [&sender, &gone].map(|other| {
        let peer = other.add_peer(&endpoint.address()).unwrap();
        other.connect(peer, DEADLINE).map(|()| peer).unwrap()
    });
    drop(gone);
    (0..30).for_each(|tag| _ = sender.start_send(to, tag, Vec::new()).unwrap());
    while endpoint.statistics().get("flow.senders_held") == 0 || endpoint.lost_peers().is_empty() {
        [&endpoint, &sender].iter().for_each(|it| it.progress());
    }
    let own = Selector::tag(0).from(endpoint.add_peer(&endpoint.address()).unwrap());
    (0..9).for_each(|_| _ = endpoint.start_receive(own, Vec::new()).unwrap());
    println!("hanging");
    endpoint.wait_next(DEADLINE);
}

#[test]
fn json_keys_stay() {
    if role().is_some() {
        return hang();
    }
    let (mut facts, stats) = (Facts::new(), Scratch::new());
    add_keys(&mut facts, "config.NAME".into(), &json("config --json")["HALYARD_LOG"]);
    let ignored = json_with("config --json", ("PSM2_MULTI_EP", "1"));
    add_keys(&mut facts, "config.NAME".into(), &ignored["PSM2_MULTI_EP"]);
    add_keys(&mut facts, "info".into(), &json("info --json"));
    let with_gpus = json_with("info --json", ("LD_LIBRARY_PATH", standin::cuda()));
    add_keys(&mut facts, "info".into(), &with_gpus);
    add_keys(
        &mut facts,
        "bench".into(),
        &json("bench --json --sizes 8 --depths 10 --tests latency,bandwidth,posted,unexpected"),
    );
    for backends in ["self,shm", "self,tcp"] {
        let mut job = halyard();
        job.args(["bench", "--sizes", "8", "--tests", "latency"]).env("HALYARD_STATS", &*stats);
        job.env("HALYARD_BACKENDS", backends).env("HALYARD_TCP_INTERFACES", "lo").run().succeeded();
    }
    Stats::read(&stats).0.iter().for_each(|process| add_keys(&mut facts, "stats".into(), process));
    let mut hung = again("hung").start();
    hung.wait_for_line("hanging");
    // On a busy machine, the engine may miss the second in which it is to answer.
    let (start, inquiry) = (Instant::now(), format!("inspect --json {}", hung.pid()));
    let mut answers = iter::from_fn(|| (start.elapsed() < DEADLINE).then(|| json(&inquiry)));
    let is_answered = |it: &Value| it.as_array().unwrap().iter().any(|it| it["answered"] == true);
    add_keys(&mut facts, "inspect".into(), &answers.find(is_answered).expect("an answer"));
    compare("json", facts);
}
