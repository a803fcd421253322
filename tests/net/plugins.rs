//! Finding, loading and refusing plugins.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use halyard_config::Settings;
use halyard_hal::plugin::queues::Job;
use halyard_tests::{Run, Scratch, again, halyard, role, staged};

use crate::talk::{converse, try_open};

/// The example plugin, which `make test SUITE=net` builds.
pub fn example() -> PathBuf {
    let tests = std::env::current_exe().unwrap();
    let file = tests.ancestors().nth(2).unwrap().join("examples/libhalyard_backend_example.so");
    assert!(file.exists(), "build it first: cargo build -p halyard-hal --examples");
    file
}

fn file(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("libhalyard_backend_{name}.so"))
}

fn compile(folder: &Path, name: &str, source: &str) {
    let path = folder.join("plugin.c");
    fs::write(&path, source).unwrap();
    Command::new("cc")
        .args(["-shared", "-fPIC", "-o"])
        .args([file(folder, name), path])
        .run()
        .succeeded();
}

#[test]
fn plugin_carries_messages_of_every_protocol() {
    let folder = example().parent().unwrap().display().to_string();
    let open = || try_open(&[("BACKEND_PATH", &folder), ("BACKENDS", "self,example")]).unwrap();
    converse(&open(), &open(), "example");
}

#[test]
fn broken_plugins_are_skipped_with_a_reason() {
    let folder = Scratch::new();
    compile(&folder, "old", "const unsigned HALYARD_BACKEND[2] = {0, 8};");
    compile(&folder, "bare", "int unrelated;");
    fs::write(file(&folder, "text"), "no library").unwrap();
    fs::write(file(&folder, "cut"), &fs::read(example()).unwrap()[..20_000]).unwrap();
    let path = ("BACKEND_PATH", folder.to_str().unwrap());
    for (name, reason) in [
        ("old", "its table is version 0"),
        ("bare", "undefined symbol: HALYARD_BACKEND"),
        ("text", "not a whole shared library"),
        ("cut", "not a whole shared library"),
    ] {
        let error = try_open(&[path, ("BACKENDS", name)]).err().unwrap().to_string();
        assert!(error.contains(reason) && error.contains(path.1), "{error}");
    }
    let open = || try_open(&[path, ("BACKENDS", "^tcp")]).unwrap();
    converse(&open(), &open(), "shm");
}

#[test]
fn installed_plugin_is_found_and_gets_the_settings_and_the_log_of_its_host() {
    let tree = Scratch::new();
    let (program, folder) = (tree.join("bin/halyard"), tree.join("lib/halyard/backends"));
    fs::create_dir_all(&folder).and(fs::create_dir(tree.join("bin"))).unwrap();
    fs::copy(staged("bin/halyard"), &program)
        .and(fs::copy(example(), file(&folder, "example")))
        .unwrap();
    let settings = [
        ("HALYARD_LOG", "info"),
        ("HALYARD_CONNECT_TIMEOUT", "77s"),
        ("HALYARD_TCP_INTERFACES", "lo"),
    ];
    let output = Command::new(program).arg("info").envs(settings).run().succeeded();
    let shown =
        format!("example: usable\n  {:16}{}\n", "plugin", file(&folder, "example").display());
    assert!(output.stdout.contains(&shown), "{output}");
    assert!(
        output.stderr.contains("] the example backend sees a connect timeout of 77s"),
        "{output}"
    );
}

#[test]
fn later_endpoint_s_default_level_does_not_silence_a_plugin() {
    if role().is_some() {
        let folder = example().parent().unwrap().display().to_string();
        let settings = [("BACKEND_PATH", &*folder), ("BACKENDS", "example"), ("LOG", "info")];
        try_open(&settings).and_then(|_| try_open(&settings[..2])).unwrap();
        return;
    }
    let output = again("opener").env_remove("HALYARD_LOG").run().succeeded();
    assert_eq!(output.stderr.matches("the example backend sees").count(), 2, "{output}");
}

#[test]
fn library_from_a_relative_path_finds_its_plugins_after_the_program_changes_directory() {
    let (folder, tree) = (Scratch::new(), staged(""));
    let (source, program) = (folder.join("mover.c"), folder.join("mover"));
    let text = r#"
        #include <halyard.h>
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
            if (chdir("/") == 0 && halyard_open(NULL, &(halyard_endpoint){0}) != HALYARD_OK)
                puts(halyard_last_error());
        }"#;
    fs::write(&source, text).unwrap();
    let mut cc = Command::new("cc");
    cc.arg(source).args(["-Iinclude", "-Llib", "-lhalyard", "-o"]).arg(&program);
    cc.current_dir(&tree).run().succeeded();
    // The refusal lists the backends that were found.
    let settings = [("LD_LIBRARY_PATH", "lib"), ("HALYARD_BACKENDS", "none")];
    let output = Command::new(program).current_dir(tree).envs(settings).run().succeeded();
    assert!(output.stdout.contains(", verbs, tcp"), "{output}");
}

#[test]
fn rank_with_queues_of_another_version_tells_the_others() {
    let (folder, mut settings) = (Scratch::new(), Settings::default());
    compile(&folder, "old", "const unsigned HALYARD_QUEUES[2] = {0, 8};");
    settings.backend_path = Some(folder.to_path_buf());
    let told = RefCell::new(Vec::new());
    let all = |mine: &[u8]| {
        told.borrow_mut().push(mine.to_vec());
        Ok(vec![mine.to_vec(), vec![1]])
    };
    let job = Job { rank: 0, ranks: 2, contexts: 1, counters: 0 };
    let error = halyard_select::open_queues("old", &settings, job, None, &all).err().unwrap();
    assert_eq!(told.into_inner(), [[0]]);
    assert!(error.to_string().contains("old.so: its table is version 0"), "{error}");
}

#[test]
fn info_gives_each_plugins_file_and_reason_and_where_tcp_listens() {
    let (folder, mut info) = (Scratch::new(), halyard());
    compile(&folder, "old", "const unsigned HALYARD_BACKEND[2] = {0, 8};");
    info.args(["info", "--json"]).env("HALYARD_BACKEND_PATH", &*folder);
    let output = info.env("HALYARD_TCP_INTERFACES", "127.0.0.1").run().succeeded();
    let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
    let backends = report["backends"].as_array().unwrap();
    let [old, tcp] =
        ["old", "tcp"].map(|name| backends.iter().find(|it| it["name"] == name).unwrap());
    assert_eq!(old["plugin"], file(&folder, "old").to_str().unwrap());
    assert!(old["reason"].as_str().unwrap().contains("its table is version 0"), "{output}");
    assert_eq!((&tcp["usable"], &tcp["listens_at"][0]), (&true.into(), &"127.0.0.1".into()));
}
