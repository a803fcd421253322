//! `halyard config`, and through it the layers of settings.

use std::fs;

use halyard_tests::{Output, Run, Scratch, repository};
use serde_json::Value;

use crate::halyard;

fn config(site_file: impl AsRef<[u8]>, environment: &[(&str, &str)]) -> Output {
    let scratch = Scratch::new();
    let path = scratch.join("site.conf");
    fs::write(&path, site_file).unwrap();
    halyard("config --json").env("HALYARD_CONFIG_FILE", path).envs(environment.to_vec()).run()
}

/// The value and origin of one setting.
fn entry(output: &Output, name: &str) -> [String; 2] {
    let all: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    ["value", "origin"].map(|key| all[format!("HALYARD_{name}")][key].as_str().unwrap().into())
}

#[test]
fn environment_overrides_the_site_file_which_overrides_defaults() {
    let environment = [("HALYARD_SHM_RINGS", "9"), ("HALYARD_SHM_CMA", "")];
    let output = config("SHM_RINGS = 3\nHALYARD_SHM_CMA=off\n", &environment);
    assert_eq!(entry(&output, "SHM_RINGS"), ["9", "environment"]);
    assert_eq!(entry(&output, "LOCK"), ["auto", "default"]);
    let [value, origin] = entry(&output, "SHM_CMA");
    assert!(value == "no" && origin.ends_with("site.conf:2"), "{output}");
    assert_eq!(output.stderr, "");
}

#[test]
fn site_file_is_read_as_editors_and_people_write_it() {
    let text = "\u{feff}# site\r\n\r\n export HALYARD_STATS = \"/a b/#1\"  # quoted\r\nshm_rings\t=\t3 # few";
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        let output = config(bytes, &[]);
        assert_eq!(entry(&output, "STATS")[0], "/a b/#1");
        assert_eq!(entry(&output, "SHM_RINGS")[0], "3");
    }
}

#[test]
fn bad_site_file_fails_naming_the_line() {
    config("\nSHM_RINGS = 65\n", &[])
        .failed_with("site.conf:2: HALYARD_SHM_RINGS: bad value \"65\"");
    config("SHM_RINGS 3\n", &[]).failed_with("site.conf:1: expected NAME = value");
    let absent = halyard("config").env("HALYARD_CONFIG_FILE", "/no/such/file").run();
    absent.failed_with("HALYARD_CONFIG_FILE: cannot read \"/no/such/file\"");
}

#[test]
fn bad_value_in_the_environment_fails_naming_the_range() {
    let output = config("", &[("HALYARD_SHM_RINGS", "many")]);
    output.failed_with("HALYARD_SHM_RINGS: bad value \"many\"; expected a number from 0 to 64");
}

#[test]
fn misspelt_name_warns_once_with_the_rank_and_offers_the_nearest() {
    let output = config("", &[("HALYARD_SHM_CAM", "no"), ("HALYARD_RANK", "3")]).succeeded();
    assert_eq!(output.stderr.lines().count(), 1, "{output}");
    let warning = " rank 3] HALYARD_SHM_CAM: no such setting; did you mean HALYARD_SHM_CMA?";
    assert!(output.stderr.contains(warning), "{output}");
    assert_eq!(config("", &[("HALYARD_SHM_CAM", "no"), ("HALYARD_LOG", "error")]).stderr, "");
}

#[test]
fn listing_serves_as_a_site_file() {
    let listing = halyard("config").env("HALYARD_SPIN_TIME", "0.5ms").run().succeeded().stdout;
    let output = config(listing, &[]).succeeded();
    assert_eq!(entry(&output, "SPIN_TIME")[0], "500us");
    assert_eq!(entry(&output, "STATS")[0], "");
    assert_eq!(output.stderr, "");
}

#[test]
fn listed_path_that_looks_like_a_comment_reads_back() {
    for path in ["/runs/try #2", "/runs/\"a\" #2"] {
        let listing = halyard("config").env("HALYARD_STATS", path).run().succeeded().stdout;
        assert_eq!(entry(&config(listing, &[]), "STATS")[0], path);
    }
}

#[test]
fn path_that_would_be_misread_fails_naming_the_line() {
    config(b"STATS = /caf\xe9\n", &[]).failed_with("site.conf:1: STATS: the value is not UTF-8");
    config("STATS = \"/a b\n", &[]).failed_with("site.conf:1: expected NAME = value");
    config(b"STATS = /cafe # caf\xe9\n", &[]).succeeded();
}

#[test]
fn reference_page_is_current() {
    let page = halyard("config --markdown").run().succeeded().stdout;
    assert!(
        page == fs::read_to_string(repository("docs/settings.md")).unwrap(),
        "run: cargo run -p halyard-cli -- config --markdown > docs/settings.md"
    );
}
