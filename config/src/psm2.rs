//! The real PSM2 library's variables, as aliases of Halyard's settings.
//!
//! Only `libpsm2` reads them, and only for settings that nothing else has set.

use std::env;

use crate::kind::{Choice, Flag, Kind, M};
use crate::log::Level;
use crate::row::{Origin, Row};
use crate::{Error, Settings, parse_size};

/// A variable that stands for some settings.
#[derive(Debug)]
#[non_exhaustive]
pub struct Alias {
    /// The variable.
    pub name: &'static str,
    /// The settings, without `HALYARD_`.
    pub settings: &'static [&'static str],
    /// The values that it takes, and what they give.
    pub takes: &'static str,
    /// The settings' value. An empty one leaves them alone.
    translate: fn(&str) -> Option<String>,
}

const fn alias(
    name: &'static str,
    settings: &'static [&'static str],
    (takes, translate): Translation,
) -> Alias {
    Alias { name, settings, takes, translate }
}

type Translation = (&'static str, fn(&str) -> Option<String>);

const FLAG: Translation = ("0 or 1", |text| Flag.parse(text).map(|flag| Flag.show(&flag)));
/// Scripts give a huge threshold to turn rendezvous off.
const THRESHOLD: Translation =
    ("a size; more than 8M counts as 8M", |text| Some(parse_size(text)?.min(8 * M).to_string()));
const COPY_LIMIT: Translation =
    ("a size; more than 1M counts as 1M", |text| Some(parse_size(text)?.min(M).to_string()));
const MEGABYTES: Translation =
    ("a number of megabytes", |text| Some(format!("{}M", text.parse::<u32>().ok()?)));
const CACHE: Translation = ("0 or 1", |text| Some(if Flag.parse(text)? { "" } else { "0" }.into()));
const DEVICES: Translation = ("a list of self, shm and hfi, which means every network", devices);
const MEMORY: Translation = ("min (16M), normal, or large or big (1G)", |text| {
    choose(text, &[("min", "16M"), ("normal", ""), ("large", "1G"), ("big", "1G")])
});
const ASSIST: Translation = ("none, cma-get or cma-put", |text| {
    choose(text, &[("none", "no"), ("cma-get", "yes"), ("cma-put", "yes")])
});
const RAILS: Translation = ("0 for one rail, or 1 or 2 for two", |text| {
    choose(text, &[("0", "1"), ("1", "2"), ("2", "2")])
});
const SECONDS: Translation = ("seconds, or 0 for no limit", |text| {
    Some(text.parse().ok().map(|seconds: u32| if seconds == 0 { "8760h" } else { text })?.into())
});
const MASK: Translation =
    ("a mask: 0x40 and 0x80 give trace, and any other above 0x1 debug", |text| {
        Some(Choice(Level::NAMES).show(&log_level(parse_size(text)?)))
    });
const VERBOSE: Translation =
    ("anything but 0 gives info", |text| Some(if text == "0" { "" } else { "info" }.into()));
const STATISTICS: Translation = ("a number; all but 0 give the working directory", |text| {
    Some(if text.parse::<i32>().ok()? == 0 { "" } else { "." }.into())
});

/// Every alias. Of two for one setting, the earlier counts.
pub const ALIASES: &[Alias] = &[
    alias("PSM2_DEVICES", &["BACKENDS"], DEVICES),
    alias("PSM2_MEMORY", &["UNEXPECTED_BYTES"], MEMORY),
    alias("PSM2_MQ_RNDV_SHM_THRESH", &["SHM_EAGER_LIMIT"], THRESHOLD),
    alias("PSM2_MQ_RNDV_HFI_THRESH", &["VERBS_EAGER_LIMIT", "TCP_EAGER_LIMIT"], THRESHOLD),
    alias("PSM2_KASSIST_MODE", &["SHM_CMA"], ASSIST),
    alias("PSM2_CUDA", &["CUDA_DETECT"], FLAG),
    alias("PSM2_CUDA_THRESH_RNDV", &["CUDA_IPC_THRESHOLD"], THRESHOLD),
    alias("PSM2_CUDA_MEMCACHE_ENABLED", &["CUDA_IPC_CACHE_BYTES"], CACHE),
    alias("PSM_CUDA_BOUNCEBUFFERS_MAX", &["CUDA_POOL_BYTES"], MEGABYTES),
    alias("PSM2_GPUDIRECT", &["CUDA_RDMA"], FLAG),
    alias("PSM2_GDRCOPY", &["CUDA_GDRCOPY_CACHE_BYTES"], CACHE),
    alias("PSM2_GDRCOPY_THRESH_SEND", &["CUDA_GDRCOPY_READ_LIMIT"], COPY_LIMIT),
    alias("PSM2_GDRCOPY_THRESH_RECV", &["CUDA_GDRCOPY_WRITE_LIMIT"], COPY_LIMIT),
    alias("PSM2_RCVTHREAD", &["PSM2_RECEIVE_THREAD"], FLAG),
    alias("PSM2_MULTIRAIL", &["RDMA_RAILS"], RAILS),
    alias("PSM2_CONNECT_TIMEOUT", &["CONNECT_TIMEOUT"], SECONDS),
    alias("PSM2_TRACEMASK", &["LOG"], MASK),
    alias("PSM2_VERBOSE_ENV", &["LOG"], VERBOSE),
    alias("PSM2_IDENTIFY", &["LOG"], VERBOSE),
    alias("PSM2_MQ_PRINT_STATS", &["STATS"], STATISTICS),
];

/// Known variables that have no meaning here, by the reason for that.
pub const MEANINGLESS: &[(&[&str], &str)] = &[
    (&["PSM2_MQ_SENDREQS_MAX", "PSM2_MQ_RECVREQS_MAX"], "requests have no limit"),
    (&["PSM2_MULTI_EP"], "a process may always open several endpoints"),
    (
        &["HFI_UNIT", "HFI_PORT", "PSM2_MULTIRAIL_MAP"],
        "it names Omni-Path adapters; HALYARD_RDMA_DEVICES chooses NICs",
    ),
    (
        &["PSM2_GPUDIRECT_SEND_THRESH", "PSM2_GPUDIRECT_RECV_THRESH"],
        "GPUDirect serves long messages of any length",
    ),
    (&["PSM2_CUDA_PREFETCH_LIMIT"], "HALYARD_CUDA_POOL_BYTES bounds what is staged ahead"),
    (&["PSM2_CUDA_MEMCACHE_SIZE"], "HALYARD_CUDA_IPC_CACHE_BYTES bounds that cache by bytes"),
    (&["HFI_NO_CPUAFFINITY"], "Halyard never pins a process"),
    (&["HFI_BACKTRACE"], "Halyard installs no signal handler"),
    (&["PSM2_YIELD_SPIN_COUNT"], "a wait yields when other tasks want its core"),
    (&["PSM2_RCVTHREAD_FREQ"], "the receive thread polls 100 times a second"),
    (
        &[
            "PSM2_HAL_PREF",
            "PSM2_SHAREDCONTEXTS",
            "PSM2_ERRCHK_TIMEOUT",
            "PSM2_MQ_TINY_HFI_THRESH",
            "PSM2_MQ_RNDV_HFI_WINDOW",
            "PSM2_MQ_EAGER_SDMA_SZ",
        ],
        "it tunes Omni-Path hardware",
    ),
];

fn choose(text: &str, words: &'static [(&'static str, &'static str)]) -> Option<String> {
    Choice(words).parse(text).map(String::from)
}

/// `self` is always there, since PSM2's other devices also lead to oneself.
fn devices(text: &str) -> Option<String> {
    let (mut shm, mut network) = (false, false);
    for device in text.to_ascii_lowercase().split(',') {
        match device.trim() {
            "self" | "" => {}
            "shm" | "shmem" | "amsh" => shm = true,
            "hfi" | "ipath" | "ips" => network = true,
            _ => return None,
        }
    }
    Some([["self", "self,shm"], ["^shm", "all"]][usize::from(network)][usize::from(shm)].into())
}

/// The level that is nearest to a PSM2 trace mask.
pub fn log_level(mask: usize) -> Level {
    match mask {
        0 => Level::Error,
        1 => Level::Warn,
        _ if mask & 0xc0 != 0 => Level::Trace,
        _ => Level::Debug,
    }
}

/// The PSM2 variables that are set and have no meaning here, each with the reason.
pub fn ignored() -> Vec<(String, &'static str)> {
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let judge = |name: String| {
        let is_psm2 = ["PSM2_", "PSM_", "HFI_"].iter().any(|prefix| name.starts_with(prefix));
        let known = MEANINGLESS.iter().find(|(names, _)| names.contains(&name.as_str()));
        let why = known.map_or("Halyard has nothing like it", |(_, why)| why);
        (is_psm2 && ALIASES.iter().all(|alias| alias.name != name)).then_some((name, why))
    };
    let mut ignored: Vec<_> = names.filter_map(judge).collect();
    ignored.sort();
    ignored
}

impl Settings {
    /// [`Settings::load`], over what the environment's PSM2 variables ask for.
    #[doc(hidden)]
    pub fn load_for_psm2() -> Result<Self, Error> {
        let mut settings = Self::load()?;
        for &Alias { name, settings: targets, takes, translate } in ALIASES {
            let text = env::var_os(name).unwrap_or_default();
            let text = text.to_string_lossy();
            for target in targets.iter().filter(|_| !text.trim().is_empty()) {
                let row = Row::named(target)?;
                if settings.assignments.iter().all(|made| made.field != row.field) {
                    let bad =
                        || Error::new(format!("{name}: bad value {text:?}; expected {takes}"));
                    let value = translate(text.trim()).ok_or_else(bad)?;
                    let named = |error| Error::new(format!("{name}: {error}"));
                    settings.assign(row, &value, Origin::Alias(name)).map_err(named)?;
                }
            }
        }
        settings.apply_log_level();
        Ok(settings)
    }
}
