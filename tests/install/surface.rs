//! What programs rely on, against the record in `surface/`: one sorted line for each fact.
//!
//! A recorded line must stay true for ever. `RECORD=1 make test SUITE=install` adds new ones.

use std::collections::BTreeSet;
use std::process::Command;
use std::{env, fs};

use halyard_tests::{Run, Scratch, Stats, halyard, repository, staged};
use serde_json::Value;

use crate::shell;

type Facts = BTreeSet<String>;

const HEADERS: &str = "#include <halyard.h>\n#include <halyard/device.h>\n#include <shmem.h>\n";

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
    fs::write(scratch.join("all.c"), HEADERS).unwrap();
    let include = staged("include");
    shell(&scratch, &format!("gcc -I'{}' {options} all.c && {then}", include.display())).stdout
}

#[test]
fn c_symbols_stay() {
    let mut facts = Facts::new();
    for library in
        shell(&staged("lib"), "find . -type f -name '*.so*' ! -name 'mca_*'").stdout.lines()
    {
        let mut nm = Command::new("nm");
        let listing = nm.args(["-Dj", "--defined-only"]).arg(staged("lib").join(library));
        let name = library.rsplit('/').next().unwrap();
        let symbols = listing.run().succeeded().stdout;
        // The profiling twins of OpenSHMEM's calls come from the same table.
        let symbols = symbols.lines().filter(|symbol| !symbol.starts_with("pshmem"));
        facts.extend(symbols.map(|symbol| format!("{name} {symbol}")));
    }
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

/// Members by offset and enumerators by value. A structure's size is left free, since those that
/// may grow begin with it.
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
    for entry in entries {
        let name = attribute(entry, "name");
        if entry.contains("DW_TAG_member") {
            let offset = attribute(entry, "data_member_location").unwrap_or("0".into());
            members.push(format!("{} at {offset}", name.unwrap_or_default()));
        } else if entry.contains("DW_TAG_enumerator") {
            let value = attribute(entry, "const_value").unwrap();
            facts.extend(name.filter(|name| is_ours(name)).map(|name| format!("{name} = {value}")));
        } else if entry.contains("DW_TAG_structure_type") || entry.contains("DW_TAG_union_type") {
            (members, structure) = (Vec::new(), name);
        } else if !members.is_empty() {
            // An unnamed structure goes by the typedef that follows it.
            if structure.is_none() && entry.contains("DW_TAG_typedef") {
                structure = name;
            }
            if let Some(owner) = structure.as_ref() {
                let members = members.drain(..).filter(|_| is_ours(owner));
                facts.extend(members.map(|member| format!("{owner}.{member}")));
            }
        }
    }
    compare("layouts", facts);
}

fn json(arguments: &str) -> Value {
    let mut command = halyard();
    command.args(arguments.split(' ')).env("HALYARD_BACKENDS", "self,shm");
    // Which keys appear depends on what the machine has.
    command.env("CUDA_VISIBLE_DEVICES", "");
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

#[test]
fn json_keys_stay() {
    let (mut facts, stats) = (Facts::new(), Scratch::new());
    add_keys(&mut facts, "config.NAME".into(), &json("config --json")["HALYARD_LOG"]);
    add_keys(&mut facts, "info".into(), &json("info --json"));
    add_keys(&mut facts, "bench".into(), &json("bench --json --sizes 8"));
    let mut job = halyard();
    job.args(["bench", "--sizes", "8", "--tests", "latency"]).env("HALYARD_BACKENDS", "self,shm");
    job.env("HALYARD_STATS", &*stats).run().succeeded();
    add_keys(&mut facts, "stats".into(), &Stats::read(&stats).0[0]);
    compare("json", facts);
}
