//! Values are read as people type them, and bad ones are refused with the cause.

use std::time::Duration;

use halyard_config::{LockPolicy, Origin, Settings};

fn with(name: &str, value: &str) -> Settings {
    let mut settings = Settings::default();
    settings.set(name, value).unwrap_or_else(|error| panic!("{error}"));
    settings
}

fn refusal(name: &str, value: &str) -> String {
    Settings::default().set(name, value).expect_err(value).to_string()
}

fn backends(list: &str) -> Result<String, String> {
    let allowed = with("BACKENDS", list).backends.resolve(&["self", "shm", "tcp"]);
    allowed.map(|names| names.join(",")).map_err(|error| error.to_string())
}

#[test]
fn sizes_are_read_in_every_usual_spelling() {
    let spellings =
        "65536|64K|64k|64KiB|64 kb| 64K\t|0x10000|0X10000|0.0625M|65_536|+65536B|\"64K\"";
    for text in spellings.split('|') {
        assert_eq!(with("SHM_EAGER_LIMIT", text).shm_eager_limit, 65536, "{text:?}");
    }
}

#[test]
fn times_are_read_with_or_without_a_unit() {
    for text in ["90", "90s", "1.5 MIN", "90000ms", "90000000us", "90000000µs", "90 seconds"] {
        assert_eq!(with("CLOSE_TIMEOUT", text).close_timeout, Duration::from_secs(90), "{text:?}");
    }
}

#[test]
fn words_and_names_are_read_in_any_case() {
    for (value, spellings) in [(true, "yes ON 1 True y"), (false, "No off 0 FALSE n")] {
        for text in spellings.split(' ') {
            assert_eq!(with("halyard_shm_cma", text).shm_cma, value, "{text:?}");
        }
    }
    assert_eq!(with("lock", " Spin ").lock, LockPolicy::Spin);
}

#[test]
fn empty_value_changes_nothing() {
    let mut settings = with("SHM_RINGS", "3");
    settings.set("SHM_RINGS", "  ").unwrap();
    assert_eq!(settings.shm_rings, 3);
}

#[test]
fn bad_value_names_the_setting_the_value_and_the_range() {
    assert_eq!(
        refusal("SHM_EAGER_LIMIT", "9M"),
        "HALYARD_SHM_EAGER_LIMIT: bad value \"9M\"; expected a size from 0 to 8M"
    );
    assert!(refusal("SHM_RING_SLOTS", "100").ends_with("that is a power of two"));
    assert!(refusal("LOCK", "spinn").ends_with("one of auto, none, spin, mutex, debug"));
}

#[test]
fn doubtful_and_overflowing_numbers_are_refused() {
    let long = "9".repeat(60);
    let tiny = format!("0.{}1", "0".repeat(60));
    for text in
        ["-1", "1.5", "1.000", "1,000", "64X", "K", ".", "0x", "1e3", "99999999T", &long, &tiny]
    {
        assert!(refusal("UNEXPECTED_BYTES", text).contains("bad value"));
    }
    assert!(refusal("CLOSE_TIMEOUT", "99999999999h").contains("bad value"));
}

#[test]
fn unknown_name_offers_the_nearest() {
    assert!(refusal("HALYARD_BACKEND", "shm").contains("did you mean HALYARD_BACKENDS?"));
    assert!(refusal("SHM_EGAER_LIMIT", "1").contains("did you mean HALYARD_SHM_EAGER_LIMIT?"));
    assert!(!refusal("ZZZZZZZZ", "1").contains("did you mean"));
}

#[test]
fn backends_are_chosen_ordered_and_excluded() {
    assert_eq!(backends("all").unwrap(), "self,shm,tcp");
    assert_eq!(backends("TCP, self,tcp,").unwrap(), "tcp,self");
    assert_eq!(backends("^tcp").unwrap(), "self,shm");
    assert_eq!(backends("^tcp,shm").unwrap(), "self");
    assert_eq!(backends("all,^shm").unwrap(), "self,tcp");
    assert!(refusal("BACKENDS", "shm,all").contains("bad value"));
    assert!(backends("^self,shm,tcp").unwrap_err().contains("leaves no backend"));
    assert_eq!(
        backends("self,smh").unwrap_err(),
        "HALYARD_BACKENDS: no backend \"smh\"; did you mean \"shm\"? Available: self, shm, tcp"
    );
}

#[test]
fn every_shown_value_reads_back() {
    for entry in Settings::default().entries() {
        let again = with(&entry.name, &entry.value).entries();
        assert_eq!(again.iter().find(|own| own.name == entry.name).unwrap().value, entry.value);
    }
}

#[test]
fn writing_a_field_counts_as_the_program_s_choice() {
    let mut settings = Settings::default();
    settings.shm_rings += 1;
    let mut changed =
        settings.entries().into_iter().filter(|entry| entry.origin != Origin::Default);
    let entry = changed.next().unwrap();
    assert_eq!((&*entry.name, entry.origin), ("HALYARD_SHM_RINGS", Origin::Api));
    assert!(changed.next().is_none());
}
